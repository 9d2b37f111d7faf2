//! Nameless files for data that a job spills to disk and reads back.

use std::fs::File;
use std::io::{BufWriter, Write};

use trainio_core::{Error, Result};

use crate::remote::spool_folder;
use crate::{Location, OpenFile};

/// A temporary file. It has no name, so even a killed process leaves nothing behind.
pub struct Scratch {
    location: Location,
    writer: BufWriter<File>,
    num_bytes: u64,
}

impl Scratch {
    /// Starts a file on the disk of `output`, which has room for data of that size;
    /// the system's temporary folder is often small or held in memory. For a remote output it
    /// is on the disk of the cache.
    pub fn beside(output: &Location) -> Result<Self> {
        let folder =
            if output.is_local() { output.destination()?.parent() } else { spool_folder()? };
        folder.create_folder()?;
        let file = tempfile::tempfile_in(folder.path());
        let file = file.map_err(|cause| Error::io("write in", &folder, cause))?;
        let writer = BufWriter::with_capacity(256 << 10, file);
        Ok(Self { location: output.clone(), writer, num_bytes: 0 })
    }

    /// Appends `bytes`.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.num_bytes += bytes.len() as u64;
        self.writer.write_all(bytes).map_err(|cause| Error::io("write", &self.location, cause))
    }

    /// The number of bytes written so far.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// Ends writing and opens the content for reading.
    pub fn into_source(self) -> Result<OpenFile> {
        match self.writer.into_inner() {
            Ok(file) => OpenFile::new(self.location, file),
            Err(cause) => Err(Error::io("write", &self.location, cause.into_error())),
        }
    }
}

impl Write for Scratch {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    /// Does nothing: the bytes have no reader until [`Scratch::into_source`].
    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
