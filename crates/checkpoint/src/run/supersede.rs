//! Moves steps that conflict with a new one into `superseded`, where they are never deleted.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use super::step::is_link;
use super::{MANIFEST, Step, delete, is_checkpoint_file, list, step_folder};
use crate::damage::is_damage;

pub(super) const SUPERSEDED: &str = "superseded";

/// The checkpoint that is already in a step's folder. It may be damaged or incomplete.
pub(super) struct ExistingStep {
    folder: Location,
    /// Its manifest, if that can be read.
    pub step: Option<Step>,
    /// The names of its files that exist. The user's other files are not among them.
    pub files: BTreeSet<String>,
}

impl ExistingStep {
    /// An existing file with one of the `incoming` names counts as part of the checkpoint, so that
    /// it is copied aside rather than overwritten.
    pub(super) fn find(folder: &Location, incoming: &[&str]) -> Result<Self> {
        let step = match Step::manifest(folder) {
            Err(error) if is_damage(&error) || error.kind() == ErrorKind::Unsupported => None,
            found => found?,
        };
        let is_its_own = |name: &String| match &step {
            _ if name == MANIFEST || incoming.contains(&name.as_str()) => true,
            Some(step) => step.files.contains_key(name),
            None => is_checkpoint_file(name),
        };
        let files = list(folder)?.iter().map(Location::file_name).filter(is_its_own).collect();
        Ok(Self { folder: folder.clone(), step, files })
    }

    /// Whether it is exactly the files that its manifest records, as they were written.
    pub(super) fn is_as_recorded(&self) -> Result<bool> {
        let Some(step) = &self.step else { return Ok(false) };
        let recorded = step.files.len();
        Ok(self.files.len() == recorded + 1 && step.unchanged_files()?.len() == recorded)
    }

    /// Copies it into `superseded`, by hard links where the file system has them.
    pub(super) fn copy_aside(&self) -> Result<Location> {
        let aside = free_name(&self.folder)?;
        aside.create_folder()?;
        let (manifest, others): (Vec<_>, Vec<_>) =
            self.files.iter().partition(|name| *name == MANIFEST);
        for name in others.into_iter().chain(manifest) {
            let (file, copy) = (self.folder.join(name), aside.join(name));
            let paths = file.local_path().zip(copy.local_path());
            let link = |(from, to): (&Path, &Path)| fs::hard_link(from.canonicalize()?, to);
            if paths.map(link).is_none_or(|linked| linked.is_err()) && file.try_exists()? {
                file.copy_to(&copy)?;
            }
        }
        Ok(aside)
    }
}

/// Moves a step into `superseded`, and says where it went.
pub(super) fn move_aside(run: &Location, number: u64) -> Result<Location> {
    let folder = step_folder(run, number);
    if run.is_local() {
        return rename_aside(&folder);
    }
    let existing = ExistingStep::find(&folder, &[])?;
    let aside = existing.copy_aside()?;
    match &existing.step {
        Some(step) if step.number == number => delete::delete(run, step)?,
        _ => {
            folder.join(MANIFEST).remove_file()?;
            existing.files.iter().try_for_each(|name| folder.join(name).remove_file())?;
        }
    }
    Ok(aside)
}

/// Moves a local folder, file or link into `superseded`.
pub(super) fn rename_aside(entry: &Location) -> Result<Location> {
    let aside = free_name(entry)?;
    aside.parent().create_folder()?;
    let paths = entry.local_path().zip(aside.local_path());
    let Some((link, moved)) = paths.filter(|_| is_link(entry).unwrap_or(false)) else {
        return entry.rename(&aside).map(|()| aside);
    };
    // A relative link must lead to the same place from one folder further down.
    let relink = || {
        symlink(Path::new("..").join(link.read_link()?), moved)?;
        fs::remove_file(link)
    };
    relink().map_err(|cause| Error::io("move", entry, cause))?;
    Ok(aside)
}

fn free_name(step: &Location) -> Result<Location> {
    let first = step.parent().join(SUPERSEDED).join(step.file_name());
    let (mut name, mut attempt) = (first.clone(), 1_u64);
    while name.try_exists()? || is_link(&name)? {
        attempt += 1;
        name = first.with_suffix(&format!(".{attempt}"));
    }
    Ok(name)
}
