//! Locks on files, and the one way to wait for another job.
//!
//! The system releases a lock when its process ends, so a leftover lock file is harmless. Deleting
//! one would let a second caller lock a new file of that name while the first still holds the old
//! one.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{io, process, thread};

use trainio_core::{Error, ErrorKind, Progress, Result, Unit, interrupt};

/// How long a job waits for another that is making the same result, unless it is told otherwise.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(1200);
const POLL: Duration = Duration::from_millis(10);

/// Who else may hold a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// No one.
    Alone,
    /// Any number of others that share it.
    Shared,
}

/// A lock on a file, which ends when this is dropped.
#[derive(Debug)]
pub struct Lock {
    file: File,
    owner: u32,
}

impl Lock {
    /// The lock, unless someone else has it. The file is made if it is missing.
    pub fn try_take(path: &Path, mode: LockMode) -> Result<Option<Self>> {
        let failed = |cause| Error::io("lock", path.display(), cause);
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        // Another user's file, or one on a read-only disk, can still be locked.
        let file = opened.or_else(|cause| File::open(path).map_err(|_| cause)).map_err(failed)?;
        let is_taken = try_lock(&file, mode).map_err(failed)?;
        Ok(is_taken.then(|| Self { file, owner: process::id() }))
    }

    /// Waits for the lock.
    pub fn take(path: &Path, mode: LockMode, waiting: &mut Waiting<'_>) -> Result<Self> {
        waiting.until(|| Self::try_take(path, mode))
    }

    /// Sets the file's modification time to now, which is how a cache entry records its last use.
    pub fn touch(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }

    /// Whether `path` still names the locked file. A data file that serves as its own lock may have
    /// been renamed.
    pub fn is_on(&self, path: &Path) -> bool {
        let identity =
            |status: io::Result<std::fs::Metadata>| status.ok().map(|it| (it.dev(), it.ino()));
        identity(self.file.metadata()) == identity(path.metadata())
    }

    /// False in a forked child, which shares the lock but must neither release it nor touch what it
    /// protects.
    pub fn is_mine(&self) -> bool {
        self.owner == process::id()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough, because a forked child would keep the lock.
        if self.is_mine() {
            let _ = self.file.unlock();
        }
    }
}

/// Locks an open file. False if someone else has it.
fn try_lock(file: &File, mode: LockMode) -> io::Result<bool> {
    match if mode == LockMode::Alone { file.try_lock() } else { file.try_lock_shared() } {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => {
            Err(io::Error::other(format!("its file system has no locks ({cause})")))
        }
    }
}

/// A wait for another job. It is shown as a progress stage, and Ctrl-C ends it.
pub struct Waiting<'a> {
    target: &'a dyn Display,
    timeout: Duration,
    progress: &'a dyn Progress,
    since: Option<Instant>,
}

impl<'a> Waiting<'a> {
    /// Prepares to wait for a job that works on `target`. With `Duration::MAX`, the wait lasts as
    /// long as that job runs.
    pub fn new(target: &'a dyn Display, timeout: Duration, progress: &'a dyn Progress) -> Self {
        Self { target, timeout, progress, since: None }
    }

    /// Whether there was any waiting. If so, the caller must begin its own progress stage again.
    pub(crate) fn has_begun(&self) -> bool {
        self.since.is_some()
    }

    /// Repeats `attempt` until it returns `Some`.
    pub(crate) fn until<T>(&mut self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            if let Some(found) = attempt()? {
                return Ok(found);
            }
            self.report_and_check()?;
            thread::sleep(POLL);
        }
    }

    /// Reports the wait as progress. Fails on a timeout or an interrupt.
    pub(crate) fn report_and_check(&mut self) -> Result<()> {
        let Self { target, timeout, progress, since } = self;
        let since = since.get_or_insert_with(|| {
            progress.begin(&format!("waiting for another job on {target}"), None, Unit::Items);
            Instant::now()
        });
        if since.elapsed() >= *timeout {
            let seconds = timeout.as_secs_f64();
            let message =
                format!("timed out after {seconds} s waiting for another job on `{target}`");
            return Err(Error::new(ErrorKind::Io, message).with_hint(
                "run again when that job has ended, or stop it; its lock ends with it, so there \
                 is no file to delete",
            ));
        }
        progress.advance(0).and_then(|()| interrupt::check())
    }
}
