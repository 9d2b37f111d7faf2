//! Finishing the replacement of a set of objects whose writer was killed.
//!
//! The writer sends every file as a multipart upload, and stores a [`Journal`] of those uploads
//! beside each file before it deletes anything. The next process that finds one of the files
//! missing, or wants to write one, can then complete the uploads.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use trainio_core::{ErrorKind, Result, Silent};

use super::handle::MAX_COPY_BYTES;
use super::upload::SentParts;
use super::{Handle, Status, wait};
use crate::location::hidden_sibling;
use crate::{Entry, Fingerprint, Location, Staged, Versioned};

const ROLE: &str = "replacing";

/// The files of one set in one bucket, in the order in which they are to appear.
#[derive(Serialize, Deserialize)]
pub(crate) struct Journal {
    pub files: Vec<Member>,
}

impl Versioned for Journal {
    const FORMAT: &'static str = "trainio.object-replacement";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub key: String,
    /// Whether readers open this file first.
    pub is_entry: bool,
    /// The ETag of the object that is replaced, if there is one.
    pub old_version: Option<String>,
    pub num_bytes: u64,
    pub content: Fingerprint,
    pub upload: SentParts,
}

impl Journal {
    /// Each member with its location. `neighbour` is any location in the same bucket.
    fn located(&self, neighbour: &Location) -> impl Iterator<Item = (Location, &Member)> {
        self.files.iter().map(|it| (neighbour.with_path(it.key.as_str().into()), it))
    }

    pub(super) fn store(&self, neighbour: &Location) -> Result<()> {
        let text = self.to_json()?;
        self.located(neighbour).try_for_each(|(file, _)| {
            wait(Handle::new(&hidden_sibling(&file, ROLE))?.put(text.clone().into()))
        })
    }

    pub(super) fn remove(&self, neighbour: &Location) -> Result<()> {
        self.located(neighbour).try_for_each(|(file, _)| hidden_sibling(&file, ROLE).remove_file())
    }

    fn beside(file: &Location) -> Result<Option<Self>> {
        let place = hidden_sibling(file, ROLE);
        match wait(Handle::new(&place)?.download((None, None), &|_| true)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // An object that does not parse as a journal is the user's, and is left alone. So is a
            // journal that was copied here with its folder, because it describes the original
            // files.
            text => Ok(Self::from_json(&text?.unwrap_or_default())
                .ok()
                .filter(|it| it.located(file).any(|(member, _)| member == *file))),
        }
    }

    /// Completes the journal's uploads, or restores the old files if the uploads are gone. Returns
    /// false if neither is possible, in which case the backups of the old files must stay.
    fn roll_forward(&self, neighbour: &Location) -> Result<bool> {
        let mut found = Vec::new();
        for (file, member) in self.located(neighbour) {
            let status = wait(Handle::new(&file)?.status())?;
            let is_old =
                status.as_ref().and_then(|it| it.version.as_ref()) == member.old_version.as_ref();
            found.push((file, member, status, is_old));
        }
        if found.iter().all(|(.., is_old)| *is_old) {
            return Ok(true);
        }
        let mut pending = Vec::new();
        for (file, member, status, is_old) in found {
            let has_arrived = status.as_ref().is_some_and(|it| it.num_bytes == member.num_bytes)
                && file.open()?.fingerprint(&Silent)? == member.content;
            if !has_arrived && status.is_some() && !is_old {
                // Another program has written this file since.
                return Ok(false);
            }
            pending.extend((!has_arrived).then_some((file, member)));
        }
        let mut entries = pending.iter().rev().filter(|(_, member)| member.is_entry);
        entries.try_for_each(|(file, _)| file.remove_file())?;
        for (file, member) in &pending {
            if !member.upload.complete(&Handle::new(file)?, member.num_bytes)? {
                return self.restore_backups(neighbour);
            }
        }
        Ok(true)
    }

    /// Restores the old set from its backups. This is needed when a lifecycle rule has aborted the
    /// uploads.
    fn restore_backups(&self, neighbour: &Location) -> Result<bool> {
        let mut changed = Vec::new();
        for (file, member) in self.located(neighbour) {
            if wait(Handle::new(&file)?.status())?.and_then(|it| it.version) == member.old_version {
                continue;
            }
            let existed = member.old_version.is_some();
            let is_copyable = |copy: Status| copy.num_bytes <= MAX_COPY_BYTES;
            if existed && !wait(Handle::new(&backup_of(&file))?.status())?.is_some_and(is_copyable)
            {
                return Ok(false);
            }
            changed.push(Replaced {
                file,
                is_entry: member.is_entry,
                existed,
                has_backup: existed,
            });
        }
        restore(&changed)
    }
}

/// A file of a set that is no longer as it was before the set was replaced.
pub(super) struct Replaced {
    pub file: Location,
    pub is_entry: bool,
    pub existed: bool,
    pub has_backup: bool,
}

/// Deletes the new entry files and any file that did not exist before, then restores the old files
/// from their backups, entry files last. Returns false, and restores nothing, if an old file has no
/// backup.
pub(super) fn restore(changed: &[Replaced]) -> Result<bool> {
    let mut new = changed.iter().rev().filter(|it| it.is_entry || !it.existed);
    new.try_for_each(|it| it.file.remove_file())?;
    let mut old = changed.iter().filter(|it| it.existed);
    if old.clone().any(|it| !it.has_backup) {
        return Ok(false);
    }
    old.try_for_each(|it| backup_of(&it.file).copy_to(&it.file)).map(|()| true)
}

/// Finishes what the last writer of `file` left. The caller holds the lease, so that writer is
/// gone.
pub(crate) fn finish(file: &Location) -> Result<()> {
    let Some(journal) = Journal::beside(file)? else { return Ok(()) };
    let Some((first, _)) = journal.located(file).next() else { return Ok(()) };
    // Other processes may be recovering the same set through its other files.
    let _lock = Staged::lock(&hidden_sibling(&first, ROLE), &Silent)?;
    let Some(journal) = Journal::beside(file)? else { return Ok(()) };
    let is_whole = journal.roll_forward(file)?;
    for (file, member) in journal.located(file) {
        member.upload.abort(&Handle::new(&file)?)?;
        if is_whole {
            backup_of(&file).remove_file()?;
        }
    }
    journal.remove(file)
}

/// Where the old content of `file` is kept while its set is replaced.
pub(crate) fn backup_of(file: &Location) -> Location {
    hidden_sibling(file, "previous")
}

/// Recovers a missing object whose set is being replaced, by waiting for the writer or finishing
/// its work. Returns true if the caller should look for the object again.
pub(crate) fn recover_object(file: &Location) -> Result<bool> {
    let handle = Handle::new(file)?;
    if handle.is_web() || handle.is_root() || Journal::beside(file)?.is_none() {
        return Ok(false);
    }
    let taken = Staged::lock(file, &Silent).map_err(|error| {
        error.with_hint(
            "a job was killed while it replaced this file; \
             any trainio command that may write there finishes its work",
        )
    });
    taken.map(|_| true)
}

/// Calls `read`. If the object is missing and can be recovered, it is recovered and `read` is
/// called again.
pub(crate) fn read_with_recovery<T>(file: &Location, read: impl Fn() -> Result<T>) -> Result<T> {
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound && recover_object(file)? => read(),
        other => other,
    }
}

/// [`Handle::list`] in full, after recovering each missing file whose name `is_wanted`.
pub(crate) fn listing(
    folder: &Location,
    start: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<Entry>, bool)> {
    let handle = Handle::new(folder)?;
    let list = |start: &str| wait(handle.list(start, None));
    let (entries, exists) = list(start)?;
    let hidden = if start.is_empty() { Vec::new() } else { list(&format!(".{start}"))?.0 };
    let names: HashSet<_> =
        entries.iter().chain(&hidden).map(|it| it.location.file_name()).collect();
    let mut is_changed = false;
    for name in &names {
        let file = name.strip_prefix('.').and_then(|it| it.strip_suffix(ROLE)?.strip_suffix('.'));
        if let Some(file) =
            file.filter(|it| !it.is_empty() && !names.contains(*it) && is_wanted(it))
        {
            is_changed |= recover_object(&folder.join(file))?;
        }
    }
    if is_changed { list(start) } else { Ok((entries, exists)) }
}
