//! Taking turns to write a file.
//!
//! The writer of `name` holds the lock file `.name.partial`, and builds its bytes under a name of
//! its own, `.WRITER.name.partial`. The lock file lists the writers that have held it, the present
//! one last. So the next writer finds what a killed one left, and nothing piles up.
//!
//! A lock is held while it is under `flock`, or while its date is being renewed. A writer that was
//! given up by mistake shares no file with its successor, and fails when it wants to publish.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process;
use std::time::Duration;

use crate::held::{self, Held};
use crate::local::{folder_of, found, is_mine, own_name, remove_file};
use crate::staged::hidden_sibling;
use crate::writer::{LEASE, Watch};
use crate::{Location, WriterId};

const HEADER: &str = "trainio.lock 1\n";
/// The bytes are worth continuing.
const SAVED: &str = "saved";
/// They no longer are.
const DISCARDED: &str = "discarded";
/// The writer has let go, and left its bytes for the next one.
pub(crate) const RELEASED: &str = "released";
/// The time that a writer has to put its name into a lock file that it has made.
const SIGNING_TIME: Duration = Duration::from_secs(1);
const MAX_LOCK_BYTES: u64 = 1 << 20;

/// The sole right to write a file. Dropping it deletes the partial file, unless that is kept.
pub(crate) struct Turn {
    id: WriterId,
    lock: PathBuf,
    /// Where this writer builds the file. It may hold what an earlier writer had saved.
    pub partial: PathBuf,
    flock: Option<File>,
    process: u32,
}

/// One writer's attempts to get its turn.
pub(crate) struct Queue {
    id: WriterId,
    file: PathBuf,
    /// How many dead lock files were passed over, because they cannot be deleted.
    num_passed: usize,
    /// Whether this writer's partial file was made before its turn.
    has_bytes: bool,
    watch: Watch,
}

impl Queue {
    pub fn new(file: &Path) -> Self {
        let (id, watch) = (WriterId::unique(), Watch::default());
        Self { id, file: file.to_owned(), num_passed: 0, has_bytes: false, watch }
    }

    /// The turn, unless another writer has it.
    pub fn try_take(&mut self) -> io::Result<Option<Turn>> {
        let turn = self.attempt();
        if std::mem::take(&mut self.has_bytes) && !matches!(turn, Ok(Some(_))) {
            let _ = remove_file(&own_name(&self.file, self.id, "partial"));
        }
        turn
    }

    fn attempt(&mut self) -> io::Result<Option<Turn>> {
        loop {
            let role = match self.num_passed {
                0 => "partial".to_owned(),
                number => format!("{number}.partial"),
            };
            let path = hidden_sibling(&Location::from(self.file.as_path()), &role);
            let path = path.path();
            match options().append(true).create_new(true).open(path) {
                Ok(file) => return self.sign_new(file, path),
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(cause),
            }
            let Some(lock) = LockFile::open_unheld(path)? else { return Ok(None) };
            let is_stopped = lock.is_stopped();
            if !is_stopped && !self.has_lapsed(&lock)? {
                return Ok(None);
            } else if lock.can_be_signed() {
                return self.take_over(lock, path, is_stopped);
            } else if lock.holds_bytes() {
                found(fs::rename(path, own_name(&self.file, self.id, "partial")))?;
                self.has_bytes = true;
                continue;
            }
            for writer in &lock.writers {
                let _ = remove_file(&own_name(&self.file, writer, "partial"));
            }
            match remove_file(path) {
                Ok(()) => {}
                Err(cause) if is_refusal(&cause) => self.num_passed += 1,
                Err(cause) => return Err(cause),
            }
        }
    }

    fn has_lapsed(&mut self, lock: &LockFile) -> io::Result<bool> {
        let modified = lock.status.modified()?;
        let standstill = self.watch.standstill(modified);
        Ok(match lock.writers.last() {
            Some(writer) => held::is_given_up(writer, modified, standstill > LEASE),
            None => standstill.max(modified.elapsed().unwrap_or_default()) > SIGNING_TIME,
        })
    }

    fn sign_new(&self, mut file: File, path: &Path) -> io::Result<Option<Turn>> {
        // Another writer that looks at the file holds its `flock` for a moment.
        while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Colleagues must be able to see whose it is.
        let _ = file.set_permissions(Permissions::from_mode(0o644));
        let signed = file.write_all(format!("{HEADER}{}\n", self.id).as_bytes());
        // Over NFS, closing a descriptor sends the bytes to where other nodes see them.
        let signed = signed.and_then(|()| file.try_clone().map(drop));
        signed.inspect_err(|_| drop(remove_file(path)))?;
        Ok(Some(self.turn(file, path)))
    }

    fn take_over(&self, lock: LockFile, path: &Path, is_stopped: bool) -> io::Result<Option<Turn>> {
        let LockFile { file: Some(mut file), writers, is_saved, .. } = lock else {
            return Ok(None);
        };
        file.write_all(format!("\n{}\n", self.id).as_bytes())?;
        file.sync_data()?;
        // Where `flock` is local, two writers can get this far. The later name counts.
        if holder(path)? != Some(self.id) {
            return Ok(None);
        }
        let turn = self.turn(file, path);
        // A failure from here on must not cost the saved bytes.
        held::set_kept(self.id, is_saved);
        let mut is_wanted = true;
        for writer in writers.iter().rev() {
            let left = own_name(&self.file, writer, "partial");
            let Some(status) = found(left.symlink_metadata())? else { continue };
            if std::mem::take(&mut is_wanted) && status.is_file() && is_mine(&status) {
                // A writer that was only silent may yet write to the file that it has open.
                let is_closed = is_stopped && writers.last() == Some(writer)
                    || writer.is_running() == Some(false);
                let inherited = match is_closed && status.nlink() == 1 {
                    true => fs::rename(&left, &turn.partial),
                    false if is_saved => fs::copy(&left, &turn.partial).map(drop),
                    false => Ok(()),
                };
                found(inherited)?;
                if status.mode() & 0o600 != 0o600 {
                    let mode = Permissions::from_mode(status.mode() | 0o600);
                    found(fs::set_permissions(&turn.partial, mode))?;
                }
            }
            let _ = remove_file(&left);
        }
        let has_bytes = found(turn.partial.metadata())?.is_some_and(|status| status.len() > 0);
        held::set_kept(self.id, has_bytes);
        // One sweep finds all that a killed job left, so the rest of its files cause no other.
        if is_stopped {
            sweep(folder_of(path));
        }
        Ok(Some(turn))
    }

    fn turn(&self, flock: File, lock: &Path) -> Turn {
        // The process may change its working folder while it holds the turn.
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let (id, lock) = (self.id, absolute(lock));
        let partial = absolute(&own_name(&self.file, id, "partial"));
        held::add(Held { id, lock: lock.clone(), partial: partial.clone(), is_kept: false });
        Turn { id, lock, partial, flock: Some(flock), process: process::id() }
    }
}

impl Turn {
    /// Whether no other writer has taken over.
    pub fn is_held(&self) -> io::Result<bool> {
        Ok(holder(&self.lock)? == Some(self.id))
    }

    /// Closes the lock file. The turn is then held by its date alone.
    pub fn close(&mut self) {
        if let Some(file) = self.flock.take() {
            // Closing is not enough, because a forked child would keep the lock.
            let _ = file.unlock();
        }
    }

    /// Sets whether the partial file outlives this writer.
    pub fn set_kept(&self, is_kept: bool) -> io::Result<()> {
        held::set_kept(self.id, is_kept);
        if self.is_held()? {
            note(&self.lock, if is_kept { SAVED } else { DISCARDED })?;
        }
        Ok(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.process == process::id() {
            held::release(self.id);
            self.close();
        }
    }
}

/// Adds a line to a lock file.
pub(crate) fn note(lock: &Path, line: &str) -> io::Result<()> {
    let mut file = options().append(true).open(lock)?;
    file.write_all(format!("{line}\n").as_bytes()).and_then(|()| file.sync_data())
}

/// The writer whose turn it is.
pub(crate) fn holder(lock: &Path) -> io::Result<Option<WriterId>> {
    let Some(file) = found(options().open(lock))? else { return Ok(None) };
    Ok(lines(&file)?.iter().rev().find_map(|line| WriterId::parse(line)))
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

/// Whatever has the name of a lock file, under our `flock` if it can be opened.
struct LockFile {
    file: Option<File>,
    status: Metadata,
    is_writable: bool,
    writers: Vec<WriterId>,
    is_saved: bool,
    is_released: bool,
}

impl LockFile {
    /// `None` if it is under another's `flock`, or if it is gone.
    fn open_unheld(path: &Path) -> io::Result<Option<Self>> {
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

    /// Whether its last writer is known to write no more.
    fn is_stopped(&self) -> bool {
        self.is_released || self.writers.last().is_some_and(|it| it.is_running() == Some(false))
    }

    /// Version 0.1.0 built the file in the lock file itself, and may have saved progress there.
    fn holds_bytes(&self) -> bool {
        let Self { status, is_writable, writers, .. } = self;
        *is_writable && is_mine(status) && writers.is_empty() && status.nlink() == 1
    }

    fn can_be_signed(&self) -> bool {
        let Self { status, is_writable, writers, .. } = self;
        *is_writable && is_mine(status) && !writers.is_empty() && status.len() < MAX_LOCK_BYTES / 2
    }
}

/// A link in a shared folder must not lead into someone's other file.
fn options() -> fs::OpenOptions {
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

fn is_refusal(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory)
}
