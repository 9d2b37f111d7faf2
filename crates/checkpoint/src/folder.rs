//! A folder on disk, or one inside a tar archive.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::blob::Blob;
use crate::damage::damaged;

#[derive(Clone)]
pub(crate) enum Folder {
    Disk(Location),
    /// The archive's name, its regular files by path, and this folder's path with a trailing slash.
    Archive(Arc<str>, Arc<BTreeMap<String, Blob>>, String),
}

impl Folder {
    /// The top of a tar archive, which is read in place. Its links are never followed.
    pub(crate) fn of_tar(blob: &Blob) -> Result<Self> {
        let broken = |cause| damaged(&blob.name, cause);
        let (mut archive, mut files) = (tar::Archive::new(blob.reader()), BTreeMap::new());
        for entry in archive.entries_with_seek().map_err(broken)? {
            let entry = entry.map_err(broken)?;
            if entry.header().entry_type().is_file() {
                let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                let path = path.trim_start_matches("./").to_owned();
                let member = blob.slice(entry.raw_file_position(), entry.size())?;
                files.insert(path.clone(), member.named(&format!("{}/{path}", blob.name)));
            }
        }
        Ok(Self::Archive(blob.name.clone(), files.into(), String::new()))
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Disk(location) => location.to_string(),
            Self::Archive(name, _, path) => format!("{name}/{path}").trim_end_matches('/').into(),
        }
    }

    /// The names of the files and folders in it, sorted.
    pub(crate) fn list(&self) -> Result<Vec<String>> {
        match self {
            Self::Disk(location) => Ok(location.list()?.iter().map(Location::file_name).collect()),
            Self::Archive(_, files, path) => {
                let first =
                    |file: &String| Some(file.strip_prefix(path)?.split('/').next()?.into());
                let mut names: Vec<String> = files.keys().filter_map(first).collect();
                names.sort();
                names.dedup();
                Ok(names)
            }
        }
    }

    pub(crate) fn has_file(&self, name: &str) -> bool {
        match self {
            Self::Disk(location) => {
                location.join(name).exists() && !location.join(name).is_folder()
            }
            Self::Archive(_, files, path) => files.contains_key(&format!("{path}{name}")),
        }
    }

    pub(crate) fn subfolder(&self, name: &str) -> Option<Self> {
        match self {
            Self::Disk(location) => {
                Some(location.join(name)).filter(Location::is_folder).map(Self::Disk)
            }
            Self::Archive(archive, files, path) => {
                let path = format!("{path}{name}/");
                files.range(path.clone()..).next().filter(|file| file.0.starts_with(&path))?;
                Some(Self::Archive(archive.clone(), files.clone(), path))
            }
        }
    }

    /// Opens a file that an index names. No descriptor is kept open, since there may be thousands.
    pub(crate) fn file(&self, name: &str) -> Result<Blob> {
        let folder = self.name();
        if name.contains('\0') || name.split('/').any(|part| ["", ".."].contains(&part)) {
            let message =
                format!("`{folder}` names the file `{name}`, which is outside the folder");
            return Err(Error::bad_input(message));
        }
        let lacks = || {
            Error::bad_input(format!("`{folder}` lacks its file `{name}`"))
                .with_hint("copy or download the whole folder")
        };
        match self {
            Self::Disk(location) if !location.is_local() => Blob::open_unheld(&location.join(name))
                .map_err(|error| if error.kind() == ErrorKind::NotFound { lacks() } else { error }),
            _ if !self.has_file(name) => Err(lacks()),
            Self::Disk(location) => Blob::open_unheld(&location.join(name)),
            Self::Archive(_, files, path) => Ok(files[&format!("{path}{name}")].clone()),
        }
    }

    /// The JSON object in one of the files.
    pub(crate) fn json(&self, name: &str) -> Result<Value> {
        let file = self.file(name)?;
        let value = Some(crate::json::read(&file)?).filter(Value::is_object);
        value.ok_or_else(|| crate::damage::damaged(&file.name, "it is not one JSON object"))
    }

    /// Where a file is, unless it is in an archive.
    pub(crate) fn location(&self, name: &str) -> Option<Location> {
        if let Self::Disk(location) = self { Some(location.join(name)) } else { None }
    }

    /// Like [`Folder::has_file`], but a failure of the store is an error rather than false.
    pub(crate) fn try_has_file(&self, name: &str) -> Result<bool> {
        let Some(file) = self.location(name) else { return Ok(self.has_file(name)) };
        Ok(file.try_exists()? && !file.try_is_folder()?)
    }

    /// Like [`Folder::subfolder`], but a failure of the store is an error rather than `None`.
    pub(crate) fn try_subfolder(&self, name: &str) -> Result<Option<Self>> {
        let Some(inner) = self.location(name) else { return Ok(self.subfolder(name)) };
        Ok(inner.try_is_folder()?.then_some(Self::Disk(inner)))
    }

    /// The full name of the entry `name`, as error messages show it.
    pub(crate) fn name_of(&self, name: &str) -> String {
        self.location(name).map_or_else(|| format!("{}/{name}", self.name()), |it| it.to_string())
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
