//! The folder of a training run: one distributed checkpoint for each saved step.
//!
//! Rank 0 begins a [`Save`], which is a hidden folder. Every rank writes its part there with
//! [`write_part`]. Rank 0 then joins their indexes, adds a manifest with the hash of each file, and
//! renames the folder. The ranks meet only in the file system, so all this can run in the background.
//! An object store renames nothing, so there the manifest alone publishes a step.

mod remote;
mod retention;
mod save;
mod step;

pub use retention::{Mode, Retention};
pub use save::{Save, Saved, write_part};
pub(crate) use step::MANIFEST;
pub use step::{Metrics, Step};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

pub use crate::formats::dcp::Share;
use crate::{Checkpoint, open};

const PREFIX: &str = "step-";

/// The folder of a step. It need not exist.
pub fn step_folder(run: &Location, number: u64) -> Location {
    run.join(format!("{PREFIX}{number:09}"))
}

pub(crate) fn step_number(name: &str) -> Option<u64> {
    let number = name.strip_prefix(PREFIX)?.parse().ok()?;
    (name == format!("{PREFIX}{number:09}")).then_some(number)
}

/// The numbers of the published steps, whole or not, from the oldest.
pub fn step_numbers(run: &Location) -> Result<Vec<u64>> {
    let entries = if run.try_exists()? { run.list()? } else { Vec::new() };
    let mut numbers = Vec::new();
    for entry in entries {
        if let Some(number) = step_number(&entry.file_name())
            && (run.is_local() || entry.join(MANIFEST).try_exists()?)
        {
            numbers.push(number);
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Whether a failure is the fault of the stored data. A failing disk or an unknown version is no
/// reason to go back to an older step.
pub fn is_damage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::BadInput | ErrorKind::NotFound)
}

pub(crate) fn open_newest(run: &Location) -> Result<Checkpoint> {
    let steps = step_numbers(run)?.into_iter().rev().map(|number| {
        let folder = step_folder(run, number);
        let opened = Step::read(run, number).and_then(|_| open(&folder));
        (folder.file_name(), opened)
    });
    crate::open::newest_whole(&run.to_string(), steps)
}
