//! The hidden folder in which one writer builds a result.
//!
//! Each writer has its own, because on some file systems a lock keeps away only the writers of one
//! machine. Its name says which process made it, so a later job can tell whether it is abandoned.
//! It lies inside an output folder that exists, which may be a mount point, and else beside it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, process};

use trainio_core::Result;
use trainio_store::{Location, Lock, LockMode, WriterId};

use crate::checksums::Checksums;
use crate::files::{RECORD, WORK, measure, names_in, sibling, status};
use crate::inspect::Recorded;
use crate::record::Record;

/// Whether a process on another machine lives cannot be known, so its work stays for this long.
const SILENCE: Duration = Duration::from_secs(24 * 3600);
const OWNER_LOCK: &str = "lock";
const NEW: &str = "new";
/// Where the old result is while a file and a folder change places.
const PREVIOUS: &str = "previous";

/// The work folders of this process, each with its result's place.
static OPEN: Mutex<Vec<(PathBuf, PathBuf)>> = Mutex::new(Vec::new());

fn open_folders() -> MutexGuard<'static, Vec<(PathBuf, PathBuf)>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes what this process has built and not published. For a signal handler's thread, just
/// before the process exits.
pub fn discard_builds() {
    for (folder, place) in open_folders().iter() {
        let _ = clear(folder, place);
    }
}

/// A name that no other writer has.
pub fn token() -> String {
    WriterId::unique().to_string()
}

/// The name of the result that the work folder `name` is beside, which is empty if it is inside.
pub fn result_of(name: &str) -> Option<&str> {
    let (result, token) = name.rsplit_once(&format!(".{WORK}"))?;
    // Release 0.1.0 had one work folder for all writers, and so does object storage.
    (token.is_empty() || WriterId::parse(token.strip_prefix('-')?).is_some()).then_some(())?;
    if result.is_empty() { Some("") } else { result.strip_prefix('.') }
}

/// Whether this name in a result's folder is that of a work folder.
pub fn is_inner(name: &str) -> bool {
    result_of(name) == Some("")
}

/// Whether this name in a result's folder belongs to a job that is running or was killed.
pub fn is_scratch(name: &str) -> bool {
    is_inner(name) || name.starts_with('.') && name.ends_with(&format!("..{RECORD}.partial"))
}

fn writer_of(folder: &Path) -> Option<WriterId> {
    WriterId::parse(folder.file_name()?.to_str()?.rsplit_once(&format!(".{WORK}-"))?.1)
}

/// Whether the writer of a work folder is gone. The caller has found the result's lock free.
pub fn is_abandoned(folder: &Path) -> bool {
    let lock = folder.join(OWNER_LOCK);
    let is_locked = lock.exists() && matches!(Lock::try_take(&lock, LockMode::Alone), Ok(None));
    !is_locked && writer_of(folder).is_none_or(|writer| has_ended(writer, folder))
}

/// Whether `writer`, which writes at `path` and holds no lock that shows here, has ended.
pub fn has_ended(writer: WriterId, path: &Path) -> bool {
    match writer.is_running() {
        Some(is_running) => !is_running,
        // Only Linux tells which machine a writer is on, and has file systems with local locks.
        None if cfg!(target_os = "linux") => measure(path).1.elapsed().is_ok_and(|it| it > SILENCE),
        None => true,
    }
}

/// The work folders for the result at `place`.
fn folders_for(place: &Path) -> Vec<PathBuf> {
    let (own, location) = (sibling(place, WORK), Location::from(place));
    let own = Location::from(own).file_name();
    let beside = names_in(&location.parent()).unwrap_or_default().into_iter();
    let beside =
        beside.filter(|name| result_of(name).is_some() && result_of(name) == result_of(&own));
    let inside = names_in(&location).unwrap_or_default().into_iter().filter(|name| is_inner(name));
    let folders = beside.map(|it| place.with_file_name(it)).chain(inside.map(|it| place.join(it)));
    folders.filter(|it| it.is_dir() && !it.is_symlink()).collect()
}

/// Deletes what killed jobs left for `place`. What this user may not delete stays, and is not in the way.
pub fn sweep(place: &Path) {
    for folder in folders_for(place).iter().filter(|it| is_abandoned(it)) {
        let _ = clear(folder, place);
    }
}

/// [`sweep`] for a caller that does not hold the result's lock, which is all that marks a work folder
/// of release 0.1.0 as in use.
pub fn sweep_without_lock(place: &Path) {
    let folders = folders_for(place).into_iter().filter(|it| writer_of(it).is_some());
    for folder in folders.filter(|it| is_abandoned(it)) {
        let _ = clear(&folder, place);
    }
}

/// Puts the old result back, if a job was killed between the two renames that replace it.
pub fn restore(place: &Path) -> Result<()> {
    if status(place)?.is_some() {
        return Ok(());
    }
    // A folder that this user may not look into is a colleague's.
    for folder in
        folders_for(place).iter().filter(|it| it.join(PREVIOUS).symlink_metadata().is_ok())
    {
        put_back(folder, place)?;
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

fn put_back(folder: &Path, place: &Path) -> Result<()> {
    let previous = folder.join(PREVIOUS);
    if status(place)?.is_none() && status(&previous)?.is_some() {
        Location::from(previous).rename(&place.into())?;
    }
    Ok(())
}

/// Deletes a work folder whose writer has ended.
pub fn clear(folder: &Path, place: &Path) -> Result<()> {
    put_back(folder, place)?;
    let (work, previous) = (Location::from(folder), Location::from(folder.join(PREVIOUS)));
    if writer_of(folder).is_some() {
        return work.remove();
    }
    // Release 0.1.0 moved any folder here, with the user's files in it.
    work.join(NEW).remove()?;
    if let Some(record) = Record::find(&previous)? {
        let checksums = &Checksums::new(None, &trainio_core::Silent);
        let recorded = Recorded { result: &previous, record: &record, checksums };
        if recorded.first_foreign()?.is_none() {
            previous.remove()?;
        }
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}

/// This writer's work folder. It is made on first use, and deleted when this is dropped.
pub struct Work {
    folder: PathBuf,
    place: PathBuf,
    /// The process that made the folder. A forked child leaves it alone.
    owner: Option<u32>,
    lock: Option<Lock>,
}

impl Work {
    pub fn new(place: &Path) -> Self {
        let role = format!("{WORK}-{}", token());
        let folder =
            if place.is_dir() { place.join(format!(".{role}")) } else { sibling(place, &role) };
        Self { folder, place: place.into(), owner: None, lock: None }
    }

    pub fn open(&mut self) -> Result<()> {
        if self.owner.is_none() {
            Location::from(self.folder.join(NEW)).create_folder()?;
            open_folders().push((self.folder.clone(), self.place.clone()));
            self.owner = Some(process::id());
            self.lock =
                Lock::try_take(&self.folder.join(OWNER_LOCK), LockMode::Alone).unwrap_or(None);
        }
        Ok(())
    }

    /// Where the result is built. It ends in the result's own name.
    pub fn aside(&self) -> Location {
        self.folder.join(NEW).join(self.place.file_name().unwrap_or("output".as_ref())).into()
    }

    /// Makes what is aside the result, in place of all that is there.
    pub fn swap(&mut self) -> Result<()> {
        let beside = sibling(&self.place, &format!("{WORK}-{}", token()));
        let mut open = open_folders();
        Location::from(self.folder.as_path()).rename(&beside.as_path().into())?;
        open.iter_mut().filter(|it| it.0 == self.folder).for_each(|it| it.0.clone_from(&beside));
        self.folder = beside;
        self.aside()
            .publish_folder(&self.place.as_path().into(), &self.folder.join(PREVIOUS).into())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // NFS cannot delete a folder while a file in it is open.
        self.lock = None;
        if self.owner == Some(process::id()) {
            let _ = clear(&self.folder, &self.place);
            open_folders().retain(|(folder, _)| *folder != self.folder);
        }
    }
}
