//! An open file, read by ranges.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use trainio_core::{Error, Progress, Result};

use crate::{Fingerprint, Hasher, Location};

/// An open file. It has no cursor, so clones, threads and forked processes can share it.
#[derive(Clone, Debug)]
pub struct Source {
    location: Location,
    file: Arc<File>,
    num_bytes: u64,
}

impl Source {
    pub(crate) fn open(location: &Location) -> Result<Self> {
        // Checked before opening, because opening a pipe waits for its writer.
        if location.is_folder() || location.is_stream() {
            return Err(Error::bad_input(format!("`{location}` is not a regular file")));
        }
        let file =
            File::open(location.path()).map_err(|cause| Error::io("open", location, cause))?;
        Self::new(location.clone(), file)
    }

    pub(crate) fn new(location: Location, file: File) -> Result<Self> {
        let status = file.metadata().map_err(|cause| Error::io("open", &location, cause))?;
        Ok(Self { location, file: Arc::new(file), num_bytes: status.len() })
    }

    /// Where the file was opened.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The size of the file when it was opened.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// Fills `buffer` from `offset` on.
    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check_range(&(offset..offset.saturating_add(buffer.len() as u64)))?;
        let read = self.file.read_exact_at(buffer, offset);
        read.map_err(|cause| Error::io("read", &self.location, cause))
    }

    /// The bytes in `range`. It is checked first, so a false length allocates nothing.
    pub fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>> {
        self.check_range(&range)?;
        let mut buffer = vec![0; (range.end - range.start) as usize];
        self.read_into(range.start, &mut buffer)?;
        Ok(buffer)
    }

    /// An unbuffered reader of `range`, which is cut to the size of the file.
    pub fn reader(&self, range: Range<u64>) -> Reader {
        Reader { source: self.clone(), remaining: range.start..range.end.min(self.num_bytes) }
    }

    /// The whole file, mapped into memory. Pages are read on use and shared between processes.
    pub fn map(&self) -> Result<Bytes> {
        if self.num_bytes == 0 {
            return Ok(Bytes::new());
        }
        // SAFETY: trainio replaces files by renaming and never writes to a published one, so the
        // mapped bytes do not change. Other programs must do the same, as the docs say.
        let map = unsafe { memmap2::Mmap::map(&*self.file) };
        map.map(Bytes::from_owner).map_err(|cause| Error::io("map", &self.location, cause))
    }

    /// Hashes the whole file, reporting the bytes read.
    pub fn fingerprint(&self, progress: &dyn Progress) -> Result<Fingerprint> {
        const BLOCK_BYTES: u64 = 256 << 10;
        let mut hasher = Hasher::new();
        let mut buffer = vec![0; BLOCK_BYTES.min(self.num_bytes) as usize];
        for offset in (0..self.num_bytes).step_by(BLOCK_BYTES as usize) {
            let block = &mut buffer[..BLOCK_BYTES.min(self.num_bytes - offset) as usize];
            self.read_into(offset, block)?;
            hasher.update(block);
            progress.advance(block.len() as u64)?;
        }
        Ok(hasher.finish())
    }

    fn check_range(&self, range: &Range<u64>) -> Result<()> {
        if range.start <= range.end && range.end <= self.num_bytes {
            return Ok(());
        }
        let Self { location, num_bytes, .. } = self;
        let Range { start, end } = range;
        Err(Error::bad_input(format!(
            "`{location}` has {num_bytes} bytes, but bytes {start} to {end} are needed"
        ))
        .with_hint("the file is cut off or damaged; copy or write it again"))
    }
}

/// Reads one range of a [`Source`] from start to end.
#[derive(Clone, Debug)]
pub struct Reader {
    source: Source,
    remaining: Range<u64>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let num_left = self.remaining.end.saturating_sub(self.remaining.start);
        let count = num_left.min(buffer.len() as u64) as usize;
        if count > 0 {
            self.source.read_into(self.remaining.start, &mut buffer[..count])?;
            self.remaining.start += count as u64;
        }
        Ok(count)
    }
}
