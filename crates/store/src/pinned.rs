//! A file that is read as it was when it was opened, or not at all.
//!
//! After every read of a local file its metadata is checked, so data that another program may have
//! changed is never returned. For an object, the ETag is checked in the same way.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use trainio_core::{Error, ErrorKind, Result};

use crate::{Location, OpenFile};

/// One version of a file or object.
pub struct Pinned {
    location: Location,
    backing: Backing,
}

enum Backing {
    /// The absolute path, the status when it was opened, and the descriptor if one is kept.
    File(PathBuf, Box<Metadata>, Option<File>),
    Object(OpenFile),
}

impl Pinned {
    /// Keeps a local file open, so it can still be read after another has been renamed over it.
    pub fn held(location: &Location) -> Result<Self> {
        Self::new(location, true)
    }

    /// Opens a local file anew for each read, so that thousands of them need no descriptors.
    pub fn unheld(location: &Location) -> Result<Self> {
        Self::new(location, false)
    }

    fn new(location: &Location, is_held: bool) -> Result<Self> {
        let Some(path) = location.local_path() else {
            return Ok(Self {
                location: location.clone(),
                backing: Backing::Object(location.open()?),
            });
        };
        let failed = |cause| Error::io("open", location, cause);
        // Checked before opening, because opening a pipe waits for its writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::bad_input(format!("`{location}` is not a regular file")));
        }
        let file = File::open(path).map_err(failed)?;
        let status = file.metadata().map_err(failed)?;
        wait_for_next_tick(&status);
        let path = std::path::absolute(path).map_err(failed)?;
        let backing = Backing::File(path, status.into(), is_held.then_some(file));
        Ok(Self { location: location.clone(), backing })
    }

    /// The size of the file when it was opened.
    pub fn num_bytes(&self) -> u64 {
        match &self.backing {
            Backing::File(_, status, _) => status.len(),
            Backing::Object(source) => source.num_bytes(),
        }
    }

    /// Fills `buffer` from `offset` on. A file that has changed is an error of kind
    /// [`ErrorKind::Io`], because nothing is wrong with either version of it.
    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match &self.backing {
            Backing::Object(source) => source.read_into(offset, buffer).map_err(|error| {
                if error.kind() == ErrorKind::NotFound { self.changed() } else { error }
            }),
            Backing::File(path, then, held) => self.with_file(path, held, |file| {
                let read = file.read_exact_at(buffer, offset);
                if is_unchanged(path, then, file)? { read.map(|()| true) } else { Ok(false) }
            }),
        }
    }

    /// Fails unless each of `files` is still the version that was opened. If it succeeds, there was
    /// a moment when all those versions were there together.
    pub fn check_all<'a>(files: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        for pinned in files {
            match &pinned.backing {
                Backing::File(path, then, held) => {
                    pinned.with_file(path, held, |file| is_unchanged(path, then, file))?;
                }
                Backing::Object(source) => {
                    objects.entry(pinned.location.parent()).or_default().push((pinned, source));
                }
            }
        }
        for (folder, objects) in objects {
            // One listing saves a request for each object. Web servers have no listings.
            let listed = if objects.len() > 2 { folder.entries().ok() } else { None };
            let listed: HashMap<_, _> =
                listed.into_iter().flatten().map(|it| (it.location, it.version)).collect();
            for (pinned, then) in objects {
                let version = listed.get(&pinned.location).and_then(Option::as_deref);
                if version.is_some() && version == then.version() {
                    continue;
                }
                match pinned.location.open() {
                    Ok(now)
                        if (now.version(), now.num_bytes())
                            == (then.version(), then.num_bytes()) => {}
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => return Err(pinned.changed()),
                }
            }
        }
        Ok(())
    }

    /// Whether `error` says that a pinned file has changed.
    pub fn is_change(error: &Error) -> bool {
        error.kind() == ErrorKind::Io && error.message().ends_with(CHANGED)
    }

    /// Runs `action` on the open file. `action` returns whether the file was unchanged.
    fn with_file(
        &self,
        path: &Path,
        held: &Option<File>,
        action: impl FnOnce(&File) -> io::Result<bool>,
    ) -> Result<()> {
        let outcome = match held {
            Some(file) => action(file),
            None => File::open(path).and_then(|file| action(&file)),
        };
        match outcome {
            Ok(true) => Ok(()),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("read", &self.location, cause))
            }
            _ => Err(self.changed()),
        }
    }

    fn changed(&self) -> Error {
        Error::new(ErrorKind::Io, format!("cannot read `{}`: {CHANGED}", self.location)).with_hint(
            "open it again when its writer has finished, or read from a copy; \
             `touch` counts as a write, and so does a `chmod` or `chown` that changes nothing",
        )
    }
}

/// The same message as for an object whose ETag has changed.
const CHANGED: &str = "it was replaced after it was opened";

fn is_unchanged(path: &Path, then: &Metadata, file: &File) -> io::Result<bool> {
    let now = file.metadata()?;
    let content = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
    let ownership = |it: &Metadata| (it.nlink(), it.mode(), it.uid(), it.gid());
    let is_same_inode = now.ino() == then.ino();
    if content(&now) != content(then) {
        return Ok(false);
    } else if (now.ctime(), now.ctime_nsec()) == (then.ctime(), then.ctime_nsec()) {
        return Ok(is_same_inode || has_unstable_inodes(file));
    }
    // A writer can restore the mtime, but not the ctime. The ctime also changes with `chmod`, a new
    // hard link or a rename, which leave the content alone.
    let has_moved = || !path.metadata().is_ok_and(|it| it.ino() == now.ino());
    let is_same_file = is_same_inode && now.created().ok() == then.created().ok();
    Ok(is_same_file && (ownership(&now) != ownership(then) || has_moved()))
}

/// A FUSE mount, such as a mounted bucket, may give a file a new inode number whenever it is
/// opened.
#[cfg(target_os = "linux")]
fn has_unstable_inodes(file: &File) -> bool {
    const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
    rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type == FUSE_SUPER_MAGIC)
}

#[cfg(not(target_os = "linux"))]
fn has_unstable_inodes(_: &File) -> bool {
    false
}

/// Waits until the clock for file times has ticked, because a second write within the same tick
/// would not change them. It waits only if the file was written a moment ago.
fn wait_for_next_tick(status: &Metadata) {
    // Lustre keeps whole seconds, and the kernel's clock for files ticks at least every 10 ms.
    let tick = Duration::from_millis(if status.ctime_nsec() == 0 { 1010 } else { 10 });
    let changed = Duration::new(status.ctime().max(0) as u64, status.ctime_nsec() as u32);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    if let Some(rest) = now.checked_sub(changed).and_then(|age| tick.checked_sub(age)) {
        std::thread::sleep(rest);
    }
}
