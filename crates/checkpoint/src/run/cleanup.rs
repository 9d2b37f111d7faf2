//! Cleans up after saves and deletions that did not finish.

use trainio_core::{ErrorKind, Result};
use trainio_store::Location;

use super::unfinished::Unfinished;
use super::{MANIFEST, delete, list, remote};
use crate::formats::dcp::INDEX;

/// Deletes what `save` wrote and did not publish.
pub(super) fn clear(save: &Unfinished) -> Result<()> {
    if !save.folder.is_local() {
        return remote::clear(save);
    }
    for file in list(&save.folder)? {
        let name = file.file_name();
        // Matching substrings also covers the temporary names of files that are being written.
        let ours = [".distcp", "part-", INDEX, MANIFEST];
        if ours.iter().any(|part| name.contains(part)) {
            file.remove()?;
        }
    }
    save.folder.remove_empty_folder().map(drop)
}

/// Clears the saves and finishes the deletions of killed jobs. The caller holds the run's lock.
pub(super) fn clear_leftovers(run: &Location) -> Result<()> {
    for entry in list(run)? {
        match Unfinished::of(&entry) {
            // The folder is renamed first. Its job may be stalled rather than dead, and must not go
            // on to publish a half-cleared folder.
            Some(save) if run.is_local() => {
                let taken = Unfinished::new(run, save.number);
                match save.folder.rename(&taken.folder) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    renamed => renamed.and_then(|()| clear(&taken))?,
                }
            }
            Some(save) => clear(&save)?,
            None => delete::finish(&entry)?,
        }
    }
    Ok(())
}
