//! What is at a location, and below it.
//!
//! In an object store a folder is the start of some keys, so it exists only while it holds one.

use std::{fs, io};

use futures::{StreamExt, TryStreamExt, stream};
use trainio_core::{Error, ErrorKind, Result};

use crate::remote::{Link, Status, delete, wait};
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
    /// Whether anything has this name. A store that cannot be asked counts as yes, so that the
    /// next read reports the cause and nothing is taken for absent that is not.
    pub fn exists(&self) -> bool {
        self.try_exists().unwrap_or(true)
    }

    /// Whether this is a folder, as far as can be found out.
    pub fn is_folder(&self) -> bool {
        self.try_is_folder().unwrap_or(false)
    }

    /// [`Location::exists`], which fails if a store cannot be asked.
    pub fn try_exists(&self) -> Result<bool> {
        Ok(self.kind()?.is_some())
    }

    /// [`Location::is_folder`], which fails if a store cannot be asked.
    pub fn try_is_folder(&self) -> Result<bool> {
        Ok(self.kind()? == Some(Kind::Folder))
    }

    pub(crate) fn kind(&self) -> Result<Option<Kind>> {
        if let Some(path) = self.local_path() {
            return Ok(path.metadata().ok().map(|status| Kind::of(status.is_dir())));
        }
        let link = Link::new(self)?;
        wait(async {
            if link.status().await?.is_some() {
                return Ok(Some(Kind::File));
            }
            Ok((!link.is_web() && link.list("", Some(1)).await?.1).then_some(Kind::Folder))
        })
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
        let read = || fs::read_dir(path)?.map(|entry| Ok(Self::from(entry?.path()))).collect();
        let entries: io::Result<Vec<Self>> = read();
        let mut entries = entries.map_err(|cause| Error::io("list", self, cause))?;
        entries.sort();
        Ok(entries)
    }

    /// [`Location::list`] with what it would otherwise take a request each to learn.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        if !self.is_local() {
            let (entries, exists) = wait(Link::new(self)?.list("", None))?;
            return exists.then_some(entries).ok_or_else(|| self.not_found());
        }
        let describe = |location: Self| {
            let status = location.path().metadata().ok();
            let is_folder = status.as_ref().is_some_and(fs::Metadata::is_dir);
            let num_bytes = status.filter(|_| !is_folder).map_or(0, |status| status.len());
            Entry { location, is_folder, num_bytes, version: None }
        };
        Ok(self.list()?.into_iter().map(describe).collect())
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
        let remove = if self.is_folder() { fs::remove_dir_all } else { fs::remove_file };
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
        source.for_each_block(|block| staged.append(block))?;
        publish([staged])
    }
}
