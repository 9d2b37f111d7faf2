//! The border with the parquet crate: our bytes go in, and only our errors come out.

use std::fmt::Display;
use std::io::BufReader;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use trainio_core::{Error, Result, catch_quietly};
use trainio_store::{Location, Source};

/// A [`Source`], as the parquet crate reads it: a page at a time.
pub(super) struct Pages(pub Source);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.num_bytes()
    }
}

impl ChunkReader for Pages {
    type T = BufReader<trainio_store::Reader>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(1 << 10, self.0.reader(start..u64::MAX)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let bytes = self.0.read_range(start..start.saturating_add(length as u64));
        bytes.map(Bytes::from).map_err(|error| ParquetError::General(error.message().to_owned()))
    }
}

pub(super) fn unreadable(location: &Location, cause: impl Display) -> Error {
    Error::bad_input(format!("cannot read the Parquet data: {cause}"))
        .at(location)
        .with_hint("if the file is damaged, copy or download it again")
}

/// Runs `read`, which panics on some damaged files. The caller must drop its reader on an error.
pub(super) fn guarded<T, E: Display>(
    location: &Location,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    match catch_quietly(read) {
        Some(result) => result.map_err(|cause| unreadable(location, cause)),
        None => Err(unreadable(location, "its parts contradict each other")),
    }
}
