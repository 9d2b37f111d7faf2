//! Destinations for writers: new files, or a byte-by-byte comparison with existing files.

use trainio_cache::{FolderWriter, finish_file};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, OpenFile, Staged};

/// One file that is being written.
pub(crate) trait Sink {
    fn append(&mut self, bytes: &[u8]) -> Result<()>;
    fn num_bytes(&self) -> u64;
}

/// A set of files that are written one after the other. The entry file, such as an index, is last.
pub(crate) trait Output {
    fn create(&mut self, location: &Location) -> Result<&mut dyn Sink>;
}

impl Sink for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }

    fn num_bytes(&self) -> u64 {
        self.len() as u64
    }
}

impl Sink for Staged {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        Staged::append(self, bytes)
    }

    fn num_bytes(&self) -> u64 {
        Staged::num_bytes(self)
    }
}

/// Files in a folder that nobody reads yet. Each is closed before the next is opened.
pub(crate) struct NewFiles<'a> {
    current: Option<Staged>,
    progress: &'a dyn Progress,
}

impl<'a> NewFiles<'a> {
    pub(crate) fn new(progress: &'a dyn Progress) -> Self {
        Self { current: None, progress }
    }

    pub(crate) fn close_file(&mut self) -> Result<()> {
        self.current.take().map_or(Ok(()), finish_file)
    }
}

impl Output for NewFiles<'_> {
    fn create(&mut self, location: &Location) -> Result<&mut dyn Sink> {
        self.close_file()?;
        Ok(self.current.insert(Staged::create_with_progress(location, self.progress)?))
    }
}

/// A single-file output. The staged file also serves as the output's lock.
impl Output for Staged {
    fn create(&mut self, _: &Location) -> Result<&mut dyn Sink> {
        Ok(self)
    }
}

/// Files that are to appear together in `folder`.
pub(crate) struct FolderFiles<'a> {
    pub folder: &'a Location,
    pub writer: FolderWriter,
    /// Each file in the order of writing.
    pub files: Vec<Location>,
    pub progress: &'a dyn Progress,
}

impl Output for FolderFiles<'_> {
    fn create(&mut self, location: &Location) -> Result<&mut dyn Sink> {
        self.files.push(location.clone());
        Ok(self.writer.create(&location.path_below(self.folder), self.progress)?)
    }
}

/// An output that writes nothing, and compares the bytes with the existing files instead. It fails
/// with [`ErrorKind::Exists`] at the first difference.
#[derive(Default)]
pub(crate) struct Comparison {
    /// Each file with its size.
    pub files: Vec<(Location, u64)>,
    current: Option<OpenFile>,
    position: u64,
    buffer: Vec<u8>,
}

impl Comparison {
    pub(crate) fn end_file(&mut self) -> Result<()> {
        match self.current.take() {
            Some(file) if file.num_bytes() != self.position => Err(differs(file.location())),
            _ => Ok(()),
        }
    }
}

fn differs(location: &Location) -> Error {
    Error::new(ErrorKind::Exists, format!("`{location}` is not what this job would write"))
}

impl Output for Comparison {
    fn create(&mut self, location: &Location) -> Result<&mut dyn Sink> {
        self.end_file()?;
        let file = location.open().map_err(|_| differs(location))?;
        self.files.push((location.clone(), file.num_bytes()));
        (self.current, self.position) = (Some(file), 0);
        Ok(self)
    }
}

impl Sink for Comparison {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(file) = &self.current else { return Ok(()) };
        self.buffer.resize(bytes.len(), 0);
        if file.read_into(self.position, &mut self.buffer).is_err() || self.buffer != bytes {
            return Err(differs(file.location()));
        }
        self.position += bytes.len() as u64;
        Ok(())
    }

    fn num_bytes(&self) -> u64 {
        self.position
    }
}
