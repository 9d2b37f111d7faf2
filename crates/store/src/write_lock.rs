//! The lock that lets only one writer at a time write a file.
//!
//! The writer of `name` holds the lock file `.name.partial`, and writes its data to its own partial
//! file, `.WRITER.name.partial`. The lock file lists the writers that have held it, the current one
//! last. So the next writer finds what a killed one left, and no leftovers pile up.
//!
//! A lock is held while its file is under `flock`, or while its modification time is being renewed.
//! A writer that was wrongly presumed dead shares no file with its successor, and fails when it
//! tries to publish.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::time::Duration;

use crate::held_locks::{self, HeldLock};
use crate::local::{folder_of, found, is_mine, own_name, remove_file};
use crate::location::hidden_sibling;
use crate::lock_file::{
    DISCARDED, HEADER, LockFile, SAVED, append_line, holder, is_refusal, options,
};
use crate::writer::{LEASE, MtimeWatch};
use crate::{Location, WriterId};

/// How long a writer has to put its id into a lock file that it has just created.
const ID_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// The sole right to write a file. Dropping it deletes the partial file, unless that is kept.
pub(crate) struct WriteLock {
    id: WriterId,
    lock: PathBuf,
    /// Where this writer builds the file. It may hold what an earlier writer had saved.
    pub partial: PathBuf,
    flock: Option<File>,
    process: u32,
}

/// One writer's attempts to take the lock.
pub(crate) struct LockRequest {
    id: WriterId,
    file: PathBuf,
    /// How many stale lock files were skipped because they cannot be deleted. The lock file then
    /// has this number in its name, as in `.name.1.partial`.
    num_skipped: usize,
    /// Whether this writer has inherited a partial file before getting the lock.
    has_bytes: bool,
    watch: MtimeWatch,
}

impl LockRequest {
    pub(crate) fn new(file: &Path) -> Self {
        let (id, watch) = (WriterId::unique(), MtimeWatch::default());
        Self { id, file: file.to_owned(), num_skipped: 0, has_bytes: false, watch }
    }

    /// The lock, unless another writer holds it.
    pub(crate) fn try_take(&mut self) -> io::Result<Option<WriteLock>> {
        let write_lock = self.attempt();
        if std::mem::take(&mut self.has_bytes) && !matches!(write_lock, Ok(Some(_))) {
            let _ = remove_file(&own_name(&self.file, self.id, "partial"));
        }
        write_lock
    }

    fn attempt(&mut self) -> io::Result<Option<WriteLock>> {
        loop {
            let role = match self.num_skipped {
                0 => "partial".to_owned(),
                number => format!("{number}.partial"),
            };
            let path = hidden_sibling(&Location::from(self.file.as_path()), &role);
            let path = path.path();
            match options().append(true).create_new(true).open(path) {
                Ok(file) => return self.claim_new(file, path),
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
            let Some(lock) = LockFile::open_unheld(path)? else { return Ok(None) };
            let is_stopped = lock.is_stopped();
            if !is_stopped && !self.has_lapsed(&lock)? {
                return Ok(None);
            } else if lock.can_be_taken_over() {
                return self.take_over(lock, path, is_stopped);
            } else if lock.is_legacy_partial() {
                found(fs::rename(path, own_name(&self.file, self.id, "partial")))?;
                self.has_bytes = true;
                continue;
            }
            for writer in &lock.writers {
                let _ = remove_file(&own_name(&self.file, writer, "partial"));
            }
            match remove_file(path) {
                Ok(()) => {}
                Err(cause) if is_refusal(&cause) => self.num_skipped += 1,
                Err(cause) => return Err(cause),
            }
        }
    }

    fn has_lapsed(&mut self, lock: &LockFile) -> io::Result<bool> {
        let modified = lock.status.modified()?;
        let unchanged_for = self.watch.unchanged_for(modified);
        Ok(match lock.writers.last() {
            Some(writer) => held_locks::is_presumed_dead(writer, modified, unchanged_for > LEASE),
            None => unchanged_for.max(modified.elapsed().unwrap_or_default()) > ID_WRITE_TIMEOUT,
        })
    }

    fn claim_new(&self, mut file: File, path: &Path) -> io::Result<Option<WriteLock>> {
        // Another writer that looks at the file holds its `flock` for a moment.
        while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Other users must be able to read who holds the lock.
        let _ = file.set_permissions(Permissions::from_mode(0o644));
        let written = file.write_all(format!("{HEADER}{}\n", self.id).as_bytes());
        // Over NFS, closing a descriptor flushes the bytes to the server, where other nodes see
        // them.
        let written = written.and_then(|()| file.try_clone().map(drop));
        written.inspect_err(|_| drop(remove_file(path)))?;
        Ok(Some(self.register(file, path)))
    }

    fn take_over(
        &self,
        lock: LockFile,
        path: &Path,
        is_stopped: bool,
    ) -> io::Result<Option<WriteLock>> {
        let LockFile { file: Some(mut file), writers, is_saved, .. } = lock else {
            return Ok(None);
        };
        file.write_all(format!("\n{}\n", self.id).as_bytes())?;
        file.sync_data()?;
        // Where `flock` is local to a node, two writers can get this far. The one that appended its
        // id last wins.
        if holder(path)? != Some(self.id) {
            return Ok(None);
        }
        let write_lock = self.register(file, path);
        // A failure from here on must not delete the saved progress.
        held_locks::set_kept(self.id, is_saved);
        let mut is_wanted = true;
        for writer in writers.iter().rev() {
            let left = own_name(&self.file, writer, "partial");
            let Some(status) = found(left.symlink_metadata())? else { continue };
            if std::mem::take(&mut is_wanted) && status.is_file() && is_mine(&status) {
                // A writer that is only presumed dead may still write to its open file, so that
                // file is copied rather than renamed.
                let is_closed = is_stopped && writers.last() == Some(writer)
                    || writer.is_running() == Some(false);
                let inherited = match is_closed && status.nlink() == 1 {
                    true => fs::rename(&left, &write_lock.partial),
                    false if is_saved => fs::copy(&left, &write_lock.partial).map(drop),
                    false => Ok(()),
                };
                found(inherited)?;
                if status.mode() & 0o600 != 0o600 {
                    let mode = Permissions::from_mode(status.mode() | 0o600);
                    found(fs::set_permissions(&write_lock.partial, mode))?;
                }
            }
            let _ = remove_file(&left);
        }
        let has_bytes =
            found(write_lock.partial.metadata())?.is_some_and(|status| status.len() > 0);
        held_locks::set_kept(self.id, has_bytes);
        // One sweep removes all that a killed job left in the folder, so its other files trigger no
        // further sweep.
        if is_stopped {
            sweep(folder_of(path));
        }
        Ok(Some(write_lock))
    }

    fn register(&self, flock: File, lock: &Path) -> WriteLock {
        // The process may change its working folder while it holds the lock.
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let (id, lock) = (self.id, absolute(lock));
        let partial = absolute(&own_name(&self.file, id, "partial"));
        held_locks::add(HeldLock {
            id,
            lock: lock.clone(),
            partial: partial.clone(),
            is_kept: false,
        });
        WriteLock { id, lock, partial, flock: Some(flock), process: process::id() }
    }
}

impl WriteLock {
    /// Whether no other writer has taken over.
    pub(crate) fn is_held(&self) -> io::Result<bool> {
        Ok(holder(&self.lock)? == Some(self.id))
    }

    /// Closes the lock file. From then on only its renewed modification time holds the lock.
    pub(crate) fn close(&mut self) {
        if let Some(file) = self.flock.take() {
            // Closing is not enough, because a forked child would keep the lock.
            let _ = file.unlock();
        }
    }

    /// Sets whether the partial file outlives this writer.
    pub(crate) fn set_kept(&self, is_kept: bool) -> io::Result<()> {
        held_locks::set_kept(self.id, is_kept);
        if self.is_held()? {
            append_line(&self.lock, if is_kept { SAVED } else { DISCARDED })?;
        }
        Ok(())
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        if self.process == process::id() {
            held_locks::release(self.id);
            self.close();
        }
    }
}

/// Deletes the lock files and partial files that killed writers on this machine left in `folder`.
/// What they had saved for a rerun stays.
pub(crate) fn sweep(folder: &Path) {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.file_name());
    let names: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
    for name in names.iter().filter_map(|it| it.strip_prefix('.')?.strip_suffix(".partial")) {
        if name.split_once('.').is_some_and(|(first, _)| WriterId::parse(first).is_some()) {
            continue;
        }
        let path = folder.join(format!(".{name}.partial"));
        if let Ok(Some(lock)) = LockFile::open_unheld(&path)
            && lock.is_stopped()
        {
            let mut left =
                lock.writers.iter().map(|it| own_name(&folder.join(name), it, "partial"));
            if !lock.is_saved || left.clone().all(|file| matches!(file.try_exists(), Ok(false))) {
                let _ = left.try_for_each(|it| remove_file(&it)).and_then(|()| remove_file(&path));
            }
        }
    }
}
