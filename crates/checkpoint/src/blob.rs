//! Stored bytes: a file, a member of an archive, or memory.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use bytes::Bytes;
use trainio_core::{Error, Progress, Result};
use trainio_store::{Location, OpenFile, Pinned, Scratch};

use crate::BLOCK_BYTES;
use crate::damage::damaged;
use crate::one_save::watch;

/// A range of bytes that can be read from any thread.
#[derive(Clone)]
pub(crate) struct Blob {
    /// The name to use in error messages.
    pub name: Arc<str>,
    backing: Arc<Backing>,
    start: u64,
    pub len: u64,
    /// The size of the file that contains it, or that it was decompressed from.
    origin_len: u64,
    checksum: Option<Arc<Checksum>>,
}

enum Backing {
    File(Arc<Pinned>),
    /// An anonymous temporary file that holds decompressed data.
    Scratch(OpenFile),
    Memory(Bytes),
    /// A zip member that is decompressed on first use, and its decompressed size.
    Deflated(Blob, u64, OnceLock<Result<Blob>>),
    /// Another blob, with a copy of its two ends for as long as [`Blob::with_ends_read`] runs.
    Prefetched(Blob, Weak<Ends>),
}

/// Copies of a blob's first and last bytes, each with its offset.
type Ends = [(u64, Vec<u8>); 2];

#[derive(Clone, Copy)]
pub(crate) enum Codec {
    Deflate,
    Gzip,
    Zstd,
}

impl Blob {
    fn new(name: &str, len: u64, backing: Backing) -> Self {
        let (name, backing) = (name.into(), backing.into());
        Self { name, backing, start: 0, len, origin_len: len, checksum: None }
    }

    /// Its size as stored, before decompression. Resource limits scale with this rather than with
    /// `len`, which compression can make thousands of times larger.
    pub(crate) fn num_stored(&self) -> u64 {
        self.len.min(self.origin_len)
    }

    /// Opens a file and keeps it open, so it stays readable after another file is renamed over it.
    pub(crate) fn open(location: &Location) -> Result<Self> {
        Ok(Self::of_file(location, Pinned::held(location)?))
    }

    /// Opens a file without keeping a descriptor between reads, because a checkpoint may have
    /// thousands of files. Reads fail once the file has been replaced.
    pub(crate) fn open_unheld(location: &Location) -> Result<Self> {
        Ok(Self::of_file(location, Pinned::unheld(location)?))
    }

    fn of_file(location: &Location, file: Pinned) -> Self {
        Self::new(&location.to_string(), file.num_bytes(), Backing::File(watch(file)))
    }

    pub(crate) fn memory(bytes: Bytes) -> Self {
        Self::new("memory", bytes.len() as u64, Backing::Memory(bytes))
    }

    /// Treats this blob as a deflated member of `archive`, which decompresses to `len` bytes.
    pub(crate) fn deflated(self, len: u64, archive: &Self) -> Self {
        let blob =
            Self::new(&self.name.clone(), len, Backing::Deflated(self, len, OnceLock::new()));
        Self { origin_len: archive.num_stored(), ..blob }
    }

    /// Runs `parse` with the first and last few kilobytes in memory. Opening a zip takes many short
    /// reads there, and a checkpoint may have a hundred thousand zips. Blobs that `parse` cuts from
    /// its argument do not keep that memory.
    pub(crate) fn with_ends_read<T>(&self, parse: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        const END_BYTES: u64 = 4 << 10;
        let head = self.head(if self.len <= 4 * END_BYTES { self.len } else { END_BYTES })?;
        let mut tail = vec![0; END_BYTES.min(self.len - head.len() as u64) as usize];
        let tail_start = self.len - tail.len() as u64;
        if !tail.is_empty() {
            self.read_into(tail_start, &mut tail)?;
        }
        let ends = Arc::new([(0, head), (tail_start, tail)]);
        let backing = Backing::Prefetched(self.clone(), Arc::downgrade(&ends)).into();
        parse(&Self { backing, start: 0, checksum: None, ..self.clone() })
    }

    pub(crate) fn named(self, name: &str) -> Self {
        // Names can come from the file itself, and every member of an archive repeats the archive's
        // name, so their length is capped.
        const MAX_BYTES: usize = 4 << 10;
        Self { name: name[..name.floor_char_boundary(MAX_BYTES)].into(), ..self }
    }

    /// Attaches a CRC-32. Once reads have covered the whole blob, they fail if it does not match.
    pub(crate) fn checked(self, expected: u32) -> Self {
        Self { checksum: Some(Checksum { expected, seen: Mutex::default() }.into()), ..self }
    }

    pub(crate) fn has_checksum(&self) -> bool {
        self.checksum.is_some()
    }

    pub(crate) fn stored_checksum(&self) -> Option<u32> {
        self.checksum.as_ref().map(|checksum| checksum.expected)
    }

    /// Whether the blob has a checksum that has not been verified yet.
    pub(crate) fn awaits_check(&self) -> bool {
        self.checksum.as_ref().is_some_and(|it| it.verdict(&it.seen(), self.len) != Some(true))
    }

    pub(crate) fn slice(&self, start: u64, len: u64) -> Result<Self> {
        self.check(start, len)?;
        Ok(Self { start: self.start + start, len, checksum: None, ..self.clone() })
    }

    fn check(&self, start: u64, len: u64) -> Result<()> {
        let end = start.saturating_add(len);
        if end <= self.len {
            return Ok(());
        }
        let cause = format!("it has {} bytes, but bytes {start} to {end} are needed", self.len);
        Err(damaged(&self.name, cause))
    }

    pub(crate) fn read_into(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.check(start, out.len() as u64)?;
        let at = self.start + start;
        match &*self.backing {
            Backing::File(file) => file.read_into(at, out)?,
            Backing::Scratch(source) => source.read_into(at, out)?,
            Backing::Memory(bytes) => out.copy_from_slice(&bytes[at as usize..][..out.len()]),
            Backing::Deflated(stored, len, expanded) => {
                let expanded = expanded.get_or_init(|| stored.expand(Codec::Deflate, *len));
                expanded.clone()?.read_into(at, out)?;
            }
            Backing::Prefetched(whole, ends) => {
                let ends = ends.upgrade();
                let copied = ends.as_deref().into_iter().flatten().find_map(|(start, bytes)| {
                    bytes.get(at.checked_sub(*start)? as usize..)?.get(..out.len())
                });
                match copied {
                    Some(bytes) => out.copy_from_slice(bytes),
                    None => whole.read_into(at, out)?,
                }
            }
        }
        match &self.checksum {
            Some(checksum) if !checksum.record(start, out, self.len) => {
                Err(damaged(&self.name, "its bytes do not match its CRC-32"))
            }
            _ => Ok(()),
        }
    }

    /// The bytes themselves, if they are in memory and have no checksum left to verify.
    pub(crate) fn in_memory(&self) -> Option<&[u8]> {
        let Backing::Memory(bytes) = &*self.backing else { return None };
        (!self.awaits_check()).then(|| &bytes[self.start as usize..][..self.len as usize])
    }

    /// Up to `len` bytes from the start.
    pub(crate) fn head(&self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len) as usize];
        self.read_into(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the whole blob into memory. This is meant for headers and indexes, and limits the
    /// size.
    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        self.check_header_size()?;
        self.head(self.len)
    }

    /// Fails if the blob is too large to parse as a header or an index.
    pub(crate) fn check_header_size(&self) -> Result<()> {
        const MAX_BYTES: u64 = 2 << 30;
        // A parsed header takes many times its size in memory, so the compression ratio is limited
        // too. No real header comes near this ratio.
        let max_expanded = self.num_stored().saturating_mul(64).saturating_add(8 << 20);
        let limit = MAX_BYTES.min(max_expanded);
        if self.len > limit {
            let Self { name, len, .. } = self;
            let message = format!("`{name}` has a header of {len} bytes; the limit is {limit}");
            let error = Error::unsupported(message);
            let hint = "if you trust it, store it without compression";
            return Err(if *len <= MAX_BYTES { error.with_hint(hint) } else { error });
        }
        Ok(())
    }

    /// Gives all bytes to `sink`, a block at a time.
    pub(crate) fn stream(
        &self,
        progress: &dyn Progress,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; self.len.min(BLOCK_BYTES) as usize];
        for start in (0..self.len).step_by(BLOCK_BYTES as usize) {
            let block = &mut buffer[..(self.len - start).min(BLOCK_BYTES) as usize];
            self.read_into(start, block)?;
            sink(block)?;
            progress.advance(block.len() as u64)?;
        }
        Ok(())
    }

    pub(crate) fn reader(&self) -> Reader {
        Reader { blob: self.clone(), position: 0, buffer: Vec::new(), buffered: 0..0 }
    }

    /// Decompresses the blob, into memory if the result is small and otherwise into an anonymous
    /// temporary file. Fails if the result is larger than `limit` bytes.
    pub(crate) fn expand(&self, codec: Codec, limit: u64) -> Result<Self> {
        let broken = |cause: io::Error| match cause.downcast::<Error>() {
            Ok(ours) => ours,
            Err(cause) => damaged(&self.name, cause),
        };
        let decoder: Box<dyn Read> = match codec {
            Codec::Deflate => Box::new(flate2::read::DeflateDecoder::new(self.reader())),
            Codec::Gzip => Box::new(flate2::read::MultiGzDecoder::new(self.reader())),
            Codec::Zstd => Box::new(zstd::Decoder::new(self.reader()).map_err(broken)?),
        };
        let (mut decoder, mut start) = (decoder.take(limit.saturating_add(1)), Vec::new());
        (&mut decoder).take(64 << 10).read_to_end(&mut start).map_err(broken)?;
        let expanded = if start.len() < 64 << 10 {
            Self::memory(start.into())
        } else {
            let mut scratch = Scratch::beside(&Location::from(std::env::temp_dir()).join("data"))?;
            io::copy(&mut start.chain(decoder), &mut scratch).map_err(broken)?;
            Self::new("", scratch.num_bytes(), Backing::Scratch(scratch.into_source()?))
        };
        if expanded.len > limit {
            return Err(damaged(&self.name, format!("it expands to more than {limit} bytes")));
        }
        Ok(Self { origin_len: self.num_stored(), ..expanded.named(&self.name) })
    }
}

/// Verifies a blob's CRC-32 as a side effect of reads, which may come in any order from any thread.
struct Checksum {
    expected: u32,
    /// The ranges read so far, keyed by their start. Adjacent ranges are merged.
    seen: Mutex<Seen>,
}

type Seen = BTreeMap<u64, (u64, crc32fast::Hasher)>;

impl Checksum {
    /// With this many separate ranges the reads are too scattered to track, so tracking restarts.
    const MAX_RANGES: usize = 4096;

    /// Records a read. Returns false once all `len` bytes have been read and the CRC is wrong.
    fn record(&self, offset: u64, bytes: &[u8], len: u64) -> bool {
        let read = offset..offset + bytes.len() as u64;
        let mut fresh = Self::trim(&self.seen(), read.clone());
        // The lock is not held while hashing, so another thread may record a range meanwhile.
        let (mut seen, mut crc) = loop {
            let mut crc = crc32fast::Hasher::new();
            crc.update(&bytes[(fresh.start - offset) as usize..(fresh.end - offset) as usize]);
            let seen = self.seen();
            let hashed = std::mem::replace(&mut fresh, Self::trim(&seen, read.clone()));
            if hashed == fresh {
                break (seen, crc);
            }
        };
        let Range { mut start, mut end } = fresh;
        let overlapping = |seen: &Seen, start, end| {
            seen.range(..end).next_back().filter(|(_, it)| it.0 > start).map(|(&at, it)| at..it.0)
        };
        // This read replaces the ranges that lie inside it, so reading the whole blob at once
        // always verifies it.
        while let Some(Range { start: at, end: until }) = overlapping(&seen, start, end)
            && start <= at
            && until <= end
        {
            seen.remove(&at);
        }
        if start < end {
            if let Some((later_end, later)) = seen.remove(&end) {
                crc.combine(&later);
                end = later_end;
            }
            if let Some((&at, earlier)) =
                seen.range(..start).next_back().filter(|it| it.1.0 == start)
            {
                let later = std::mem::replace(&mut crc, earlier.1.clone());
                crc.combine(&later);
                start = at;
            }
            if seen.len() == Self::MAX_RANGES {
                seen.clear();
            }
            seen.insert(start, (end, crc));
        }
        self.verdict(&seen, len) != Some(false)
    }

    /// `read` without the parts at its ends that belong to ranges which reach outside it.
    fn trim(seen: &Seen, read: Range<u64>) -> Range<u64> {
        let across = |point: u64| seen.range(..point).next_back().filter(|(_, it)| it.0 > point);
        let start = across(read.start).map_or(read.start, |(_, it)| it.0.min(read.end));
        start..across(read.end).map_or(read.end, |(&at, _)| at.max(start))
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn verdict(&self, seen: &Seen, len: u64) -> Option<bool> {
        let (_, crc) = seen.get(&0).filter(|(end, _)| *end == len)?;
        Some(crc.clone().finalize() == self.expected)
    }
}

/// A buffered cursor for libraries that want `Read` and `Seek`. Seeking keeps the buffer.
pub(crate) struct Reader {
    blob: Blob,
    position: u64,
    buffer: Vec<u8>,
    buffered: Range<u64>,
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.blob.len {
            return Ok(0);
        }
        if !self.buffered.contains(&self.position) {
            let len =
                (out.len() as u64).clamp(2048, BLOCK_BYTES).min(self.blob.len - self.position);
            self.buffered = 0..0;
            self.buffer.resize(len as usize, 0);
            self.blob.read_into(self.position, &mut self.buffer)?;
            self.buffered = self.position..self.position + len;
        }
        let count = (&self.buffer[(self.position - self.buffered.start) as usize..]).read(out)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.blob.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or_else(|| io::Error::other("an offset is out of range"))?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(len: usize) -> Vec<u8> {
        (0..len).map(|it| (it % 251) as u8).collect()
    }

    #[test]
    fn reads_that_overlap_still_verify_the_checksum() {
        let bytes = counting(100);
        let right = crc32fast::hash(&bytes);
        for reads in [[0..60, 10..20, 30..100], [40..100, 0..30, 20..50], [5..9, 7..100, 0..8]] {
            for expected in [right, !right] {
                let blob = Blob::memory(bytes.clone().into()).checked(expected);
                let read = |it: Range<u64>| blob.read_into(it.start, &mut vec![0; it.count()]);
                let outcomes = reads.clone().map(|it| read(it).is_ok());
                assert_eq!(outcomes, [true, true, expected == right]);
                assert_eq!(blob.awaits_check(), expected != right);
                assert_eq!(blob.in_memory().is_some(), expected == right);
            }
        }
    }

    #[test]
    fn a_blob_has_the_same_bytes_while_its_ends_are_read_and_afterwards() -> Result<()> {
        for len in [40, 16 << 10, 50_000] {
            let bytes = counting(len + 7);
            let check = |blob: &Blob| {
                [0..9, 3..len, len / 2..len / 2 + 9, len - 9..len].into_iter().try_for_each(|it| {
                    let part = blob.slice(it.start as u64, it.len() as u64)?;
                    part.read_all().map(|found| assert_eq!(found, bytes[7..][it]))
                })
            };
            let blob = Blob::memory(bytes.clone().into()).slice(7, len as u64)?;
            check(&blob.with_ends_read(|it| check(it).map(|()| it.clone()))?)?;
        }
        Ok(())
    }
}
