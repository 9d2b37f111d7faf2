//! An open file, read by ranges.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use trainio_core::{Error, Progress, Result};

use crate::remote::{self, Object};
use crate::replace::recover_file;
use crate::{Fingerprint, Hasher, Location};

/// An open file. It has no cursor, so clones, threads and forked processes can share it.
///
/// It reads what was opened: an object that is replaced meanwhile gives an error, never a mix.
#[derive(Clone)]
pub struct OpenFile {
    location: Location,
    backing: Backing,
    num_bytes: u64,
}

#[derive(Clone)]
enum Backing {
    File(Arc<File>),
    Object(Arc<Object>),
}

impl Location {
    /// Opens the file for ranged reads.
    pub fn open(&self) -> Result<OpenFile> {
        OpenFile::open(self)
    }

    /// Opens a file or a pipe for one pass from its start.
    pub fn open_stream(&self) -> Result<impl io::Read + Send + use<>> {
        let stream: Box<dyn io::Read + Send> = match self.local_path() {
            Some(path) => {
                recover_file(path)?;
                Box::new(File::open(path).map_err(|cause| Error::io("open", self, cause))?)
            }
            None => Box::new(self.open()?.reader(0..u64::MAX)),
        };
        Ok(stream)
    }

    /// The whole content of a small file.
    pub fn read(&self) -> Result<Vec<u8>> {
        match self.local_path() {
            Some(path) => {
                recover_file(path)?;
                fs::read(path).map_err(|cause| Error::io("read", self, cause))
            }
            None => remote::read(self),
        }
    }

    /// The whole content of a small UTF-8 file, less any byte-order mark.
    pub fn read_text(&self) -> Result<String> {
        trainio_core::text::read_text(self, &self.read()?).map(str::to_owned)
    }
}

impl OpenFile {
    pub(crate) fn open(location: &Location) -> Result<Self> {
        if !location.is_local() {
            let object = remote::open(location)?;
            let (num_bytes, backing) = (object.num_bytes(), Backing::Object(object.into()));
            return Ok(Self { location: location.clone(), backing, num_bytes });
        }
        // Checked before opening, because opening a pipe waits for its writer.
        recover_file(location.path())?;
        if location.path().metadata().is_ok_and(|status| !status.is_file()) {
            return Err(Error::bad_input(format!("`{location}` is not a regular file")));
        }
        let file =
            File::open(location.path()).map_err(|cause| Error::io("open", location, cause))?;
        Self::new(location.clone(), file)
    }

    pub(crate) fn new(location: Location, file: File) -> Result<Self> {
        let status = file.metadata().map_err(|cause| Error::io("open", &location, cause))?;
        Ok(Self { location, backing: Backing::File(file.into()), num_bytes: status.len() })
    }

    /// Where the file was opened.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The size of the file when it was opened.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// The ETag of an object, which changes when the object does. `None` for a local file.
    pub fn version(&self) -> Option<&str> {
        self.object()?.version()
    }

    /// Tells the system that the file will not be read again, so that its memory can be reused.
    pub fn release_memory(&self) {
        #[cfg(target_os = "linux")]
        if let Backing::File(file) = &self.backing {
            let _ = rustix::fs::fadvise(&**file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    fn object(&self) -> Option<&Object> {
        if let Backing::Object(object) = &self.backing { Some(object) } else { None }
    }

    /// The object, if reading it takes requests. A small object was downloaded whole when it was
    /// opened.
    pub(crate) fn ranged_object(&self) -> Option<&Arc<Object>> {
        let Backing::Object(object) = &self.backing else { return None };
        object.whole().is_none().then_some(object)
    }

    /// Fills `buffer` from `offset` on.
    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_towards(None, offset, buffer)
    }

    fn read_towards(&self, known_end: Option<u64>, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check_range(&(offset..offset.saturating_add(buffer.len() as u64)))?;
        match &self.backing {
            Backing::File(file) => (file.read_exact_at(buffer, offset))
                .map_err(|cause| Error::io("read", &self.location, cause)),
            Backing::Object(object) => object.read_into(offset, buffer, known_end),
        }
    }

    /// Fetches the given ranges of objects concurrently, and waits until they are in the cache. A
    /// [`Prefetch`](crate::Prefetch) fetches without waiting.
    pub fn prefetch<'a>(reads: impl IntoIterator<Item = (&'a Self, Range<u64>)>) -> Result<()> {
        let sound = reads.into_iter().filter(|(source, range)| range.end <= source.num_bytes);
        remote::prefetch(sound.filter_map(|(source, range)| Some((source.object()?, range))))
    }

    /// The bytes in `range`. The range is checked first, so a corrupt length causes no allocation.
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
    /// An object is first downloaded to the cache.
    pub fn map(&self) -> Result<Bytes> {
        if self.num_bytes == 0 {
            return Ok(Bytes::new());
        }
        let file = match &self.backing {
            Backing::File(file) => file.clone(),
            Backing::Object(object) => match object.whole() {
                Some(whole) => return Ok(whole),
                None => object.local_file()?.into(),
            },
        };
        // SAFETY: trainio replaces files by renaming and never writes to a published one, so the
        // mapped bytes do not change. Other programs must do the same, as the docs say.
        let map = unsafe { memmap2::Mmap::map(&*file) };
        map.map(Bytes::from_owner).map_err(|cause| Error::io("map", &self.location, cause))
    }

    /// Hashes the whole file, reporting the bytes read.
    pub fn fingerprint(&self, progress: &dyn Progress) -> Result<Fingerprint> {
        let mut hasher = Hasher::new();
        self.for_each_block(|block| {
            hasher.update(block);
            progress.advance(block.len() as u64)
        })?;
        Ok(hasher.finish())
    }

    /// Gives `each` the whole file, a block at a time.
    pub(crate) fn for_each_block(&self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const BLOCK_BYTES: u64 = 256 << 10;
        let mut buffer = vec![0; BLOCK_BYTES.min(self.num_bytes) as usize];
        for offset in (0..self.num_bytes).step_by(BLOCK_BYTES as usize) {
            let block = &mut buffer[..BLOCK_BYTES.min(self.num_bytes - offset) as usize];
            self.read_towards(Some(self.num_bytes), offset, block)?;
            each(block)?;
        }
        Ok(())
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

impl fmt::Debug for OpenFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { location, num_bytes, .. } = self;
        f.debug_struct("OpenFile")
            .field("location", location)
            .field("num_bytes", num_bytes)
            .finish()
    }
}

/// Reads one range of an [`OpenFile`] from start to end.
#[derive(Clone, Debug)]
pub struct Reader {
    source: OpenFile,
    remaining: Range<u64>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let num_left = self.remaining.end.saturating_sub(self.remaining.start);
        let count = num_left.min(buffer.len() as u64) as usize;
        if count > 0 {
            // A range that runs to the end of the file is often read only for its first bytes, so
            // its end is not passed on as a hint for reading ahead.
            let known_end = Some(self.remaining.end).filter(|&end| end < self.source.num_bytes);
            self.source.read_towards(known_end, self.remaining.start, &mut buffer[..count])?;
            self.remaining.start += count as u64;
        }
        Ok(count)
    }
}

/// Positions are those of the whole file, and the end of the range stays where it is.
impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.remaining.start.checked_add_signed(step),
            SeekFrom::End(step) => self.remaining.end.checked_add_signed(step),
        };
        self.remaining.start = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.remaining.start)
    }
}
