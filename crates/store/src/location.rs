//! The name of a file or folder.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

use crate::Source;

/// Where a file or folder is, or will be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Location(PathBuf);

impl Location {
    /// Reads a name as a user gives it. `#`, `?`, `%` and brackets are ordinary characters.
    pub fn parse(name: &str) -> Result<Self> {
        if name.is_empty() {
            return Err(Error::usage("a path is empty"));
        }
        let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        match name.split_once("://") {
            Some((scheme, _)) if is_scheme(scheme) => {
                Err(Error::unsupported(format!("`{name}` is a URL, and only local paths work"))
                    .with_hint("copy the data to a local or mounted folder"))
            }
            _ => Ok(Self(name.into())),
        }
    }

    /// The entry `name` in this folder.
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.join(name))
    }

    /// This name with `suffix` appended: `web` and `.idx` give `web.idx`.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut name = OsString::from(&self.0);
        name.push(suffix);
        Self(name.into())
    }

    /// The folder that holds this.
    pub fn parent(&self) -> Self {
        let parent = self.0.parent().filter(|parent| !parent.as_os_str().is_empty());
        Self(parent.unwrap_or(Path::new(".")).to_owned())
    }

    /// The last part of the name.
    pub fn file_name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// What follows the last dot of the name, in lower case.
    pub fn extension(&self) -> Option<String> {
        Some(self.0.extension()?.to_string_lossy().to_lowercase())
    }

    /// A name for the same place that does not depend on the working folder.
    pub fn absolute(&self) -> Result<Self> {
        std::path::absolute(&self.0).map(Self).map_err(|cause| Error::io("find", self, cause))
    }

    /// Whether anything has this name.
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Whether this is a folder.
    pub fn is_folder(&self) -> bool {
        self.0.is_dir()
    }

    /// Whether this is a pipe or a device, which can be read only once, from its start.
    pub fn is_stream(&self) -> bool {
        self.0.metadata().is_ok_and(|status| !status.is_file() && !status.is_dir())
    }

    /// Whether both names lead to one file, which need not exist yet.
    pub fn is_same_file(&self, other: &Self) -> bool {
        self.resolved() == other.resolved()
    }

    /// The name with links followed, as far as it exists.
    fn resolved(&self) -> PathBuf {
        self.0.canonicalize().unwrap_or_else(|_| match self.0.file_name() {
            Some(name) => self.parent().resolved().join(name),
            None => self.0.clone(),
        })
    }

    /// The entries of this folder, sorted by name.
    pub fn list(&self) -> Result<Vec<Self>> {
        let read = || fs::read_dir(&self.0)?.map(|entry| Ok(Self(entry?.path()))).collect();
        let entries: io::Result<Vec<Self>> = read();
        let mut entries = entries.map_err(|cause| Error::io("list", self, cause))?;
        entries.sort();
        Ok(entries)
    }

    /// Opens the file for ranged reads.
    pub fn open(&self) -> Result<Source> {
        Source::open(self)
    }

    /// Opens a file or a pipe for one pass from its start.
    pub fn open_stream(&self) -> Result<impl io::Read + Send + use<>> {
        fs::File::open(&self.0).map_err(|cause| Error::io("open", self, cause))
    }

    /// The whole content of a small file.
    pub fn read(&self) -> Result<Vec<u8>> {
        fs::read(&self.0).map_err(|cause| Error::io("read", self, cause))
    }

    /// The whole content of a small UTF-8 file, less any byte-order mark.
    pub fn read_text(&self) -> Result<String> {
        let bytes = self.read()?;
        let text = str::from_utf8(&bytes).map_err(|cause| {
            Error::bad_input(format!("`{self}` is not UTF-8 text: {cause}"))
                .with_hint("save it as UTF-8")
        })?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }

    /// Deletes this file, or this folder with all that is in it. It need not exist.
    pub fn remove(&self) -> Result<()> {
        let remove = if self.is_folder() { fs::remove_dir_all } else { fs::remove_file };
        match remove(&self.0) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", self, cause))
            }
            _ => Ok(()),
        }
    }

    /// Makes this folder, and those above it. It may exist.
    pub fn create_folder(&self) -> Result<()> {
        fs::create_dir_all(&self.0).map_err(|cause| Error::io("create the folder", self, cause))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl TryFrom<String> for Location {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::parse(&name)
    }
}

impl std::str::FromStr for Location {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::parse(name)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
