//! A folder on disk, or one inside a tar archive.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::blob::Blob;
use crate::damaged;

#[derive(Clone)]
pub(crate) enum Folder {
    Disk(Location),
    /// The archive's name, its regular files by path, and this folder's path with a last slash.
    Archive(Arc<str>, Arc<BTreeMap<String, Blob>>, String),
}

impl Folder {
    /// The top of a tar archive, which is read in place. Its links are never followed.
    pub fn of_tar(blob: &Blob) -> Result<Self> {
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

    pub fn name(&self) -> String {
        match self {
            Self::Disk(location) => location.to_string(),
            Self::Archive(name, _, path) => format!("{name}/{path}").trim_end_matches('/').into(),
        }
    }

    /// The names of the files and folders in it, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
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

    pub fn has_file(&self, name: &str) -> bool {
        match self {
            Self::Disk(location) => {
                location.join(name).exists() && !location.join(name).is_folder()
            }
            Self::Archive(_, files, path) => files.contains_key(&format!("{path}{name}")),
        }
    }

    pub fn subfolder(&self, name: &str) -> Option<Self> {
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

    /// A file that an index names. It holds no descriptor, since there may be thousands.
    pub fn file(&self, name: &str) -> Result<Blob> {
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
            Self::Disk(location) if !location.is_local() => Blob::closed(&location.join(name))
                .map_err(|error| if error.kind() == ErrorKind::NotFound { lacks() } else { error }),
            _ if !self.has_file(name) => Err(lacks()),
            Self::Disk(location) => Blob::closed(&location.join(name)),
            Self::Archive(_, files, path) => Ok(files[&format!("{path}{name}")].clone()),
        }
    }

    pub fn json(&self, name: &str) -> Result<Value> {
        let file = self.file(name)?;
        crate::formats::refuse_stand_in(&file)?;
        let bytes = file.read_all()?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        serde_json::from_slice(text).map_err(|cause| damaged(&file.name, cause))
    }

    /// Where a file is, unless it is in an archive.
    pub fn location(&self, name: &str) -> Option<Location> {
        if let Self::Disk(location) = self { Some(location.join(name)) } else { None }
    }
}
