//! Random access to a token file.
//!
//! Opening maps both files and reads only their ends, so it costs the same at any size. Each index
//! entry is checked against its neighbour when it is used, so corruption gives an error, never a
//! panic or another sequence's tokens. For a remote file, only the index is downloaded and mapped.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::{Fingerprint, Hasher, Location, OpenFile};

use super::layout::check_checksum;
use super::layout::{HEADER_BYTES, Header, damaged};
use super::record::spaced_blocks;
use super::{Counts, FileNames, TokenRecord, TokenType, Tokens};

/// An open token file. Clones, threads and forked processes share its maps, and it holds no file
/// descriptor.
#[derive(Clone, Debug)]
pub struct TokenFile(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    names: FileNames,
    header: Header,
    /// Empty if the tokens are in `remote_bin`.
    bin: Bytes,
    remote_bin: Option<OpenFile>,
    idx: Bytes,
    lengths: Bytes,
    offsets: Bytes,
    document_starts: Bytes,
    modes: Bytes,
    /// Where the index says that the last sequence ends.
    end_bytes: u64,
    record: Option<TokenRecord>,
    sampled_fingerprint: OnceLock<Fingerprint>,
}

/// The arrays of an `.idx` as stored: little-endian, misaligned and unchecked.
#[derive(Clone, Copy, Debug)]
pub struct IndexArrays<'a> {
    /// The `i32` number of tokens in each sequence.
    pub lengths: &'a [[u8; 4]],
    /// The `i64` byte offset of each sequence in the `.bin`.
    pub offsets: &'a [[u8; 8]],
    /// The `i64` first sequence of each document, then the number of sequences.
    pub document_starts: &'a [[u8; 8]],
    /// The `i8` modality of each sequence, or nothing.
    pub modes: &'a [u8],
}

impl TokenFile {
    /// Opens the files under a prefix, which may also be given as the name of one of them.
    pub fn open(name: &Location) -> Result<Self> {
        let (file, faults) = Self::open_damaged(name)?;
        faults.into_iter().next().map_or(Ok(file), Err)
    }

    /// Opens the files even if the `.bin` is truncated or the sidecar does not match, and returns
    /// those faults. A faulty sidecar is ignored.
    pub fn open_damaged(name: &Location) -> Result<(Self, Vec<Error>)> {
        let names = FileNames::around(name);
        if !names.idx.try_exists()? {
            return Err(names.not_found());
        }
        let (idx_source, bin_source) = (names.idx.open()?, names.bin.open()?);
        let remote_bin = (!name.is_local()).then(|| bin_source.clone());
        let idx = idx_source.map()?;
        let bin = if remote_bin.is_some() { Bytes::new() } else { bin_source.map()? };
        let header = Header::parse(&idx, idx.len() as u64).map_err(|error| error.at(&names.idx))?;

        // The header was checked against the size of the map, so these splits are within it.
        let mut modes = idx.slice(HEADER_BYTES..);
        let lengths = modes.split_to(4 * header.num_sequences as usize);
        let offsets = modes.split_to(8 * header.num_sequences as usize);
        let document_starts = modes.split_to(8 * (header.num_documents as usize + 1));
        let mut shared = Shared {
            names,
            header,
            bin,
            remote_bin,
            idx,
            lengths,
            offsets,
            document_starts,
            modes,
            end_bytes: 0,
            record: None,
            sampled_fingerprint: OnceLock::new(),
        };
        shared.end_bytes = shared.check_ends().map_err(|error| error.at(&shared.names.idx))?;

        let mut faults = Vec::from_iter(shared.check_bin_size().err());
        let record = TokenRecord::read(&shared.names).and_then(|record| {
            let belongs = |record: &TokenRecord| {
                record.check_matches(&shared.names, &bin_source, &idx_source)
            };
            record.as_ref().map_or(Ok(()), belongs).map(|()| record)
        });
        match record {
            Ok(record) => shared.record = record,
            Err(error) if error.kind() == ErrorKind::Io => return Err(error),
            // A truncated `.bin` also disagrees with its sidecar, which is the same fault.
            Err(error) if faults.is_empty() => faults.push(error),
            Err(_) => {}
        }
        if let (None, Some(bin)) = (&shared.record, &shared.remote_bin) {
            // Compute the fingerprint now, because `fingerprint` cannot report a failed download.
            OpenFile::prefetch(sampled_blocks(bin.num_bytes()).map(|block| (bin, block)))?;
            let blocks = sampled_blocks(bin.num_bytes()).map(|block| bin.read_range(block));
            let blocks = blocks.collect::<Result<Vec<_>>>()?;
            shared.sampled_fingerprint =
                hash_sampled_blocks(Fingerprint::of(&shared.idx), blocks).into();
        }
        Ok((Self(Arc::new(shared)), faults))
    }

    /// The names of its files.
    pub fn names(&self) -> &FileNames {
        &self.0.names
    }

    /// Its sidecar, if it has one.
    pub fn record(&self) -> Option<&TokenRecord> {
        self.0.record.as_ref()
    }

    /// How a token is stored.
    #[inline]
    pub fn token_type(&self) -> TokenType {
        self.0.header.token_type
    }

    /// The number of sequences.
    #[inline]
    pub fn num_sequences(&self) -> u64 {
        self.0.header.num_sequences
    }

    /// The number of documents, empty ones included.
    #[inline]
    pub fn num_documents(&self) -> u64 {
        self.0.header.num_documents
    }

    /// The number of tokens.
    pub fn num_tokens(&self) -> u64 {
        self.0.end_bytes / self.token_type().num_bytes() as u64
    }

    /// All three counts.
    pub fn counts(&self) -> Counts {
        let Header { num_sequences, num_documents, .. } = self.0.header;
        Counts { num_documents, num_sequences, num_tokens: self.num_tokens() }
    }

    /// Whether each sequence has a modality.
    pub fn has_modes(&self) -> bool {
        self.0.header.has_modes
    }

    /// The arrays of the index, unchecked.
    #[inline]
    pub fn index_arrays(&self) -> IndexArrays<'_> {
        self.0.arrays()
    }

    /// Every token in a local `.bin`. This is empty for a remote one, which is not mapped.
    #[inline]
    pub fn all_tokens(&self) -> Tokens<'_> {
        let bin = &self.0.bin;
        Tokens::new(self.token_type(), &bin[..bin.len().min(self.0.end_bytes as usize)])
    }

    /// Where a sequence is among [all tokens](TokenFile::all_tokens).
    #[inline]
    pub fn token_range(&self, sequence: u64) -> Result<Range<u64>> {
        let IndexArrays { lengths, offsets, .. } = self.index_arrays();
        let at = self.check_index(sequence, self.num_sequences(), "sequence")?;
        let size = self.token_type().num_bytes() as u64;
        let length = i32::from_le_bytes(lengths[at]);
        let start = u64::from_le_bytes(offsets[at]);
        let end = offsets.get(at + 1).map_or(self.0.end_bytes, |next| u64::from_le_bytes(*next));
        let is_sound = length >= 0
            && start & (size - 1) == 0
            && end <= self.0.end_bytes
            && end.checked_sub(start) == Some(length as u64 * size);
        if !is_sound {
            return Err(self.damaged_sequence(sequence, length, start..end));
        }
        Ok(start >> size.trailing_zeros()..end >> size.trailing_zeros())
    }

    /// Where a run of sequences is among [all tokens](TokenFile::all_tokens), in constant time.
    pub fn token_range_of(&self, sequences: Range<u64>) -> Result<Range<u64>> {
        let start = match sequences.start == self.num_sequences() {
            true => self.num_tokens(),
            false => self.token_range(sequences.start)?.start,
        };
        let end =
            if sequences.is_empty() { start } else { self.token_range(sequences.end - 1)?.end };
        if end < start {
            let Range { start, end } = sequences;
            let cause = format!("sequences {start} to {end} are not stored in order");
            return Err(damaged(cause).at(&self.0.names.idx));
        }
        Ok(start..end)
    }

    /// The number of tokens in a sequence.
    #[inline]
    pub fn sequence_length(&self, sequence: u64) -> Result<u32> {
        self.token_range(sequence).map(|range| (range.end - range.start) as u32)
    }

    /// The tokens of a sequence.
    #[inline]
    pub fn sequence(&self, sequence: u64) -> Result<Tokens<'_>> {
        self.tokens(self.token_range(sequence)?)
    }

    /// The tokens in `range`, counted from the start of a local file.
    #[inline]
    pub fn tokens(&self, range: Range<u64>) -> Result<Tokens<'_>> {
        let tokens = self.all_tokens().get(range.start as usize..range.end as usize);
        tokens.ok_or_else(|| self.unreadable_range(range))
    }

    /// Calls `read` with the tokens in `range`, for a local or a remote file.
    #[inline]
    pub fn with_tokens<T>(
        &self,
        range: Range<u64>,
        read: impl FnOnce(Tokens<'_>) -> T,
    ) -> Result<T> {
        match self.remote_bytes(&range) {
            Some((bin, bytes)) => Ok(read(Tokens::new(self.token_type(), &bin.read_range(bytes)?))),
            None => self.tokens(range).map(read),
        }
    }

    /// Where some tokens are in a remote `.bin`, for a [`Prefetch`](trainio_store::Prefetch).
    #[inline]
    pub fn remote_bytes(&self, range: &Range<u64>) -> Option<(&OpenFile, Range<u64>)> {
        let (bin, size) = (self.0.remote_bin.as_ref()?, self.token_type().num_bytes() as u64);
        self.holds(range).then(|| (bin, range.start * size..range.end * size))
    }

    fn holds(&self, tokens: &Range<u64>) -> bool {
        tokens.start <= tokens.end && tokens.end <= self.num_tokens()
    }

    #[cold]
    fn unreadable_range(&self, range: Range<u64>) -> Error {
        match self.0.check_bin_size() {
            Err(cut_off) => cut_off,
            Ok(()) if self.holds(&range) => {
                Error::unsupported(format!("`{}` is remote, so it is not mapped", self.0.names.bin))
                    .with_hint("read it with `TokenFile::with_tokens`")
            }
            Ok(()) => self.out_of_range(range.start.max(range.end), self.num_tokens(), "token"),
        }
    }

    /// The sequences of a document. An empty document has none.
    #[inline]
    pub fn document(&self, document: u64) -> Result<Range<u64>> {
        let starts = self.index_arrays().document_starts;
        let at = self.check_index(document, self.num_documents(), "document")?;
        let [start, end] = [starts[at], starts[at + 1]].map(u64::from_le_bytes);
        if start > end || end > self.num_sequences() {
            let cause = format!(
                "document {document} runs from sequence {} to {}, of {}",
                start as i64,
                end as i64,
                self.num_sequences()
            );
            return Err(damaged(cause).at(&self.0.names.idx));
        }
        Ok(start..end)
    }

    /// The document that holds a sequence.
    pub fn document_of(&self, sequence: u64) -> Result<u64> {
        self.check_index(sequence, self.num_sequences(), "sequence")?;
        let ends = &self.index_arrays().document_starts[1..];
        let document = ends.partition_point(|end| u64::from_le_bytes(*end) <= sequence) as u64;
        self.document(document).map(|_| document)
    }

    /// The modality of a sequence, if the file has any.
    pub fn mode(&self, sequence: u64) -> Result<Option<i8>> {
        let at = self.check_index(sequence, self.num_sequences(), "sequence")?;
        Ok(self.0.modes.get(at).map(|&mode| mode as i8))
    }

    /// A hash of the content. With a sidecar, it comes from the stored checksums of every byte.
    /// Without one, the first call hashes the `.idx` and a megabyte sampled from the `.bin`.
    pub fn fingerprint(&self) -> Fingerprint {
        let Shared { record, bin, sampled_fingerprint, .. } = &*self.0;
        let mut hasher = Hasher::new();
        match record {
            Some(record) => {
                hasher.update(&record.idx.checksum.0.to_le_bytes());
                hasher.update(&record.bin.checksum.0.to_le_bytes());
                hasher.finish()
            }
            None => *sampled_fingerprint.get_or_init(|| {
                let blocks = sampled_blocks(bin.len() as u64);
                let blocks = blocks.map(|block| &bin[block.start as usize..block.end as usize]);
                hash_sampled_blocks(self.0.hash_index(), blocks)
            }),
        }
    }

    /// Reads both files and compares them with the sidecar's checksums, if there is a sidecar.
    pub fn check_checksums(&self, progress: &dyn Progress) -> Result<()> {
        let Shared { record: Some(record), names, .. } = &*self.0 else { return Ok(()) };
        check_checksum(&names.bin, names.bin.open()?.fingerprint(progress)?, record.bin)?;
        check_checksum(&names.idx, names.idx.open()?.fingerprint(progress)?, record.idx)
    }

    #[inline]
    fn check_index(&self, index: u64, count: u64, noun: &str) -> Result<usize> {
        if index < count { Ok(index as usize) } else { Err(self.out_of_range(index, count, noun)) }
    }

    #[cold]
    fn out_of_range(&self, index: u64, count: u64, noun: &str) -> Error {
        let (prefix, count) = (&self.0.names.prefix, counted(count, noun));
        Error::new(ErrorKind::OutOfRange, format!("no {noun} {index}: `{prefix}` has {count}"))
    }

    #[cold]
    fn damaged_sequence(&self, sequence: u64, length: i32, bytes: Range<u64>) -> Error {
        damaged(format!(
            "sequence {sequence} has length {length}, but takes bytes {} to {} of {} as `{}`",
            bytes.start as i64,
            bytes.end as i64,
            self.0.end_bytes,
            self.token_type()
        ))
        .at(&self.0.names.idx)
    }
}

fn sampled_blocks(bin_bytes: u64) -> impl Iterator<Item = Range<u64>> {
    spaced_blocks(bin_bytes, 64, 16 << 10)
}

fn hash_sampled_blocks(
    index: Fingerprint,
    blocks: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Fingerprint {
    let mut hasher = Hasher::new();
    hasher.update(&index.0.to_le_bytes());
    blocks.into_iter().for_each(|block| hasher.update(block.as_ref()));
    hasher.finish()
}

impl Shared {
    #[inline]
    fn arrays(&self) -> IndexArrays<'_> {
        IndexArrays {
            lengths: self.lengths.as_chunks().0,
            offsets: self.offsets.as_chunks().0,
            document_starts: self.document_starts.as_chunks().0,
            modes: &self.modes,
        }
    }

    /// Reads the file instead of the map if it is unchanged, so gigabytes do not become resident.
    fn hash_index(&self) -> Fingerprint {
        let num_bytes = self.idx.len() as u64;
        let is_mapped = |source: &OpenFile| {
            source.num_bytes() == num_bytes
                && spaced_blocks(num_bytes, 8, 4 << 10).all(|block| {
                    let mapped = &self.idx[block.start as usize..block.end as usize];
                    source.read_range(block).is_ok_and(|found| found == mapped)
                })
        };
        let source = self.names.idx.open().ok().filter(is_mapped);
        let read = source.and_then(|source| source.fingerprint(&Silent).ok());
        read.unwrap_or_else(|| Fingerprint::of(&self.idx))
    }

    /// Checks the first and last entries, and returns the byte at which the tokens end.
    fn check_ends(&self) -> Result<u64> {
        let IndexArrays { lengths, offsets, document_starts: starts, .. } = self.arrays();
        let number = |bytes: Option<&[u8; 8]>| bytes.map_or(0, |bytes| i64::from_le_bytes(*bytes));
        let (first, last, count) = (number(starts.first()), number(starts.last()), lengths.len());
        if (first, last) != (0, count as i64) {
            let cause =
                format!("its documents cover sequences {first} to {last}, not 0 to {count}");
            return Err(damaged(cause));
        }
        let (first, last) = (number(offsets.first()), number(offsets.last()));
        let length = lengths.last().map_or(0, |bytes| i32::from_le_bytes(*bytes));
        if first != 0 || last < 0 || length < 0 {
            return Err(damaged(format!(
                "its first sequence is at byte {first}, and its last at {last} with length {length}"
            )));
        }
        Ok(last as u64 + length as u64 * self.header.token_type.num_bytes() as u64)
    }

    fn check_bin_size(&self) -> Result<()> {
        let found = self.remote_bin.as_ref().map_or(self.bin.len() as u64, OpenFile::num_bytes);
        let needed = self.end_bytes;
        if found >= needed {
            return Ok(());
        }
        let (bin, [found, needed]) = (&self.names.bin, [found, needed].map(grouped));
        Err(damaged(format!(
            "`{bin}` is cut off: it has {found} bytes, but its index needs {needed}"
        )))
    }
}
