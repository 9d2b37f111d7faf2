//! Deleting a step's own files, and no others.
//!
//! The manifest first moves out of the step, to a hidden name in the run. That ends the step at
//! once, and keeps the list of its files until the last is gone, so a killed deletion can be finished.

use trainio_core::Result;
use trainio_store::{Location, Versioned};

use super::{MANIFEST, Step, is_token, step_folder, token};

const DELETED: &str = ".deleted-step-";

/// The step that this entry of a run is the record of deleting.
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

/// Finishes a deletion that was killed. Any other entry of the run is left alone.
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
