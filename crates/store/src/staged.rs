//! Output that is built aside, synced, then renamed.
//!
//! `name` is built as `.name.partial` in the same folder, and that file is also the lock. A second
//! writer waits for the first, and a rerun reuses whatever a killed one left, so nothing piles up.
//! A remote target has such a file too, in the cache: see `staged_remote`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Mutex, MutexGuard, PoisonError};

use trainio_core::{Error, Progress, Result, Silent};

use crate::lock::{LOCK_TIMEOUT, LockMode, Waiting, try_lock};
use crate::remote::{self, Link, Upload};
use crate::{Fingerprint, Hasher, Location, Source, staged_remote};

/// The disk is set to work after this many bytes, so that the final sync finds little left to do.
const WRITE_BACK_BYTES: u64 = 2 << 20;

/// This process's unpublished files. Publishing holds the lock, so an interrupt cannot split it.
static PARTIAL_FILES: Mutex<Vec<Location>> = Mutex::new(Vec::new());

pub(crate) fn partial_files() -> MutexGuard<'static, Vec<Location>> {
    PARTIAL_FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file being written. It is buffered, hashed on the way, and deleted unless it is published.
///
/// Holding one keeps every other writer away from its target. Stage the files of a set in the
/// same order in every process, and check for an existing result after staging the first.
pub struct Staged {
    target: Location,
    partial: Location,
    pub(crate) writer: BufWriter<File>,
    pub(crate) hasher: Hasher,
    pub(crate) num_bytes: u64,
    /// Whether the file outlives this value: it is published, or a later process may continue it.
    pub(crate) is_kept: bool,
    pub(crate) upload: Option<Box<Upload>>,
}

impl Staged {
    /// Starts writing `target`, creating its folder. Waits while another writer holds it.
    pub fn create(target: &Location) -> Result<Self> {
        Self::create_with_progress(target, &Silent)
    }

    /// [`Staged::create`], where a wait is shown and can be cancelled.
    pub fn create_with_progress(target: &Location, progress: &dyn Progress) -> Result<Self> {
        let mut staged = Self::claim(target, progress)?.restart()?;
        staged.upload.iter_mut().for_each(|upload| upload.is_streamed = true);
        Ok(staged)
    }

    /// Locks the partial file of `target`, which keeps whatever an earlier writer left in it.
    pub(crate) fn lock(target: &Location, progress: &dyn Progress) -> Result<Self> {
        let link = (!target.is_local()).then(|| Link::new(target)).transpose()?;
        let partial = match &link {
            Some(link) => staged_remote::spool(link)?,
            None if target.is_folder() || target.is_stream() => return Err(not_a_file(target)),
            None => target.parent().create_folder().map(|()| hidden_sibling(target, "partial"))?,
        };
        let waiting = &mut Waiting::new(target, LOCK_TIMEOUT, progress);
        let file =
            waiting.until(|| try_claim(&partial).map_err(|it| Error::io("write", target, it)))?;
        let mut staged = Self {
            target: target.clone(),
            partial,
            writer: BufWriter::with_capacity(256 << 10, file),
            hasher: Hasher::new(),
            num_bytes: 0,
            is_kept: true,
            upload: None,
        };
        if let Some(link) = link {
            // A failure from here on should leave no empty file in the cache.
            staged.is_kept = staged.spooled()?.num_bytes() > 0;
            staged.upload = Some(Upload::begin(link, &staged.partial, waiting)?.into());
        }
        Ok(staged)
    }

    /// The name that the file will have.
    pub fn target(&self) -> &Location {
        &self.target
    }

    /// Appends `bytes`.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.upload.as_ref().is_some_and(|upload| upload.is_streamed) {
            return self.append_streamed(bytes);
        }
        self.writer.write_all(bytes).map_err(|cause| Error::io("write", &self.target, cause))?;
        self.hasher.update(bytes);
        let num_blocks = self.num_bytes / WRITE_BACK_BYTES;
        self.num_bytes += bytes.len() as u64;
        if self.num_bytes / WRITE_BACK_BYTES > num_blocks {
            let num_written = self.num_bytes - self.writer.buffer().len() as u64;
            start_write_back(self.writer.get_ref(), num_written);
        }
        Ok(())
    }

    /// The number of bytes written so far.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// The hash of the bytes written so far.
    pub fn fingerprint(&self) -> Fingerprint {
        self.hasher.finish()
    }

    /// Opens the bytes written so far for reading. A remote file of more than 8 MiB allows it only
    /// if it was [claimed](Staged::claim), since otherwise its parts leave as they fill.
    pub fn read_back(&mut self) -> Result<Source> {
        self.stop_streaming()?;
        self.spooled()
    }

    /// What is in the partial file.
    pub(crate) fn spooled(&mut self) -> Result<Source> {
        let file = self.writer.flush().and_then(|()| self.writer.get_ref().try_clone());
        let file = file.map_err(|cause| Error::io("write", &self.target, cause))?;
        Source::new(self.target.clone(), file)
    }

    /// Sets whether the file stays when this value is dropped or the process is interrupted.
    pub(crate) fn set_kept(&mut self, is_kept: bool) {
        let mut partial_files = partial_files();
        partial_files.retain(|partial| *partial != self.partial);
        partial_files.extend((!is_kept).then(|| self.partial.clone()));
        self.is_kept = is_kept;
    }

    pub(crate) fn sync(&mut self) -> Result<()> {
        let synced = self.writer.flush().and_then(|()| self.writer.get_ref().sync_all());
        synced.map_err(|cause| Error::io("write", &self.target, cause))
    }

    pub(crate) fn rename(&mut self, partial_files: &mut Vec<Location>) -> Result<()> {
        let renamed = fs::rename(self.partial.path(), self.target.path());
        renamed.map_err(|cause| Error::io("publish", &self.target, cause))?;
        self.is_kept = true;
        partial_files.retain(|partial| *partial != self.partial);
        sync_folder(&self.target);
        Ok(())
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    /// Does nothing: the bytes have no reader until [`publish`] syncs them.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // The lease goes first, because a free local lock says that its holder is dead.
        self.upload = None;
        if !self.is_kept {
            let mut partial_files = partial_files();
            let _ = self.partial.remove();
            partial_files.retain(|partial| *partial != self.partial);
        }
    }
}

/// Makes a set of files appear. The last is the one that readers open first.
///
/// All are synced before any name changes. The old last file is then set aside, and the new one
/// is renamed after the rest, so a reader finds the old set, the new set or none, never a mix.
pub fn publish(files: impl IntoIterator<Item = Staged>) -> Result<()> {
    publish_together([files.into_iter().collect()], None)
}

/// [`publish`] for several sets that belong together, such as a training and a validation file:
/// a reader never finds one of them old and another new.
///
/// `shared` also serves other files, so it is replaced but is at no time missing.
pub fn publish_together(
    sets: impl IntoIterator<Item = Vec<Staged>>,
    shared: Option<Staged>,
) -> Result<()> {
    let (mut others, mut entries) = (Vec::from_iter(shared), Vec::new());
    for mut set in sets {
        entries.extend(set.pop());
        others.extend(set);
    }
    if others.iter().chain(&entries).any(|file| file.upload.is_some()) {
        return staged_remote::publish(others, entries);
    }
    others.iter_mut().chain(&mut entries).try_for_each(Staged::sync)?;

    let mut partial_files = partial_files();
    let set_aside = |entry: &Staged| hidden_sibling(&entry.target, "previous");
    // One rename is atomic by itself.
    if others.len() + entries.len() > 1 {
        for entry in entries.iter().rev().filter(|entry| entry.target.exists()) {
            let renamed = fs::rename(entry.target.path(), set_aside(entry).path());
            renamed.map_err(|cause| Error::io("replace", &entry.target, cause))?;
            sync_folder(&entry.target);
        }
    }
    others.iter_mut().chain(&mut entries).try_for_each(|file| file.rename(&mut partial_files))?;
    entries.iter().try_for_each(|entry| set_aside(entry).remove())
}

/// Deletes every unpublished file of this process, then runs `exit`, during which nothing more
/// can be staged or published. For a signal handler's thread.
pub fn discard_staged_files(exit: impl FnOnce()) {
    let partial_files = staged_remote::between_commits();
    remote::release_all();
    for partial in partial_files.iter() {
        let _ = partial.remove();
    }
    exit();
}

pub(crate) fn not_a_file(target: &Location) -> Error {
    Error::usage(format!("cannot write `{target}`: it is not a regular file"))
}

pub(crate) fn hidden_sibling(target: &Location, role: &str) -> Location {
    const MAX_NAME_BYTES: usize = 230;
    let mut name = target.file_name();
    if name.len() > MAX_NAME_BYTES {
        name = Fingerprint::of(name.as_bytes()).to_string();
    }
    target.parent().join(format!(".{name}.{role}"))
}

/// Asks the system to start storing the whole pages among the first `num_bytes`, without waiting.
#[cfg(target_os = "linux")]
fn start_write_back(file: &File, num_bytes: u64) {
    use std::os::fd::AsRawFd;
    // The last page is still being filled, and a write to a page on its way to disk may wait.
    let end = (num_bytes - num_bytes % WRITE_BACK_BYTES).max(1) as _;
    // SAFETY: the call takes no pointers, and `file` keeps the descriptor open. A failure needs
    // no handling, because the sync before publishing reports it.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, end, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start_write_back(_file: &File, _num_bytes: u64) {}

/// Makes renames in the folder of `file` durable. Some file systems cannot, which is no failure.
pub(crate) fn sync_folder(file: &Location) {
    let _ = File::open(file.parent().path()).and_then(|folder| folder.sync_all());
}

/// The file at `partial`, unless another writer holds it.
fn try_claim(partial: &Location) -> io::Result<Option<File>> {
    // A link in a shared folder must not lead the output into someone's other file.
    if partial.path().is_symlink() {
        fs::remove_file(partial.path())?;
    }
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(partial.path())?;
    if !try_lock(&file, LockMode::Alone)? {
        return Ok(None);
    }
    // The last holder may have published this very file between our opening and our locking.
    let locked = file.metadata()?;
    match fs::symlink_metadata(partial.path()) {
        Ok(named) if (named.dev(), named.ino()) == (locked.dev(), locked.ino()) => Ok(Some(file)),
        _ => Ok(None),
    }
}
