//! What is at a location, and below it.
//!
//! In an object store a folder is the start of some keys, so it exists only while it holds one.

use std::{fs, io};

use futures::{StreamExt, TryStreamExt, stream};
use trainio_core::{Error, ErrorKind, Result};

use crate::local::{found, remove_file};
use crate::remote::{Link, Status, delete, wait};
use crate::replace::{JOURNAL_FOLDER, objects, recover_file, recover_folder};
use crate::{Location, Staged, publish};

const NUM_DELETIONS_AT_ONCE: usize = 32;
/// S3 copies no more in one request.
pub(crate) const MAX_COPY_BYTES: u64 = 5 << 30;

/// A file or folder, as a listing describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Where it is.
    pub location: Location,
    /// Whether it is a folder.
    pub is_folder: bool,
    /// The size of a file.
    pub num_bytes: u64,
    /// The ETag of an object.
    pub version: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    File,
    Folder,
}

impl Kind {
    pub fn of(is_folder: bool) -> Self {
        if is_folder { Self::Folder } else { Self::File }
    }
}

impl Location {
    /// Whether anything has this name. A disk or store that fails counts as yes, so that the
    /// next read reports the cause and nothing is taken for absent that is not.
    pub fn exists(&self) -> bool {
        self.try_exists().unwrap_or(true)
    }

    /// Whether this is a folder, as far as can be found out. Where a no leads to a decision, use
    /// [`Location::try_is_folder`].
    pub fn is_folder(&self) -> bool {
        self.try_is_folder().unwrap_or(false)
    }

    /// [`Location::exists`], which fails if the disk or the store cannot say.
    pub fn try_exists(&self) -> Result<bool> {
        Ok(self.kind()?.is_some())
    }

    /// [`Location::is_folder`], which fails if the disk or the store cannot say.
    pub fn try_is_folder(&self) -> Result<bool> {
        Ok(self.kind()? == Some(Kind::Folder))
    }

    pub(crate) fn kind(&self) -> Result<Option<Kind>> {
        if let Some(path) = self.local_path() {
            recover_file(path)?;
            return Ok(self.status()?.map(|status| Kind::of(status.is_dir())));
        }
        let link = Link::new(self)?;
        let is_file = || Ok(wait(link.status())?.is_some());
        if is_file()? {
            Ok(Some(Kind::File))
        } else if !link.is_web() && wait(link.list("", Some(1)))?.1 {
            Ok(Some(Kind::Folder))
        } else {
            Ok((objects::recover_object(self)? && is_file()?).then_some(Kind::File))
        }
    }

    /// The status of what a local name leads to, or `None` if that does not exist.
    fn status(&self) -> Result<Option<fs::Metadata>> {
        found(self.path().metadata()).map_err(|cause| Error::io("look for", self, cause))
    }

    /// Text that changes whenever this object does. `None` for a local file, and for a web server
    /// that does not say.
    pub fn version(&self) -> Result<Option<String>> {
        let Some(source) = (!self.is_local()).then(|| self.open()).transpose()? else {
            return Ok(None);
        };
        Ok(source.version().map(|version| format!("{version} {}", source.num_bytes())))
    }

    /// The entries of this folder, sorted by name.
    pub fn list(&self) -> Result<Vec<Self>> {
        let Some(path) = self.local_path() else {
            return Ok(self.entries()?.into_iter().map(|entry| entry.location).collect());
        };
        recover_folder(path)?;
        let read = || fs::read_dir(path)?.map(|entry| Ok(Self::from(entry?.path()))).collect();
        let entries: io::Result<Vec<Self>> = read();
        let mut entries = entries.map_err(|cause| Error::io("list", self, cause))?;
        entries.retain(|entry| !entry.path().ends_with(JOURNAL_FOLDER));
        entries.sort();
        Ok(entries)
    }

    /// [`Location::list`] with what it would otherwise take a request each to learn.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        if !self.is_local() {
            let (entries, exists) = objects::listing(self, "", |_| true)?;
            return exists.then_some(entries).ok_or_else(|| self.not_found());
        }
        let describe = |location: Self| {
            let status = match location.path().metadata() {
                Ok(status) => Some(status),
                // A link that leads in a circle leads to nothing, like one that dangles.
                Err(cause) if cause.raw_os_error() == Some(libc::ELOOP) => None,
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    recover_file(location.path())?;
                    location.status()?
                }
                Err(cause) => {
                    found(Err(cause)).map_err(|it| Error::io("look for", &location, it))?
                }
            };
            let is_folder = status.as_ref().is_some_and(fs::Metadata::is_dir);
            let num_bytes = status.filter(|_| !is_folder).map_or(0, |status| status.len());
            Ok(Entry { location, is_folder, num_bytes, version: None })
        };
        self.list()?.into_iter().map(describe).collect()
    }

    /// This object, or else every object below this name.
    pub(crate) fn objects(&self) -> Result<Vec<Entry>> {
        let link = Link::new(self)?;
        if let Some(Status { num_bytes, version }) = wait(link.status())? {
            return Ok(vec![Entry {
                location: self.clone(),
                is_folder: false,
                num_bytes,
                version,
            }]);
        } else if link.is_web() {
            return Err(self.not_found());
        }
        let (mut objects, mut pending) = (Vec::new(), self.entries()?);
        while let Some(entry) = pending.pop() {
            match entry.is_folder {
                true => pending.extend(wait(Link::new(&entry.location)?.list("", None))?.0),
                false => objects.push(entry),
            }
        }
        Ok(objects)
    }

    fn not_found(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("`{self}` does not exist"))
    }

    /// Deletes this file, link or object, and never a folder. It need not exist.
    pub fn remove_file(&self) -> Result<()> {
        let Some(path) = self.local_path() else { return wait(delete(self)) };
        recover_file(path)?;
        remove_file(path).map_err(|cause| Error::io("remove", self, cause))
    }

    /// [`Location::remove_file`] for many files. Objects are deleted side by side.
    pub fn remove_files(files: &[Self]) -> Result<()> {
        let (local, remote): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_local());
        local.into_iter().try_for_each(Self::remove_file)?;
        if remote.is_empty() {
            return Ok(());
        }
        wait(stream::iter(remote).map(delete).buffer_unordered(NUM_DELETIONS_AT_ONCE).try_collect())
    }

    /// Deletes this folder if it is empty, and says whether it is gone.
    pub fn remove_empty_folder(&self) -> Result<bool> {
        let Some(path) = self.local_path() else { return Ok(!self.try_exists()?) };
        recover_folder(path)?;
        match fs::remove_dir(path) {
            Ok(()) => Ok(true),
            Err(cause) => match cause.kind() {
                io::ErrorKind::NotFound => Ok(true),
                io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::NotADirectory => Ok(false),
                _ => Err(Error::io("remove", self, cause)),
            },
        }
    }

    /// Deletes this file, or this folder with all that is in it. It need not exist.
    pub fn remove(&self) -> Result<()> {
        let Some(path) = self.local_path() else {
            let objects = match self.objects() {
                Err(error) if error == self.not_found() => return Ok(()),
                other => other?,
            };
            let deletions = stream::iter(&objects).map(|it| delete(&it.location));
            return wait(deletions.buffer_unordered(NUM_DELETIONS_AT_ONCE).try_collect());
        };
        let remove = if self.try_is_folder()? { fs::remove_dir_all } else { fs::remove_file };
        match remove(path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", self, cause))
            }
            _ => Ok(()),
        }
    }

    /// Makes `target` a copy of this file, whole or not at all. Within a bucket the store does it.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        let source = self.open()?;
        let is_one_bucket = self.remote().zip(target.remote()).is_some_and(|(a, b)| a.0 == b.0);
        if is_one_bucket && source.num_bytes() <= MAX_COPY_BYTES {
            return wait(Link::new(self)?.copy_to(&Link::new(target)?, source.num_bytes()));
        }
        let mut staged = Staged::create(target)?;
        staged.overwrite();
        source.for_each_block(|block| staged.append(block))?;
        publish([staged])
    }
}
