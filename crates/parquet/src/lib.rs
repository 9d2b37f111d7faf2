//! What both readers of Parquet need from the parquet crate: our files go in, and only our errors
//! come out, even for a damaged file on which that crate panics or would overflow the stack.

mod schema;

use std::io::{self, BufReader};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
pub use schema::check_depth;
use trainio_core::{Error, Result, catch_panic};
use trainio_store::{OpenFile, Reader};

/// An open file as the parquet crate reads it: a page at a time.
pub struct Pages {
    /// The file.
    pub file: OpenFile,
    /// How much to read at once for the header of a page.
    pub header_bytes: usize,
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.file.num_bytes()
    }
}

impl ChunkReader for Pages {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(self.header_bytes, self.file.reader(start..u64::MAX)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let bytes = self.file.read_range(start..start.saturating_add(length as u64));
        Ok(bytes.map_err(io::Error::from)?.into())
    }
}

/// Runs `read`, which calls the parquet crate. `damaged` makes the error for a fault of the file,
/// from its description. After an error the caller must drop its reader.
pub fn guarded<T>(
    read: impl FnOnce() -> Result<T, ParquetError>,
    damaged: impl Fn(&str) -> Error,
) -> Result<T> {
    let result = catch_panic(read).ok_or_else(|| damaged("its parts contradict each other"))?;
    result.map_err(|cause| own_error(cause).unwrap_or_else(|cause| damaged(&cause)))
}

/// The error of ours that passed through the parquet crate, or else the text of `cause`.
pub fn own_error(cause: ParquetError) -> Result<Error, String> {
    let ParquetError::External(inner) = cause else { return Err(cause.to_string()) };
    match inner.downcast::<io::Error>() {
        Ok(cause) => cause.downcast().map_err(|cause| cause.to_string()),
        Err(other) => Err(other.to_string()),
    }
}
