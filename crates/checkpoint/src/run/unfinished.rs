//! The hidden folder of a save, and clearing what killed jobs have left.

use trainio_core::{ErrorKind, Result};
use trainio_store::Location;

use super::{MANIFEST, delete, is_token, list, remote, step_folder, token};
use crate::formats::dcp::INDEX;

const HIDDEN: &str = ".unpublished-";

/// A save that has not ended. A local one writes its files in `folder`. In an object store the data
/// goes straight to `step`, and `folder` marks the save while it lasts.
pub(super) struct Unfinished {
    pub folder: Location,
    pub step: Location,
    pub number: u64,
    pub token: String,
}

impl Unfinished {
    pub fn new(run: &Location, number: u64) -> Self {
        let (token, step) = (token(), step_folder(run, number));
        Self { folder: run.join(format!("{HIDDEN}{number}-{token}")), step, number, token }
    }

    /// The save that a hidden folder belongs to. `None` for a name that trainio does not make.
    pub fn of(folder: &Location) -> Option<Self> {
        let name = folder.file_name();
        let (number, token) = name.strip_prefix(HIDDEN)?.split_once('-')?;
        let number = number.parse().ok()?;
        let step = step_folder(&folder.parent(), number);
        is_token(token).then(|| Self { folder: folder.clone(), step, number, token: token.into() })
    }

    pub fn begin(&self) -> Result<()> {
        match self.folder.is_local() {
            true => self.folder.create_folder(),
            false => self.folder.join("begun").write(b""),
        }
    }

    /// Deletes what this save wrote and did not publish.
    pub fn clear(&self) -> Result<()> {
        if !self.folder.is_local() {
            return remote::clear(self);
        }
        for file in list(&self.folder)? {
            let name = file.file_name();
            // This also takes in the hidden names that files have while they are written.
            let ours = [".distcp", "part-", INDEX, MANIFEST];
            if ours.iter().any(|part| name.contains(part)) {
                file.remove()?;
            }
        }
        self.folder.remove_empty_folder().map(drop)
    }
}

/// Clears the saves and finishes the deletions of killed jobs. The caller holds the run's lock.
pub(super) fn clear_leftovers(run: &Location) -> Result<()> {
    for entry in list(run)? {
        match Unfinished::of(&entry) {
            // A job that was only stalled must not go on to publish a half-cleared folder.
            Some(save) if run.is_local() => {
                let taken = Unfinished::new(run, save.number);
                match save.folder.rename(&taken.folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    renamed => renamed.and_then(|()| taken.clear())?,
                }
            }
            Some(save) => save.clear()?,
            None => delete::finish(&entry)?,
        }
    }
    Ok(())
}
