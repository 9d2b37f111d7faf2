//! Finishing the replacement of a set of objects whose writer was killed.
//!
//! The writer sends every file as a multipart upload, and stores a [`Journal`] of those uploads
//! beside each file before it deletes anything. Whoever next misses one of the files, or wants to
//! write one, can then complete the uploads.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use trainio_core::{ErrorKind, Result, Silent};

use crate::listing::MAX_COPY_BYTES;
use crate::remote::{Link, SentParts, wait};
use crate::staged::hidden_sibling;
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
    /// Each member with its place. `neighbour` is any name in their bucket.
    fn located(&self, neighbour: &Location) -> impl Iterator<Item = (Location, &Member)> {
        self.files.iter().map(|it| (neighbour.with_path(it.key.as_str().into()), it))
    }

    pub fn store(&self, neighbour: &Location) -> Result<()> {
        let text = self.to_json()?;
        self.located(neighbour).try_for_each(|(file, _)| {
            wait(Link::new(&hidden_sibling(&file, ROLE))?.put(text.clone().into()))
        })
    }

    pub fn remove(&self, neighbour: &Location) -> Result<()> {
        self.located(neighbour).try_for_each(|(file, _)| hidden_sibling(&file, ROLE).remove_file())
    }

    fn beside(file: &Location) -> Result<Option<Self>> {
        let place = hidden_sibling(file, ROLE);
        match wait(Link::new(&place)?.download((None, None), &|_| true)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // What is no journal is a file of the user's, and stays. So does a journal that was
            // copied here with its folder, and is about the files of the original.
            text => Ok(Self::from_json(&text?.unwrap_or_default())
                .ok()
                .filter(|it| it.located(file).any(|(member, _)| member == *file))),
        }
    }

    /// False if neither set can be made whole, so that the copies of the old one must stay.
    fn carry_out(&self, neighbour: &Location) -> Result<bool> {
        let mut found = Vec::new();
        for (file, member) in self.located(neighbour) {
            let status = wait(Link::new(&file)?.status())?;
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
            if !member.upload.complete(&Link::new(file)?, member.num_bytes)? {
                return self.put_back(neighbour);
            }
        }
        Ok(true)
    }

    /// Restores the old set from its copies, for when a lifecycle rule has aborted the uploads.
    fn put_back(&self, neighbour: &Location) -> Result<bool> {
        let (mut new, mut copies) = (Vec::new(), Vec::new());
        for (file, member) in self.located(neighbour) {
            let (link, copy) = (Link::new(&file)?, Link::new(&copy_of(&file))?);
            if wait(link.status())?.and_then(|it| it.version) == member.old_version {
                continue;
            } else if member.old_version.is_some() {
                let status = wait(copy.status())?.filter(|it| it.num_bytes <= MAX_COPY_BYTES);
                let Some(status) = status else { return Ok(false) };
                copies.push((copy, link, status.num_bytes));
            }
            new.extend((member.is_entry || member.old_version.is_none()).then_some(file));
        }
        new.iter().rev().try_for_each(Location::remove_file)?;
        copies
            .iter()
            .try_for_each(|(copy, link, num_bytes)| wait(copy.copy_to(link, *num_bytes)))?;
        Ok(true)
    }
}

/// Finishes what the last writer of `file` left. The caller holds the lease, so that writer is gone.
pub(crate) fn finish(file: &Location) -> Result<()> {
    let Some(journal) = Journal::beside(file)? else { return Ok(()) };
    let Some((first, _)) = journal.located(file).next() else { return Ok(()) };
    // Others may have come to the same set by way of its other files.
    let _turn = Staged::lock(&hidden_sibling(&first, ROLE), &Silent)?;
    let Some(journal) = Journal::beside(file)? else { return Ok(()) };
    let is_whole = journal.carry_out(file)?;
    for (file, member) in journal.located(file) {
        member.upload.abort(&Link::new(&file)?)?;
        if is_whole {
            copy_of(&file).remove_file()?;
        }
    }
    journal.remove(file)
}

/// Where the old content of `file` is kept while its set is replaced.
pub(crate) fn copy_of(file: &Location) -> Location {
    hidden_sibling(file, "previous")
}

/// For an object that is missing: if its set is being replaced, waits for the writer or finishes its
/// work. True if the object is worth another look.
pub(crate) fn recover_object(file: &Location) -> Result<bool> {
    let link = Link::new(file)?;
    if link.is_web() || link.is_root() || Journal::beside(file)?.is_none() {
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

/// What `read` gives for an object, after recovering the object if it is missing.
pub(crate) fn reading<T>(file: &Location, read: impl Fn() -> Result<T>) -> Result<T> {
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound && recover_object(file)? => read(),
        other => other,
    }
}

/// [`Link::list`] in full, after recovering each missing file whose name `is_wanted`.
pub(crate) fn listing(
    folder: &Location,
    start: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<Entry>, bool)> {
    let link = Link::new(folder)?;
    let list = |start: &str| wait(link.list(start, None));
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
