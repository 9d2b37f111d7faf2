//! Looks up, lists and deletes files and folders.
//!
//! In an object store a folder is a prefix of keys, so it exists only while it holds an object.

use std::{fs, io};

use trainio_core::{Error, ErrorKind, Result};

use crate::entry::{Entry, Kind};
use crate::local::{found, remove_file};
use crate::replace::{JOURNAL_FOLDER, recover_file, recover_folder};
use crate::{Location, remote};

impl Location {
    /// Whether a file or folder has this name. If the disk or the store fails, the answer is true,
    /// so that the next read reports the cause and an existing file is never treated as missing.
    pub fn exists(&self) -> bool {
        self.try_exists().unwrap_or(true)
    }

    /// Whether this is a folder. If the disk or the store fails, the answer is false, so use
    /// [`Location::try_is_folder`] where a wrong false would matter.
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
        remote::kind(self)
    }

    /// The metadata of a local file or folder, with links followed. `None` if it does not exist.
    fn status(&self) -> Result<Option<fs::Metadata>> {
        found(self.path().metadata()).map_err(|cause| Error::io("look for", self, cause))
    }

    /// Text that changes whenever this object does. `None` for a local file, and if a web server
    /// sends neither an ETag nor a modification time.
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

    /// [`Location::list`] with the kind, size and ETag of each entry, which would otherwise take
    /// one request each.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        if !self.is_local() {
            let (entries, exists) = remote::listing(self, "", |_| true)?;
            return exists.then_some(entries).ok_or_else(|| self.not_found());
        }
        let describe = |location: Self| {
            let status = match location.path().metadata() {
                Ok(status) => Some(status),
                // A loop of links is treated like a dangling link.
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

    pub(crate) fn not_found(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("`{self}` does not exist"))
    }

    /// Deletes this file, link or object, and never a folder. It need not exist.
    pub fn remove_file(&self) -> Result<()> {
        let Some(path) = self.local_path() else { return remote::delete_all(&[self]) };
        recover_file(path)?;
        remove_file(path).map_err(|cause| Error::io("remove", self, cause))
    }

    /// [`Location::remove_file`] for many files. Objects are deleted concurrently.
    pub fn remove_files(files: &[Self]) -> Result<()> {
        let (local, objects): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_local());
        local.into_iter().try_for_each(Self::remove_file)?;
        if objects.is_empty() { Ok(()) } else { remote::delete_all(&objects) }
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
            let objects = match remote::files_below(self) {
                Err(error) if error == self.not_found() => return Ok(()),
                other => other?,
            };
            return remote::delete_all(&Vec::from_iter(objects.iter().map(|it| &it.location)));
        };
        let remove = if self.try_is_folder()? { fs::remove_dir_all } else { fs::remove_file };
        match remove(path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", self, cause))
            }
            _ => Ok(()),
        }
    }
}
