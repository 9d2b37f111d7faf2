//! Publishing a step in an object store, where nothing can be renamed.
//!
//! Ranks write straight into the step's folder. Their file names include the save's unique token,
//! so they cannot collide with an earlier or later save of the same step. The index is first
//! written under such a name too. Writing the manifest publishes the step. When a save replaces
//! another, `.metadata` is rewritten after the manifest and the old data is deleted last. So both
//! torch and readers of the manifest always find a complete checkpoint.

use trainio_core::Result;
use trainio_store::{Location, Versioned};

use super::step::PENDING_INDEX;
use super::supersede::ExistingStep;
use super::unfinished::Unfinished;
use super::{MANIFEST, Step, list};
use crate::damage::is_damage;
use crate::formats::dcp::INDEX;

/// A copy of the manifest that is being replaced, kept in the save's hidden folder.
const REPLACED: &str = "replaced.json";

pub(super) fn data_file(save: &Unfinished, rank: usize) -> Location {
    save.step.join(format!("__{rank}_0.{}.distcp", save.token))
}

pub(super) fn pending_index(save: &Unfinished) -> Location {
    save.step.join(format!("{PENDING_INDEX}{}", save.token))
}

/// Publishes the uploaded data as a step, replacing `old`. To keep `old`, copy it aside first.
pub(super) fn publish(
    save: &Unfinished,
    (index, step): (&[u8], &Step),
    old: &ExistingStep,
) -> Result<()> {
    let write_index = || save.step.join(INDEX).write(index);
    let write_manifest = || save.step.join(MANIFEST).write(step.to_json()?.as_bytes());
    match &old.step {
        Some(replaced) => {
            save.folder.join(REPLACED).write(replaced.to_json()?.as_bytes())?;
            write_manifest().and_then(|()| write_index())?;
        }
        None => write_index().and_then(|()| write_manifest())?,
    }
    let mut stale = old.files.iter().filter(|it| *it != MANIFEST && !step.files.contains_key(*it));
    stale.try_for_each(|name| save.step.join(name).remove_file())?;
    pending_index(save).remove_file()
}

/// Completes a save whose manifest was written, and rolls back any other save.
pub(super) fn clear(save: &Unfinished) -> Result<()> {
    let (files, pending) = (list(&save.step)?, pending_index(save));
    let has = |name: &str| files.iter().any(|file| file.file_name() == name);
    let is_ours = |name: &String| name.contains(&save.token);
    let current = match Step::manifest(&save.step) {
        Err(error) if is_damage(&error) => None,
        found => found?,
    };
    let index = has(&pending.file_name()).then(|| pending.read()).transpose()?;
    let current = current.filter(|step| step.files.keys().any(is_ours));
    match (&current, index) {
        (Some(step), Some(index)) => {
            save.step.join(INDEX).write(&index)?;
            if let Some(replaced) = Step::from_file(&save.folder.join(REPLACED), &save.step)? {
                let mut stale = replaced.unchanged_files()?;
                stale.retain(|name| !step.files.contains_key(name));
                stale.iter().try_for_each(|name| save.step.join(name).remove_file())?;
            }
        }
        (None, Some(index))
            if has(INDEX) && !has(MANIFEST) && save.step.join(INDEX).read()? == index =>
        {
            save.step.join(INDEX).remove_file()?;
        }
        _ => {}
    }
    // A killed writer also leaves the leases of the files that it was writing.
    let leases = [INDEX, MANIFEST].map(|name| format!(".{name}.lock"));
    for file in &files {
        let name = file.file_name();
        let is_published = current.as_ref().is_some_and(|step| step.files.contains_key(&name));
        if is_ours(&name) && !is_published || leases.contains(&name) {
            file.remove()?;
        }
    }
    save.folder.remove()
}
