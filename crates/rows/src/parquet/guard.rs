//! The border with the parquet crate: our bytes go in, and only our errors come out.

use std::cell::Cell;
use std::fmt::Display;
use std::io::BufReader;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use trainio_core::{Error, Result};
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

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `read`, which panics on some damaged files. The caller must drop its reader on an error.
pub(super) fn guarded<T, E: Display>(
    location: &Location,
    read: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                report(info);
            }
        }));
    });
    let was_guarded = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(was_guarded);
    match outcome {
        Ok(result) => result.map_err(|cause| unreadable(location, cause)),
        Err(_) => Err(unreadable(location, "its parts contradict each other")),
    }
}
