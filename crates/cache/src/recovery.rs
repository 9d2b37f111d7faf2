//! Recovery from a job that was killed while it replaced a result, on disk or in object storage.

use trainio_core::Result;
use trainio_store::Location;

use crate::{upload, work};

/// Finishes or undoes the replacement of `result`, if a job was killed in the middle of it.
pub fn recover(result: &Location) -> Result<()> {
    match result.local_path() {
        Some(path) => work::restore(path).and_then(|()| trainio_store::recover(result)),
        None if result.try_is_folder()? => upload::recover(result),
        None => Ok(()),
    }
}
