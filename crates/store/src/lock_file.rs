//! Reads and appends to the lock file `.name.partial` of a file that is being written.
//!
//! After a header, each line is either the id of a writer that took the lock, or a word that says
//! what became of that writer's partial file. The last id is the current holder.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::WriterId;
use crate::local::{found, is_mine};

pub(crate) const HEADER: &str = "trainio.lock 1\n";
/// The partial file holds saved progress, which a later writer may resume.
pub(crate) const SAVED: &str = "saved";
/// The partial file is no longer worth resuming.
pub(crate) const DISCARDED: &str = "discarded";
/// The writer has released the lock, and left its partial file for the next one.
pub(crate) const RELEASED: &str = "released";
const MAX_LOCK_BYTES: u64 = 1 << 20;

/// Adds a line to a lock file.
pub(crate) fn append_line(lock: &Path, line: &str) -> io::Result<()> {
    let mut file = options().append(true).open(lock)?;
    file.write_all(format!("{line}\n").as_bytes()).and_then(|()| file.sync_data())
}

/// The writer that holds the lock.
pub(crate) fn holder(lock: &Path) -> io::Result<Option<WriterId>> {
    let Some(file) = found(options().open(lock))? else { return Ok(None) };
    Ok(lines(&file)?.iter().rev().find_map(|line| WriterId::parse(line)))
}

/// The file at the path of a lock file, which may be of any kind. If it can be opened, this process
/// holds its `flock`.
pub(crate) struct LockFile {
    pub file: Option<File>,
    pub status: Metadata,
    is_writable: bool,
    pub writers: Vec<WriterId>,
    pub is_saved: bool,
    is_released: bool,
}

impl LockFile {
    /// `None` if another writer holds its `flock`, or if it is gone.
    pub(crate) fn open_unheld(path: &Path) -> io::Result<Option<Self>> {
        let Some(mut status) = found(path.symlink_metadata())? else { return Ok(None) };
        let (mut file, mut is_writable, mut content) = (None, false, Vec::new());
        if status.is_file() {
            let opened = options().append(true).open(path);
            is_writable = opened.is_ok();
            file = match found(opened.or_else(|_| options().open(path))) {
                Ok(None) => return Ok(None),
                Err(cause) if is_refusal(&cause) => None,
                other => other?,
            };
        }
        if let Some(file) = &file {
            // Over NFS, a file that is open only for reading takes only a shared lock.
            let locked = file.try_lock().or_else(|error| match error {
                fs::TryLockError::WouldBlock => Err(error),
                fs::TryLockError::Error(_) => file.try_lock_shared(),
            });
            if matches!(locked, Err(fs::TryLockError::WouldBlock)) {
                return Ok(None);
            }
            status = file.metadata()?;
            // Its holder may have deleted it between our opening and our locking.
            if found(path.symlink_metadata())?.is_none_or(|named| named.ino() != status.ino()) {
                return Ok(None);
            }
            content = lines(file)?;
        }
        Ok(Some(Self {
            file,
            status,
            is_writable,
            writers: content.iter().filter_map(|line| WriterId::parse(line)).collect(),
            is_saved: content
                .iter()
                .rfind(|it| *it == SAVED || *it == DISCARDED)
                .is_some_and(|it| it == SAVED),
            is_released: content.last().is_some_and(|line| line == RELEASED),
        }))
    }

    /// Whether its last writer has released it or is known to be dead.
    pub(crate) fn is_stopped(&self) -> bool {
        self.is_released || self.writers.last().is_some_and(|it| it.is_running() == Some(false))
    }

    /// Whether this may be a partial file of version 0.1.0, which wrote the data, and any saved
    /// progress, into the lock file itself.
    pub(crate) fn is_legacy_partial(&self) -> bool {
        let Self { status, is_writable, writers, .. } = self;
        *is_writable && is_mine(status) && writers.is_empty() && status.nlink() == 1
    }

    pub(crate) fn can_be_taken_over(&self) -> bool {
        let Self { status, is_writable, writers, .. } = self;
        *is_writable && is_mine(status) && !writers.is_empty() && status.len() < MAX_LOCK_BYTES / 2
    }
}

/// Options that follow no link, because a link in a shared folder could lead to an unrelated file.
pub(crate) fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

/// The lines after the header. A file without the header has none.
fn lines(file: &File) -> io::Result<Vec<String>> {
    let mut content = Vec::new();
    file.take(MAX_LOCK_BYTES).read_to_end(&mut content)?;
    let text = content.strip_prefix(HEADER.as_bytes()).map(String::from_utf8_lossy);
    Ok(text.unwrap_or_default().lines().map(str::to_owned).collect())
}

pub(crate) fn is_refusal(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory)
}
