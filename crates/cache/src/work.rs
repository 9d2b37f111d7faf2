//! The hidden folder in which one writer builds a result.
//!
//! Each writer has its own work folder, because on some file systems a lock excludes only the
//! writers on the same machine. The folder's name identifies the process that made it, so a later
//! job can tell whether it is abandoned. If the output folder exists, the work folder is inside it,
//! because the output may be a mount point. Otherwise it is beside the output.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, process};

use trainio_core::Result;
use trainio_store::{Location, Lock, LockMode, WriterId};

use crate::checksums::Checksums;
use crate::files::{
    WORK, is_inner_work_folder, measure, names_in, sibling, status, work_folder_target,
};
use crate::inspect::Recorded;
use crate::record::Record;

/// There is no way to tell whether a process on another machine is alive, so its work folder counts
/// as abandoned only after this long without a write.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
const OWNER_LOCK: &str = "lock";
const NEW: &str = "new";
/// The old result is moved here while it is replaced as a whole, such as a file by a folder.
const PREVIOUS: &str = "previous";

/// The work folders of this process, each with the path of its result.
static OPEN: Mutex<Vec<(PathBuf, PathBuf)>> = Mutex::new(Vec::new());

fn open_folders() -> MutexGuard<'static, Vec<(PathBuf, PathBuf)>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes what this process has built and not published. It is meant to be called from the thread
/// that handles signals, just before the process exits.
pub fn discard_builds() {
    for (folder, place) in open_folders().iter() {
        let _ = clear(folder, place);
    }
}

/// A name that no other writer has.
pub(crate) fn token() -> String {
    WriterId::unique().to_string()
}

fn writer_of(folder: &Path) -> Option<WriterId> {
    WriterId::parse(folder.file_name()?.to_str()?.rsplit_once(&format!(".{WORK}-"))?.1)
}

/// Whether the writer of a work folder is gone. The caller has found the result's lock free.
pub(crate) fn is_abandoned(folder: &Path) -> bool {
    let lock = folder.join(OWNER_LOCK);
    let is_locked = lock.exists() && matches!(Lock::try_take(&lock, LockMode::Alone), Ok(None));
    !is_locked && writer_of(folder).is_none_or(|writer| has_ended(writer, folder))
}

/// Whether `writer` has exited. It was writing at `path`, and holds no lock that is visible from
/// this machine.
pub(crate) fn has_ended(writer: WriterId, path: &Path) -> bool {
    match writer.is_running() {
        Some(is_running) => !is_running,
        // The writer may be on another machine. Only on Linux does its id name the machine, and
        // only there can a file system's locks be local to one machine.
        None if cfg!(target_os = "linux") => {
            measure(path).1.elapsed().is_ok_and(|it| it > ABANDONED_AFTER)
        }
        None => true,
    }
}

/// The work folders for the result at `place`.
fn folders_for(place: &Path) -> Vec<PathBuf> {
    let (own, location) = (sibling(place, WORK), Location::from(place));
    let own = Location::from(own).file_name();
    let beside = names_in(&location.parent()).unwrap_or_default().into_iter();
    let beside = beside.filter(|name| {
        work_folder_target(name).is_some() && work_folder_target(name) == work_folder_target(&own)
    });
    let inside = names_in(&location)
        .unwrap_or_default()
        .into_iter()
        .filter(|name| is_inner_work_folder(name));
    let folders = beside.map(|it| place.with_file_name(it)).chain(inside.map(|it| place.join(it)));
    folders.filter(|it| it.is_dir() && !it.is_symlink()).collect()
}

/// Deletes the work folders that killed jobs left for `place`. Those that this user may not delete
/// stay, and do not block a new build.
pub(crate) fn sweep(place: &Path) {
    for folder in folders_for(place).iter().filter(|it| is_abandoned(it)) {
        let _ = clear(folder, place);
    }
}

/// Like [`sweep`], for a caller that does not hold the result's lock. It skips work folders from
/// release 0.1.0, because only that lock shows whether they are in use.
pub(crate) fn sweep_without_lock(place: &Path) {
    let folders = folders_for(place).into_iter().filter(|it| writer_of(it).is_some());
    for folder in folders.filter(|it| is_abandoned(it)) {
        let _ = clear(&folder, place);
    }
}

/// Puts the old result back, if a job was killed between the two renames that replace it.
pub(crate) fn restore(place: &Path) -> Result<()> {
    if status(place)?.is_some() {
        return Ok(());
    }
    // A work folder that this user cannot read belongs to another user, and is skipped.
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
pub(crate) fn clear(folder: &Path, place: &Path) -> Result<()> {
    put_back(folder, place)?;
    let (work, previous) = (Location::from(folder), Location::from(folder.join(PREVIOUS)));
    if writer_of(folder).is_some() {
        return work.remove();
    }
    // In a work folder from release 0.1.0, `previous` may contain the user's own files, so it is
    // deleted only if its record covers everything in it.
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
pub(crate) struct Work {
    folder: PathBuf,
    place: PathBuf,
    /// The process that made the folder. A forked child leaves it alone.
    owner: Option<u32>,
    lock: Option<Lock>,
}

impl Work {
    pub(crate) fn new(place: &Path) -> Self {
        let role = format!("{WORK}-{}", token());
        let folder =
            if place.is_dir() { place.join(format!(".{role}")) } else { sibling(place, &role) };
        Self { folder, place: place.into(), owner: None, lock: None }
    }

    pub(crate) fn open(&mut self) -> Result<()> {
        if self.owner.is_none() {
            Location::from(self.folder.join(NEW)).create_folder()?;
            open_folders().push((self.folder.clone(), self.place.clone()));
            self.owner = Some(process::id());
            self.lock =
                Lock::try_take(&self.folder.join(OWNER_LOCK), LockMode::Alone).unwrap_or(None);
        }
        Ok(())
    }

    /// The path at which the result is built. It has the same file name as the result.
    pub(crate) fn aside(&self) -> Location {
        self.folder.join(NEW).join(self.place.file_name().unwrap_or("output".as_ref())).into()
    }

    /// Replaces everything at the result's path with what was built in the work folder.
    pub(crate) fn swap(&mut self) -> Result<()> {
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
