//! Finishing or undoing the replacements that killed writers left.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use trainio_core::{Error, Result, interrupt};

use super::journal::{ChangeState, FOLDER, Journal, Label, Occupant, State};
use crate::held_locks::is_presumed_dead;
use crate::local::{MAX_LINKS, folder_of, found, is_mine, is_sticky};
use crate::writer::{LEASE, MtimeWatch};
use crate::{Location, WriterId, write_lock};

/// A replacement is quick, so one that makes no progress for this long has been suspended.
const MAX_STALL: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// Finishes or undoes a killed replacement of this file, of the files with this prefix, or of
/// files in this folder. A replacement that is under way is waited for.
///
/// Opening, reading, listing or looking for a [`Location`] does this by itself. Call it before you
/// hand a path to other code.
pub fn recover(location: &Location) -> Result<()> {
    let Some(path) = location.local_path() else { return Ok(()) };
    let start = path.file_name().unwrap_or_default().as_encoded_bytes();
    recover_matching(folder_of(path), &|name| name.as_encoded_bytes().starts_with(start))?;
    recover_file(path)?;
    recover_folder(path)
}

/// Recovers one file, and the file that it is a link to.
pub(crate) fn recover_file(path: &Path) -> Result<()> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        recover_matching(folder_of(&path), &|name| Some(name) == path.file_name())?;
        match path.read_link() {
            Ok(next) => path = folder_of(&path).join(next),
            Err(_) => break,
        }
    }
    Ok(())
}

pub(crate) fn recover_folder(folder: &Path) -> Result<()> {
    recover_matching(folder, &|_| true)
}

/// Returns once no unfinished replacement in `folder` involves a file that `is_wanted` accepts.
/// Other replacements are recovered too if that takes no waiting, and their failures are ignored.
pub(super) fn recover_matching(folder: &Path, is_wanted: &dyn Fn(&OsStr) -> bool) -> Result<()> {
    let failed = |cause| Error::io("look in", folder.display(), cause);
    let journals = folder.join(FOLDER);
    match found(journals.symlink_metadata()) {
        Ok(Some(status)) if status.is_dir() => {}
        Ok(_) => return Ok(()),
        // The caller's own access will fail in the same way, with a better error message.
        Err(_) if folder.join(".").metadata().is_err() => return Ok(()),
        Err(cause) => return Err(failed(cause)),
    }
    let labels = match Label::list(folder) {
        // The folder of journals is unreadable only until its creator has set its mode, and is
        // empty until then.
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            if fs::remove_dir(&journals).is_ok() {
                return Ok(());
            }
            thread::sleep(20 * POLL);
            Label::list(folder)
        }
        other => other,
    };
    let labels = labels.map_err(failed)?;
    if labels.is_empty() {
        let _ = fs::remove_dir(&journals);
    }
    labels.into_iter().try_for_each(|label| recover_journal(folder, label, is_wanted))
}

fn recover_journal(folder: &Path, label: Label, is_wanted: &dyn Fn(&OsStr) -> bool) -> Result<()> {
    let mut watch = MtimeWatch::default();
    let mut next = match Journal::open(folder, label) {
        Err(_) if label.state == State::Committed => return Ok(()),
        other => other?,
    };
    loop {
        let Some(mut journal) = next.map_or_else(|| find(folder, label.id), |it| Ok(Some(it)))?
        else {
            return Ok(());
        };
        let is_needed =
            journal.label.state != State::Committed && journal.names().any(|it| is_wanted(&it));
        let modified = journal.status.modified().map_err(|cause| unfinished(folder, cause))?;
        let unchanged_for = watch.unchanged_for(modified);
        let is_dead = journal.label.owner.is_none_or(|owner| match owner.is_running() {
            Some(is_running) => !is_running,
            None => {
                !journal.is_locked() && is_presumed_dead(&owner, modified, unchanged_for > LEASE)
            }
        });
        if is_dead {
            match resolve(&mut journal) {
                Ok(true) => return Ok(()),
                Ok(false) if unchanged_for > MAX_STALL && is_needed => {
                    return Err(stalled(folder));
                }
                Ok(false) => {}
                Err(error) => return if is_needed { Err(error) } else { Ok(()) },
            }
        } else if unchanged_for > MAX_STALL && is_needed {
            return Err(stalled(folder));
        }
        if !is_needed {
            return Ok(());
        }
        drop(journal);
        interrupt::check()?;
        thread::sleep(POLL);
        next = None;
    }
}

/// The journal of the replacement `id` in `folder`, whatever its name is by now.
fn find(folder: &Path, id: WriterId) -> Result<Option<Journal>> {
    let mut last = None;
    loop {
        let labels = Label::list(folder).map_err(|cause| unfinished(folder, cause))?;
        let label = labels.into_iter().find(|it| it.id == id).filter(|it| Some(*it) != last);
        let Some(label) = label else { return Ok(None) };
        if let Some(journal) = Journal::open(folder, label)? {
            return Ok(Some(journal));
        }
        last = Some(label);
    }
}

/// Undoes or finishes the journal of a dead owner. False if another process was quicker.
fn resolve(journal: &mut Journal) -> Result<bool> {
    let (folder, id) = (journal.folder.clone(), journal.label.id);
    let mut leader = match journal.leader() {
        Some(leader) if journal.label.state == State::Pending => find(&leader, id)?,
        _ => None,
    };
    // A committed leader is deleted only after its followers are marked as committed, so a missing
    // leader means that there was no commit.
    let decider = leader.as_ref().unwrap_or(journal);
    let state = match decider.label.state {
        State::Committed => State::Committed,
        State::Pending | State::Aborted => State::Aborted,
    };
    let states = journal.inspect_changes().map_err(|cause| unfinished(&folder, cause))?;
    let has_begun = states.iter().any(|it| it.has_aside || it.occupant == Occupant::New);
    let foreign = states.iter().find(|it| it.occupant == Occupant::Foreign && it.is_put);
    let is_superseded = state == State::Aborted && has_begun && foreign.is_some();
    let is_filled = |it: &ChangeState| matches!(it.occupant, Occupant::New | Occupant::Foreign);
    if let Some(foreign) = foreign.filter(|_| is_superseded)
        && !states.iter().all(|it| !it.is_put || is_filled(it))
    {
        return Err(in_the_way(&folder, &foreign.path));
    }

    let is_undecided = |it: &&mut Journal| it.label.state == State::Pending;
    let taken = (leader.as_mut().filter(is_undecided).map_or(Ok(()), |it| take(it, state)))
        .and_then(|()| take(journal, state));
    match taken {
        Ok(()) => {}
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
        // The files are all old or all new, so they can be read as they are.
        Err(_) if state == State::Committed || !has_begun => return Ok(true),
        Err(cause) => return Err(unfinished(&folder, cause)),
    }

    let other_folders: Vec<_> = journal.followers().into_iter().chain(journal.leader()).collect();
    if state == State::Committed {
        let mut are_all_marked = true;
        for follower in journal.followers() {
            let is_marked =
                |mut it: Journal| it.label.state == state || take(&mut it, state).is_ok();
            are_all_marked &= find(&follower, id).is_ok_and(|it| it.is_none_or(is_marked));
        }
        let _ = are_all_marked.then(|| journal.finish());
    } else {
        let undone = if is_superseded { journal.delete() } else { journal.undo() };
        undone.map_err(|cause| unfinished(&folder, cause))?;
    }
    drop(leader);
    write_lock::sweep(&folder);
    // The journals in the other folders would be recovered on their next access anyway. This only
    // cleans up sooner.
    for other_folder in other_folders {
        if let Ok(Some(other)) = find(&other_folder, id) {
            let _ = recover_journal(&other_folder, other.label, &|_| false);
        }
    }
    Ok(true)
}

fn take(journal: &mut Journal, state: State) -> io::Result<()> {
    // In a sticky folder such as /tmp, another user's journal is not trusted to move this user's
    // files.
    if !is_mine(&journal.status) && is_sticky(&journal.folder.metadata()?) {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "the job was another user's"));
    }
    journal.take(state)
}

fn unfinished(folder: &Path, cause: io::Error) -> Error {
    let folder = folder.display();
    let message = format!(
        "a job was stopped while it replaced files in `{folder}`, and the old files cannot be put \
         back: {cause}"
    );
    Error::new(trainio_core::ErrorKind::Io, message)
        .with_hint("run this command once as a user who can write there; nothing has been lost")
}

fn in_the_way(folder: &Path, file: &Path) -> Error {
    let (folder, file) = (folder.display(), file.display());
    let message = format!(
        "a job was stopped while it replaced files in `{folder}`, and `{file}` has changed since"
    );
    Error::new(trainio_core::ErrorKind::Io, message)
        .with_hint("move that file away and run again, which puts the old files back")
}

fn stalled(folder: &Path) -> Error {
    let message =
        format!("another job is replacing files in `{}`, and stands still", folder.display());
    Error::new(trainio_core::ErrorKind::Io, message)
        .with_hint("let that job go on, or end it, and run again")
}
