//! Output that is built aside, synced, then renamed.
//!
//! A writer waits for its turn, and builds the file under a hidden name of its own
//! in the same folder. A remote target has such a file too, in the cache: see `staged_remote`.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use trainio_core::{Error, Progress, Result, Silent};

use crate::held::Committing;
use crate::local::{Access, Stamp, destination};
use crate::lock::{LOCK_TIMEOUT, Waiting};
use crate::remote::{Link, Upload};
use crate::replace::{Replaces, objects, recover_file, taken_over};
use crate::turn::{Queue, Turn};
use crate::{Fingerprint, Hasher, Location, Replacement, Source, staged_remote};

/// The disk is set to work after this many bytes, so that the final sync finds little left to do.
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
    pub(crate) hasher: Hasher,
    pub(crate) num_bytes: u64,
    /// Whether the file outlives this value, so that a later process may continue it.
    pub(crate) is_kept: bool,
    // The lease ends before the turn, because a free local lock says that its holder is dead.
    pub(crate) upload: Option<Box<Upload>>,
    turn: Turn,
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

    /// Takes the turn for `target`. The partial file holds whatever an earlier writer had saved.
    pub(crate) fn lock(target: &Location, progress: &dyn Progress) -> Result<Self> {
        let failed = |cause| Error::io("write", target, cause);
        let link = (!target.is_local()).then(|| Link::new(target)).transpose()?;
        let path = match &link {
            Some(link) => staged_remote::spool(link)?.path().to_owned(),
            None if target.try_is_folder()? || target.is_stream() => {
                return Err(not_a_file(target));
            }
            None => {
                target.refuse_link_into_hub()?;
                uninterrupted(|| target.parent().create_folder())?;
                destination(target.path()).and_then(std::path::absolute).map_err(failed)?
            }
        };
        let waiting = &mut Waiting::new(target, LOCK_TIMEOUT, progress);
        let mut queue = Queue::new(&path);
        // The writer that is waited for may be killed while it publishes.
        let turn = waiting.until(|| {
            recover_file(&path).and_then(|()| uninterrupted(|| queue.try_take()).map_err(failed))
        })?;
        recover_file(&path)?;

        let access = Access::at(&path).map_err(failed)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW);
        options.mode(if access.is_some() { 0o600 } else { 0o666 });
        let file = uninterrupted(|| options.open(&turn.partial)).map_err(failed)?;
        // This tells a sweep of the cache that the file is in use.
        let _ = file.try_lock();
        access.map_or(Ok(()), |it| it.while_writing().give(&turn.partial)).map_err(failed)?;
        let has_leftovers = file.metadata().map_err(failed)?.len() > 0;
        let mut staged = Self {
            target: target.clone(),
            replaces: Replaces::Only(Stamp::at(&path).map_err(failed)?),
            destination: path,
            writer: Some(BufWriter::with_capacity(BUFFER_BYTES, file)),
            hasher: Hasher::new(),
            num_bytes: 0,
            is_kept: false,
            upload: None,
            turn,
        };
        staged.set_kept(has_leftovers)?;
        if let Some(link) = link {
            let spool = Location::from(staged.destination.as_path());
            staged.upload = Some(Upload::begin(link, &spool, waiting)?.into());
            objects::finish(target)?;
        }
        Ok(staged)
    }

    /// Lets the file replace whatever is at its target when it is published, even a file that
    /// another program has written meanwhile.
    pub fn overwrite(&mut self) {
        self.replaces = Replaces::Anything;
    }

    /// Gives the file the mode of `model`, if that is a local file. It is for a file that holds
    /// the same data under another name. A file that it replaces hands on its own mode instead.
    pub fn take_mode_of(&mut self, model: &Location) -> Result<()> {
        let failed = |cause| Error::io("write", &self.target, cause);
        let Some(model) = model.local_path().filter(|it| it.is_file()) else { return Ok(()) };
        if self.upload.is_some() || Stamp::at(&self.destination).map_err(failed)?.is_some() {
            return Ok(());
        }
        let access = Access::at(model).map_err(failed)?;
        access.map_or(Ok(()), |it| it.while_writing().give(self.partial())).map_err(failed)
    }

    /// Stores the bytes, and gives up the buffer and the descriptors. Call it on each finished file
    /// of a large set. The file stays staged, and is opened again if it is used.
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
        self.turn.close();
        Ok(())
    }

    pub(crate) fn partial(&self) -> &Path {
        &self.turn.partial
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
                let opened = File::options().read(true).write(true).open(&self.turn.partial);
                let mut file = opened.map_err(failed)?;
                file.seek(SeekFrom::End(0)).map_err(failed)?;
                closed.insert(BufWriter::with_capacity(BUFFER_BYTES, file))
            }
        };
        action(writer).map_err(failed)
    }

    /// Fails unless this is still the sole writer.
    pub fn confirm(&self) -> Result<()> {
        match self.turn.is_held().map_err(|cause| Error::io("write", &self.target, cause))? {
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
            && let Some(writer) = &self.writer
        {
            start_write_back(writer.get_ref(), self.num_bytes - writer.buffer().len() as u64);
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
        let file = self.with_writer(|it| it.flush().and_then(|()| it.get_ref().try_clone()))?;
        Source::new(self.target.clone(), file)
    }

    /// Sets whether the file stays when this value is dropped or the process is interrupted.
    pub(crate) fn set_kept(&mut self, is_kept: bool) -> Result<()> {
        if self.is_kept != is_kept {
            self.turn.set_kept(is_kept).map_err(|cause| Error::io("write", &self.target, cause))?;
            self.is_kept = is_kept;
        }
        Ok(())
    }

    pub(crate) fn sync(&mut self) -> Result<()> {
        match self.writer {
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

    /// Does nothing: the bytes have no reader until [`publish`] syncs them.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes a set of files appear. The last is the one that readers open first.
///
/// A failure or a kill leaves the old set or the new one: see [`Replacement`].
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
    let num_shared = usize::from(shared.is_some());
    let (mut others, mut entries) = (Vec::from_iter(shared), Vec::new());
    for mut set in sets {
        entries.extend(set.pop());
        others.extend(set);
    }
    if others.iter().chain(&entries).any(|file| file.upload.is_some()) {
        return staged_remote::publish(others, entries);
    }
    let Some(last) = entries.last().or(others.last()) else { return Ok(()) };
    let mut replacement = Replacement::new(&Location::from(last.destination.as_path()).parent());
    for (number, file) in others.into_iter().chain(entries).enumerate() {
        replacement.stage(file, number < num_shared);
    }
    replacement.commit()
}

/// Makes a file or folder, but never while Ctrl-C is deleting the work folder that it would be in.
fn uninterrupted<T>(create: impl FnOnce() -> T) -> T {
    let _not_while_discarding = Committing::begin();
    create()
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
