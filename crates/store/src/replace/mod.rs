//! Replaces several local files atomically.
//!
//! The writer first stores a [`journal`] in each folder that it will change. It then moves the old
//! files aside, moves the new ones in, and commits by renaming its first journal. Only then are the
//! old files deleted. If the writer is killed, the next reader or writer finds the journal and
//! [`recover`]s: it restores the old files if the commit had not happened, and deletes them if it
//! had.
//!
//! `remote::replace` has the journal for object storage, where nothing can be renamed.

mod journal;
mod recover;

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use trainio_core::{Error, Result};

pub(crate) use self::journal::FOLDER as JOURNAL_FOLDER;
use self::journal::{Change, Journal, JournalContent, State};
pub use self::recover::recover;
pub(crate) use self::recover::{recover_file, recover_folder};
use crate::held_locks::Committing;
use crate::local::{Access, Stamp, destination, folder_of, found, rename_new, sync_folder};
use crate::staged::{Replaces, not_a_file, taken_over};
use crate::{Location, Staged, WriterId};

/// Changes to local files that take effect together or not at all, even if the process is killed.
///
/// Add last the file that readers open first, such as an index. All old files are removed, in
/// reverse order, before any new one appears, so even another program never sees a mix of old and
/// new files.
///
/// ```
/// use trainio_store::{Location, Replacement};
///
/// # let guard = tempfile::tempdir()?;
/// # let folder = Location::from(guard.path());
/// folder.join("part-1").write(b"old")?;
/// folder.join(".work/whole").write(b"new")?;
///
/// let mut replacement = Replacement::new(&folder);
/// replacement.remove(&folder.join("part-1"));
/// replacement.put(&folder.join(".work/whole"), &folder.join("whole"));
/// replacement.commit()?;
/// assert_eq!(folder.join("whole").read()?, b"new");
/// assert!(!folder.join("part-1").exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Replacement {
    folder: Location,
    requests: Vec<Request>,
}

struct Request {
    target: Location,
    new: Option<NewFile>,
    replaces: Replaces,
    /// Whether other sets of files use the target too, so that it must never be missing.
    is_shared: bool,
}

enum NewFile {
    Finished(Location),
    Staged(Box<Staged>),
}

/// A request, with its links followed.
struct Step<'a> {
    request: &'a Request,
    source: Option<PathBuf>,
    /// The path of the target, in a folder whose name has no links.
    path: PathBuf,
}

impl Replacement {
    /// Starts a replacement of files in `folder`. Targets may also lie in other folders.
    pub fn new(folder: &Location) -> Self {
        Self { folder: folder.clone(), requests: Vec::new() }
    }

    /// Moves the finished `file` to `target`, following links. An existing file is replaced, and
    /// the new one inherits its permissions. After a failure, `file` may be gone.
    pub fn put(&mut self, file: &Location, target: &Location) {
        self.request(target, Some(NewFile::Finished(file.clone())), Replaces::Anything, false);
    }

    /// [`Replacement::put`] for a target that must not exist. If it does, nothing is changed.
    pub fn put_new(&mut self, file: &Location, target: &Location) {
        self.request(target, Some(NewFile::Finished(file.clone())), Replaces::Only(None), false);
    }

    /// Publishes a staged file as part of this replacement.
    pub fn put_staged(&mut self, file: Staged) {
        self.stage(file, false);
    }

    /// Deletes the file `target`, which need not exist. A link is deleted, not what it leads to.
    /// A target that is also put is just replaced.
    pub fn remove(&mut self, target: &Location) {
        self.request(target, None, Replaces::Anything, false);
    }

    pub(crate) fn stage(&mut self, file: Staged, is_shared: bool) {
        let (target, replaces) = (file.target().clone(), file.replaces);
        self.request(&target, Some(NewFile::Staged(file.into())), replaces, is_shared);
    }

    fn request(
        &mut self,
        target: &Location,
        new: Option<NewFile>,
        replaces: Replaces,
        is_shared: bool,
    ) {
        self.requests.push(Request { target: target.clone(), new, replaces, is_shared });
    }

    /// Makes all the changes, durably. If it fails, the old files are in place.
    pub fn commit(mut self) -> Result<()> {
        let put = self.requests.iter().filter(|it| it.new.is_some());
        let put: HashSet<_> = put.map(|it| it.target.clone()).collect();
        self.requests.retain(|it| it.new.is_some() || !put.contains(&it.target));
        let copied = self.requests.iter_mut().map(Request::store).collect::<Result<Vec<_>>>()?;
        let steps = self.steps()?;
        match &steps[..] {
            [] => {}
            // One rename is atomic by itself.
            [step @ Step { source: Some(source), .. }] => {
                recover_file(&step.path)?;
                let old = step.prepare(None)?.old;
                let _committing = Committing::begin();
                let may_replace =
                    old.is_some() || matches!(step.request.replaces, Replaces::Anything);
                step.move_in(source, may_replace)?;
                sync_folder(folder_of(&step.path));
            }
            _ => self.commit_with_journals(&steps)?,
        }
        copied.iter().flatten().for_each(|file| drop(file.remove_file()));
        Ok(())
    }

    fn steps(&self) -> Result<Vec<Step<'_>>> {
        let (mut steps, mut put) = (Vec::new(), HashSet::new());
        for request in &self.requests {
            let failed = |cause| Error::io("replace", &request.target, cause);
            let target = local(&request.target)?;
            let (source, path) = match &request.new {
                Some(NewFile::Staged(file)) => (Some(file.partial()), file.destination.clone()),
                Some(NewFile::Finished(file)) => {
                    (Some(local(file)?), destination(target).map_err(failed)?)
                }
                None => (None, target.to_owned()),
            };
            let name = path.file_name().ok_or_else(|| not_a_file(&request.target))?;
            let path = match folder_of(&path).canonicalize() {
                Err(cause) if source.is_none() && cause.kind() == ErrorKind::NotFound => continue,
                folder => folder.map_err(failed)?.join(name),
            };
            if source.is_some() && !put.insert(path.clone()) {
                return Err(Error::usage(format!("two files would both be `{}`", path.display())));
            }
            steps.push(Step { request, source: source.map(Path::to_owned), path });
        }
        steps.retain(|step| step.source.is_some() || put.insert(step.path.clone()));
        Ok(steps)
    }

    fn commit_with_journals(&self, steps: &[Step<'_>]) -> Result<()> {
        let first = local(&self.folder)?.canonicalize();
        let mut folders = vec![first.map_err(|cause| Error::io("write in", &self.folder, cause))?];
        for folder in steps.iter().map(|step| folder_of(&step.path)) {
            if !folders.iter().any(|it| it == folder) {
                folders.push(folder.to_owned());
            }
        }
        loop {
            for folder in &folders {
                let inside = steps.iter().filter(|step| folder_of(&step.path) == folder);
                let names: HashSet<_> = inside.filter_map(|step| step.path.file_name()).collect();
                recover::recover_matching(folder, &|name| names.contains(name))?;
            }
            // A file with a new name inherits the permissions of a removed file, so that the data
            // does not become more widely readable.
            let removed = steps.iter().rev().filter(|step| step.source.is_none());
            let usual = removed.filter_map(|step| Access::at(&step.path).ok()?).next();
            let changes = steps.iter().map(|step| step.prepare(usual.as_ref()));
            let changes = changes.collect::<Result<Vec<_>>>()?;

            let committing = Committing::begin();
            let (id, mut journals) = (WriterId::unique(), Vec::new());
            let outcome =
                store_journals(id, &folders, steps, &changes, &mut journals).and_then(|is_alone| {
                    is_alone.then(|| swap(id, steps, &changes, &mut journals)).transpose()
                });
            if let Ok(Some(())) = outcome {
                // The replacement is committed. Whatever cannot be cleaned up now is left to the
                // next command.
                let _ = journals.iter_mut().rev().try_for_each(Journal::finish);
                return Ok(());
            }
            let undone: Vec<_> = journals.iter_mut().rev().map(Journal::undo).collect();
            if let Err(error) = outcome {
                return Err(match undone.iter().all(io::Result::is_ok) {
                    true => error,
                    false => {
                        error.with_hint("the next command that opens it puts the old files back")
                    }
                });
            }
            drop((journals, committing));
            // Both conflicting writers may have backed off, so each retries after a random delay.
            thread::sleep(Duration::from_millis(RandomState::new().hash_one(0) % 50));
        }
    }
}

/// Stores the journals. Returns false if another writer is replacing the same files, or has just
/// changed them.
fn store_journals(
    id: WriterId,
    folders: &[PathBuf],
    steps: &[Step<'_>],
    changes: &[Change],
    journals: &mut Vec<Journal>,
) -> Result<bool> {
    for (number, folder) in folders.iter().enumerate() {
        let inside = steps.iter().zip(changes).filter(|(step, _)| folder_of(&step.path) == folder);
        let changes = inside.map(|(_, change)| change.clone()).collect();
        let content = match number {
            0 => JournalContent::leading(folder, &folders[1..], changes),
            _ => JournalContent::following(folder, &folders[0], changes),
        };
        journals.push(Journal::create(folder, id, content)?);
    }
    for journal in journals {
        if journal.has_conflict()? {
            return Ok(false);
        }
    }
    for (step, change) in steps.iter().zip(changes) {
        if Stamp::at(&step.path).map_err(|cause| step.failed(cause))? != change.old {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Moves the old files out and the new ones in, and commits.
fn swap(
    id: WriterId,
    steps: &[Step<'_>],
    changes: &[Change],
    journals: &mut [Journal],
) -> Result<()> {
    let renew = |step: &Step<'_>| {
        let renewed = journals.iter().try_for_each(Journal::renew);
        renewed.map_err(|_| taken_over(&step.request.target))
    };
    let mut is_in_place = vec![false; steps.len()];
    for (number, (step, change)) in steps.iter().zip(changes).enumerate().rev() {
        let Some(old) = change.old else { continue };
        renew(step)?;
        let aside = change.aside(folder_of(&step.path), id);
        is_in_place[number] = step.request.is_shared && fs::hard_link(&step.path, &aside).is_ok();
        if !is_in_place[number] {
            fs::rename(&step.path, &aside).map_err(|cause| step.failed(cause))?;
        }
        if Stamp::at(&aside).map_err(|cause| step.failed(cause))? != Some(old) {
            return Err(changed_meanwhile(&step.request.target));
        }
    }
    for (step, is_in_place) in steps.iter().zip(is_in_place) {
        if let Some(source) = &step.source {
            renew(step)?;
            step.move_in(source, is_in_place)?;
        }
    }
    journals.iter().for_each(|journal| sync_folder(&journal.folder));
    let entry = &steps[steps.len() - 1].request.target;
    journals[0].set_state(State::Committed).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => taken_over(entry),
        _ => Error::io("publish", entry, cause),
    })
}

impl Request {
    /// Makes sure that the new file is synced and on the file system of its target. If it had to be
    /// copied there, this returns the original, which is deleted after the commit.
    fn store(&mut self) -> Result<Option<Location>> {
        let failed = |cause| Error::io("write", &self.target, cause);
        let file = match &mut self.new {
            None => return Ok(None),
            Some(NewFile::Staged(file)) => return file.sync().map(|()| None),
            Some(NewFile::Finished(file)) => file.clone(),
        };
        self.target.parent().create_folder()?;
        let path = destination(local(&self.target)?).map_err(failed)?;
        let opened = File::open(local(&file)?).map_err(|cause| Error::io("open", &file, cause))?;
        let disk = |path: &Path| folder_of(path).metadata().map(|it| it.dev()).map_err(failed);
        if disk(local(&file)?)? == disk(&path)? {
            return opened.sync_all().map(|()| None).map_err(failed);
        }
        let mut copy = Staged::create(&self.target)?;
        file.open()?.for_each_block(|block| copy.append(block))?;
        copy.close()?;
        self.new = Some(NewFile::Staged(copy.into()));
        Ok(Some(file))
    }
}

impl Step<'_> {
    fn failed(&self, cause: io::Error) -> Error {
        Error::io("publish", &self.request.target, cause)
    }

    /// Checks that the target may be replaced. The new file gets the target's permissions, or
    /// `usual` if the target does not exist.
    fn prepare(&self, usual: Option<&Access>) -> Result<Change> {
        let Request { target, new, replaces, .. } = self.request;
        let failed = |cause| self.failed(cause);
        if let Some(NewFile::Staged(file)) = new {
            file.confirm()?;
        }
        let status = found(self.path.symlink_metadata()).map_err(failed)?;
        if status.as_ref().is_some_and(|it| !it.is_file() && !it.is_symlink()) {
            return Err(not_a_file(target));
        }
        let old = status.as_ref().map(Stamp::of);
        if matches!(replaces, Replaces::Only(seen) if old.is_some() && *seen != old) {
            return Err(changed_meanwhile(target));
        }
        let Some(source) = &self.source else {
            return Ok(Change::new(&self.path, old, None, None));
        };
        if let Some(access) = Access::at(&self.path).map_err(failed)?.as_ref().or(usual) {
            access.give(source).map_err(failed)?;
        }
        let stamp = Stamp::of(&source.metadata().map_err(failed)?);
        let staged = matches!(new, Some(NewFile::Staged(_))).then_some(source.as_path());
        Ok(Change::new(&self.path, old, Some(stamp), staged))
    }

    fn move_in(&self, source: &Path, may_replace: bool) -> Result<()> {
        let moved = if may_replace {
            fs::rename(source, &self.path)
        } else {
            rename_new(source, &self.path)
        };
        moved.map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => changed_meanwhile(&self.request.target),
            _ => self.failed(cause),
        })
    }
}

fn local(location: &Location) -> Result<&Path> {
    let remote = || Error::unsupported(format!("`{location}` is where nothing can be renamed"));
    location.local_path().ok_or_else(remote)
}

fn changed_meanwhile(target: &Location) -> Error {
    Error::exists(target, "another job wrote it while this one ran")
}
