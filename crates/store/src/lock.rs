//! Locks on files that are never deleted.
//!
//! Deleting one would let a second caller lock a new file of that name while the first still holds
//! the old. The system frees a lock when its process ends, so a file that is left means nothing.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{io, process, thread};

use trainio_core::{Error, ErrorKind, Progress, Result, Unit};

const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Alone,
    Shared,
}

#[derive(Debug)]
pub struct Lock {
    file: File,
    owner: u32,
}

impl Lock {
    /// The lock, unless someone else has it.
    pub fn try_take(path: &Path, mode: Mode) -> Result<Option<Self>> {
        let failed = |cause| Error::io("lock", path.display(), cause);
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        // Another user's file, or one on a read-only disk, can still be locked.
        let file = opened.or_else(|cause| File::open(path).map_err(|_| cause)).map_err(failed)?;
        match if mode == Mode::Alone { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => Ok(Some(Self { file, owner: process::id() })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => {
                Err(failed(io::Error::other(format!("its file system has no locks ({cause})"))))
            }
        }
    }

    /// Waits for the lock that guards `target`.
    pub fn take(
        (path, mode): (&Path, Mode),
        target: &Path,
        timeout: Duration,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (started, target) = (Instant::now(), target.display());
        let mut is_announced = false;
        loop {
            if let Some(lock) = Self::try_take(path, mode)? {
                return Ok(lock);
            } else if started.elapsed() >= timeout {
                let seconds = timeout.as_secs_f64();
                let message = format!(
                    "timed out after {seconds} s waiting for another job to build `{target}`"
                );
                return Err(Error::new(ErrorKind::Io, message).with_hint(
                    "run again when that job has ended, or stop it; its lock ends with it, \
                     so there is no file to delete",
                ));
            } else if !std::mem::replace(&mut is_announced, true) {
                progress.begin(&format!("waiting for another job on {target}"), None, Unit::Items);
            }
            progress.advance(0)?;
            thread::sleep(POLL);
        }
    }

    /// Dates the lock file, which is how an entry remembers its last use.
    pub fn touch(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }

    /// Whether `path` still names the locked file. One that is its own lock may have been renamed.
    pub fn is_on(&self, path: &Path) -> bool {
        let identity =
            |status: io::Result<std::fs::Metadata>| status.ok().map(|it| (it.dev(), it.ino()));
        identity(self.file.metadata()) == identity(path.metadata())
    }

    /// False in a forked child, which shares the lock but must leave it and the work alone.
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
