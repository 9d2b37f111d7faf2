//! Output that is written under a hidden name, synced, then renamed.
//!
//! A writer waits for the write lock on its target, and writes a partial file under a unique hidden
//! name in the same folder. For a remote target the partial file is in the cache: see
//! `remote::staged`.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use trainio_core::{Error, ErrorKind, Progress, Result, Silent};

use crate::early_sync::EarlySync;
use crate::held_locks::Committing;
use crate::local::{Access, Stamp, destination};
use crate::lock::{LOCK_TIMEOUT, Waiting};
use crate::remote::{self, Upload};
use crate::replace::recover_file;
use crate::write_lock::{LockRequest, WriteLock};
use crate::{Fingerprint, Hasher, Location, OpenFile};

/// Write-back is started after each run of this many bytes, so that the final sync has little left
/// to do.
const WRITE_BACK_BYTES: u64 = 2 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// A file being written. It is buffered, hashed on the way, and deleted unless it is published.
///
/// Holding one keeps every other writer away from its target. Stage the files of a set in the
/// same order in every process, and check for an existing result after staging the first.
///
/// The file takes the mode of the one that it replaces, and a link is followed. It replaces only
/// what was there when it was staged, unless it is told to [overwrite](Staged::overwrite).
pub struct Staged {
    target: Location,
    /// The local path that the target leads to.
    pub(crate) destination: PathBuf,
    pub(crate) replaces: Replaces,
    /// `None` while the file is [closed](Staged::close).
    writer: Option<BufWriter<File>>,
    early_sync: Option<EarlySync>,
    /// Whether the bytes must reach the disk. See [`Staged::make_temporary`].
    is_durable: bool,
    pub(crate) hasher: Hasher,
    pub(crate) num_bytes: u64,
    /// Whether the file outlives this value, so that a later process may continue it.
    pub(crate) is_kept: bool,
    // This is dropped before `write_lock`, because other writers take a free local lock to mean
    // that the holder of the lease is dead.
    pub(crate) upload: Option<Box<Upload>>,
    write_lock: WriteLock,
}

/// What a new file may take the place of.
#[derive(Clone, Copy)]
pub(crate) enum Replaces {
    Anything,
    /// Only the file that was there when the writer looked. `None` if there was no file.
    Only(Option<Stamp>),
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

    /// Takes the write lock on `target`. The partial file holds whatever an earlier writer had
    /// saved.
    pub(crate) fn lock(target: &Location, progress: &dyn Progress) -> Result<Self> {
        let failed = |cause| Error::io("write", target, cause);
        let path = match target.local_path() {
            None => remote::spool(target)?.path().to_owned(),
            Some(_) if target.try_is_folder()? || target.is_stream() => {
                return Err(not_a_file(target));
            }
            Some(path) => {
                target.refuse_link_into_hub()?;
                uninterrupted(|| target.parent().create_folder())?;
                destination(path).and_then(std::path::absolute).map_err(failed)?
            }
        };
        let waiting = &mut Waiting::new(target, LOCK_TIMEOUT, progress);
        let mut request = LockRequest::new(&path);
        // Each attempt recovers first, because the lock's holder may be killed while it publishes.
        let write_lock = waiting.until(|| {
            recover_file(&path).and_then(|()| uninterrupted(|| request.try_take()).map_err(failed))
        })?;
        recover_file(&path)?;

        let access = Access::at(&path).map_err(failed)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW);
        options.mode(if access.is_some() { 0o600 } else { 0o666 });
        let file = uninterrupted(|| options.open(&write_lock.partial)).map_err(failed)?;
        // This tells a sweep of the cache that the file is in use.
        let _ = file.try_lock();
        access.map_or(Ok(()), |it| it.while_writing().give(&write_lock.partial)).map_err(failed)?;
        let has_leftovers = file.metadata().map_err(failed)?.len() > 0;
        let mut staged = Self {
            target: target.clone(),
            replaces: Replaces::Only(Stamp::at(&path).map_err(failed)?),
            destination: path,
            writer: Some(BufWriter::with_capacity(BUFFER_BYTES, file)),
            early_sync: None,
            is_durable: true,
            hasher: Hasher::new(),
            num_bytes: 0,
            is_kept: false,
            upload: None,
            write_lock,
        };
        staged.set_kept(has_leftovers)?;
        if !target.is_local() {
            remote::begin_upload(&mut staged, waiting)?;
        }
        Ok(staged)
    }

    /// Lets the file replace whatever is at its target when it is published, even a file that
    /// another program has written meanwhile.
    pub fn overwrite(&mut self) {
        self.replaces = Replaces::Anything;
    }

    /// Syncs the file periodically while it grows, so that the final sync is short. This helps if
    /// the file is written more slowly than the disk can store it.
    pub fn sync_early(&mut self) {
        self.early_sync = self.upload.is_none().then(EarlySync::default);
    }

    /// Makes this a temporary file on the way to `output`, which errors then name. It must not be
    /// published, and it never waits for the disk. What is [saved](Staged::save) of it outlives a
    /// kill, and after a power cut its mark no longer fits.
    pub fn make_temporary(&mut self, output: &Location) {
        (self.target, self.is_durable) = (output.clone(), false);
    }

    /// Whether the file has been [saved](Staged::save), and so outlives a failure.
    pub fn is_saved(&self) -> bool {
        self.is_kept
    }

    /// Gives the file the permissions of `model`, if that is a local file. Use it for a file that
    /// holds the same data under another name. If the target exists, its permissions are kept
    /// instead.
    pub fn take_mode_of(&mut self, model: &Location) -> Result<()> {
        let failed = |cause| Error::io("write", &self.target, cause);
        let Some(model) = model.local_path().filter(|it| it.is_file()) else { return Ok(()) };
        if self.upload.is_some() || Stamp::at(&self.destination).map_err(failed)?.is_some() {
            return Ok(());
        }
        let access = Access::at(model).map_err(failed)?;
        access.map_or(Ok(()), |it| it.while_writing().give(self.partial())).map_err(failed)
    }

    /// Stores the bytes, and frees the buffer and the descriptors. Call it on each finished file of
    /// a large set. The file stays staged, and is reopened if it is used again.
    pub fn close(&mut self) -> Result<()> {
        match &mut self.upload {
            Some(upload) => {
                upload.wait_for_parts(0)?;
                self.writer
                    .as_mut()
                    .map_or(Ok(()), Write::flush)
                    .map_err(|cause| Error::io("write", &self.target, cause))?;
            }
            None => self.sync()?,
        }
        self.writer = None;
        self.write_lock.close();
        Ok(())
    }

    pub(crate) fn partial(&self) -> &Path {
        &self.write_lock.partial
    }

    /// Does `action` on the open partial file.
    pub(crate) fn with_writer<T>(
        &mut self,
        action: impl FnOnce(&mut BufWriter<File>) -> io::Result<T>,
    ) -> Result<T> {
        let failed = |cause| Error::io("write", &self.target, cause);
        let writer = match &mut self.writer {
            Some(writer) => writer,
            closed => {
                let opened = File::options().read(true).write(true).open(&self.write_lock.partial);
                let mut file = opened.map_err(failed)?;
                file.seek(SeekFrom::End(0)).map_err(failed)?;
                closed.insert(BufWriter::with_capacity(BUFFER_BYTES, file))
            }
        };
        action(writer).map_err(failed)
    }

    /// Fails unless this is still the sole writer.
    pub fn confirm(&self) -> Result<()> {
        match self.write_lock.is_held().map_err(|cause| Error::io("write", &self.target, cause))? {
            true => self.upload.as_ref().map_or(Ok(()), |upload| upload.confirm()),
            false => Err(taken_over(&self.target)),
        }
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
        self.with_writer(|writer| writer.write_all(bytes))?;
        self.hasher.update(bytes);
        let num_blocks = self.num_bytes / WRITE_BACK_BYTES;
        self.num_bytes += bytes.len() as u64;
        if self.num_bytes / WRITE_BACK_BYTES > num_blocks
            && self.is_durable
            && let Some(writer) = &self.writer
        {
            start_write_back(writer.get_ref(), self.num_bytes - writer.buffer().len() as u64);
            if let Some(early_sync) = &mut self.early_sync {
                let synced = early_sync.note_size(&self.write_lock.partial, self.num_bytes);
                synced.map_err(|cause| Error::io("write", &self.target, cause))?;
            }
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

    /// Opens the bytes written so far for reading. For a remote file of more than 8 MiB this works
    /// only if it was [claimed](Staged::claim), because otherwise each part is uploaded as soon as
    /// it is full, and is not kept.
    pub fn read_back(&mut self) -> Result<OpenFile> {
        self.stop_streaming()?;
        self.spooled()
    }

    /// What is in the partial file.
    pub(crate) fn spooled(&mut self) -> Result<OpenFile> {
        let file = self.with_writer(|it| it.flush().and_then(|()| it.get_ref().try_clone()))?;
        OpenFile::new(self.target.clone(), file)
    }

    /// Sets whether the file stays when this value is dropped or the process is interrupted.
    pub(crate) fn set_kept(&mut self, is_kept: bool) -> Result<()> {
        if self.is_kept != is_kept {
            self.write_lock
                .set_kept(is_kept)
                .map_err(|cause| Error::io("write", &self.target, cause))?;
            self.is_kept = is_kept;
        }
        Ok(())
    }

    pub(crate) fn sync(&mut self) -> Result<()> {
        let earlier = self.early_sync.as_mut().map_or(Ok(()), EarlySync::wait);
        earlier.map_err(|cause| Error::io("write", &self.target, cause))?;
        match self.writer {
            Some(_) if !self.is_durable => self.with_writer(Write::flush),
            Some(_) => self.with_writer(|it| it.flush().and_then(|()| it.get_ref().sync_all())),
            None => Ok(()),
        }
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    /// Does nothing: the bytes have no reader until [`publish`](crate::publish()) syncs them.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `create`, but never while the Ctrl-C handler is deleting the work folder in which it
/// creates something.
fn uninterrupted<T>(create: impl FnOnce() -> T) -> T {
    let _not_while_discarding = Committing::begin();
    create()
}

pub(crate) fn taken_over(target: &Location) -> Error {
    let message = format!("cannot write `{target}`: another job has taken it over");
    Error::new(ErrorKind::Io, message)
        .with_hint("this job was silent for too long; let the other one end, or run again")
}

pub(crate) fn not_a_file(target: &Location) -> Error {
    Error::usage(format!("cannot write `{target}`: it is not a regular file"))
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
