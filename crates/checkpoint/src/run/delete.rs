//! Deletes the files that a step's manifest lists, and no others.
//!
//! The manifest is first moved out of the step's folder, to a hidden name in the run's folder. That
//! unpublishes the step at once. It also keeps the list of files until all are deleted, so another
//! job can finish an interrupted deletion.

use trainio_core::Result;
use trainio_store::{Location, Versioned};

use super::{MANIFEST, Step, is_token, step_folder, token};

const DELETED: &str = ".deleted-step-";

/// If `entry` is the hidden manifest of a step that is being deleted, the number of that step.
pub(super) fn step_of(entry: &Location) -> Option<u64> {
    let name = entry.file_name();
    let (number, token) = name.strip_prefix(DELETED)?.strip_suffix(".json")?.split_once('-')?;
    number.parse().ok().filter(|_| is_token(token))
}

/// Deletes a step whose files the caller has found unchanged, or has copied.
pub(super) fn delete(run: &Location, step: &Step) -> Result<()> {
    let folder = step_folder(run, step.number);
    let record = run.join(format!("{DELETED}{}-{}.json", step.number, token()));
    if run.is_local() {
        folder.join(MANIFEST).rename(&record)?;
    } else {
        record.write(step.to_json()?.as_bytes())?;
        folder.join(MANIFEST).remove_file()?;
    }
    step.files.keys().try_for_each(|name| folder.join(name).remove_file())?;
    folder.remove_empty_folder()?;
    record.remove_file()
}

/// Finishes an interrupted deletion. Does nothing if `record` is not the hidden manifest of one.
pub(super) fn finish(record: &Location) -> Result<()> {
    let Some(number) = step_of(record) else { return Ok(()) };
    let folder = step_folder(&record.parent(), number);
    let Some(step) = Step::from_file(record, &folder)? else { return Ok(()) };
    // With a manifest in place, the deletion never began or the step has been saved again.
    if !folder.join(MANIFEST).try_exists()? {
        step.unchanged_files()?.iter().try_for_each(|name| folder.join(name).remove_file())?;
        folder.remove_empty_folder()?;
    }
    record.remove_file()
}
