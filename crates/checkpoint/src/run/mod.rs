//! The folder of a training run: one distributed checkpoint for each saved step.
//!
//! Rank 0 begins a [`Save`], which is a hidden folder. Every rank writes its part there with
//! [`write_part`]. Rank 0 then merges their indexes, adds a manifest with the hash of each file,
//! and renames the folder. The ranks coordinate only through the file system, so all this can run
//! in the background. An object store cannot rename, so there writing the manifest publishes a
//! step.
//!
//! A file is deleted only if a manifest records it, it has not changed since, and its step is in
//! the [`History`] of the job that deletes it. Any other step that is in the way goes to
//! `superseded`.

mod cleanup;
mod delete;
mod history;
mod new_run;
mod part;
mod remote;
mod restore;
mod retention;
mod save;
mod skeleton;
mod step;
mod supersede;
mod unfinished;

use std::hash::{BuildHasher, RandomState};
use std::process;
use std::time::SystemTime;

pub use history::History;
pub use new_run::check_is_new;
pub use part::write_part;
pub use retention::{Mode, Retention, Spared};
pub use save::{Save, Saved, add_metrics};
pub(crate) use step::MANIFEST;
pub use step::{Metrics, Step};
use trainio_core::{ErrorKind, Result};
use trainio_store::Location;

pub use crate::damage::is_damage;
use crate::formats::dcp::INDEX;
pub use crate::formats::dcp::Share;

const PREFIX: &str = "step-";

/// Sixteen hexadecimal digits that no other save, attempt or deletion has.
fn token() -> String {
    // A forked child repeats its parent's hash keys.
    format!("{:016x}", RandomState::new().hash_one((process::id(), SystemTime::now())))
}

fn is_token(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The folder of a step. It need not exist.
pub fn step_folder(run: &Location, number: u64) -> Location {
    run.join(format!("{PREFIX}{number:09}"))
}

pub(crate) fn step_number(name: &str) -> Option<u64> {
    let number = name.strip_prefix(PREFIX)?.parse().ok()?;
    (name == format!("{PREFIX}{number:09}")).then_some(number)
}

/// The numbers of the published steps, including damaged ones, in ascending order.
pub fn step_numbers(run: &Location) -> Result<Vec<u64>> {
    let entries = list(run)?;
    let mut numbers = Vec::new();
    for entry in &entries {
        let Some(number) = step_number(&entry.file_name()) else { continue };
        let is_being_deleted = || entries.iter().any(|it| delete::step_of(it) == Some(number));
        if entry.join(MANIFEST).try_exists()?
            || run.is_local() && !is_being_deleted() && looks_like_a_step(entry)?
        {
            numbers.push(number);
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Whether a folder without a manifest is a damaged or half-copied step, rather than the user's own
/// files that stayed behind when a step was deleted.
fn looks_like_a_step(folder: &Location) -> Result<bool> {
    if folder.try_exists()? && !folder.try_is_folder()? {
        return Ok(false);
    }
    let files = list(folder)?;
    Ok(files.is_empty() || files.iter().any(|file| is_checkpoint_file(&file.file_name())))
}

/// Whether a file of this name is a part of a distributed checkpoint.
fn is_checkpoint_file(name: &str) -> bool {
    name == INDEX || name == MANIFEST || name.starts_with("__") && name.ends_with(".distcp")
}

/// The entries of a folder. One that does not exist has none, and any other failure is an error.
fn list(folder: &Location) -> Result<Vec<Location>> {
    if !folder.is_local() && !folder.try_exists()? {
        return Ok(Vec::new());
    }
    match folder.list() {
        Err(error) if folder.is_local() && error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed,
    }
}
