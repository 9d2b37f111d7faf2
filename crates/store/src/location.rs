//! The name of a file or folder.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use trainio_core::{Error, Result};

use crate::Fingerprint;
use crate::local::{destination, folder_of, is_mine, is_sticky};
use crate::remote::Address;

/// Where a file or folder is, or will be: a local path, or an `s3`, `gs`, `az` or `http(s)` URL.
///
/// A URL carries its [options](Location::with_options), and passes them on to every location that
/// is derived from it. The options, the password and the query are never displayed or serialised.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Location {
    address: Option<Arc<Address>>,
    /// The local path, or the object's key. Both sort the same way, so a job reads its files in the
    /// same order from any storage.
    path: PathBuf,
}

impl Location {
    /// Reads a name as a user gives it. `#`, `?`, `%` and brackets are ordinary characters,
    /// except after `http`.
    pub fn parse(name: &str) -> Result<Self> {
        if name.is_empty() {
            return Err(Error::usage("a path is empty"));
        }
        Ok(match Address::parse(name)? {
            Some((address, path)) => Self { address: Some(address.into()), path },
            None => PathBuf::from(name).into(),
        })
    }

    /// This location with `options` added. Options that it already has take precedence.
    #[cfg(feature = "remote")]
    pub fn with_options(&self, options: &crate::StorageOptions) -> Self {
        let address = self.address.as_ref().map(|address| address.with_options(options).into());
        Self { address, path: self.path.clone() }
    }

    /// This location with the credentials and settings that this process finds for it in its
    /// environment and profiles, for a process that has neither.
    pub fn portable(&self) -> Result<Self> {
        let address = self.address.as_ref().map(|address| address.portable().map(Arc::new));
        Ok(Self { address: address.transpose()?, path: self.path.clone() })
    }

    /// Whether this is a path on this machine.
    pub fn is_local(&self) -> bool {
        self.address.is_none()
    }

    /// The path, unless this is a URL.
    pub fn local_path(&self) -> Option<&Path> {
        self.is_local().then_some(&self.path)
    }

    /// The entry `name` in this folder. If `name` is an absolute path or a URL, it replaces this
    /// location.
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        let name = name.as_ref();
        if let Some(Ok(url)) = name.to_str().filter(|it| it.contains("://")).map(Self::parse)
            && !url.is_local()
        {
            return url;
        }
        let Some(address) = self.address.as_ref().filter(|_| name.is_relative()) else {
            return self.path.join(name).into();
        };
        let mut path = self.path.clone();
        for part in name.components() {
            match part {
                Component::ParentDir => drop(path.pop()),
                Component::Normal(part) if address.is_web() => {
                    let part = part.to_string_lossy().replace('%', "%25");
                    path.push(part.replace('?', "%3F").replace('#', "%23"));
                }
                Component::Normal(part) => path.push(part),
                _ => {}
            }
        }
        self.with_path(path)
    }

    /// This name with `suffix` appended: `web` and `.idx` give `web.idx`.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut name = OsString::from(&self.path);
        name.push(suffix);
        self.with_path(name.into())
    }

    /// This name without `suffix`. `None` if it does not end with `suffix`, or if nothing would be
    /// left.
    pub fn strip_suffix(&self, suffix: &str) -> Option<Self> {
        let stem = self.path.to_str()?.strip_suffix(suffix).filter(|stem| !stem.is_empty())?;
        Some(self.with_path(stem.into()))
    }

    /// The folder that holds this.
    pub fn parent(&self) -> Self {
        let parent = self.path.parent().filter(|parent| !parent.as_os_str().is_empty());
        self.with_path(parent.unwrap_or(Path::new(if self.is_local() { "." } else { "" })).into())
    }

    /// The last part of the name.
    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The path from `folder`, which holds this, with `/` between its parts.
    pub fn path_below(&self, folder: &Self) -> String {
        let is_part = |part: &Component| *part != Component::CurDir;
        let num_above = folder.path.components().filter(is_part).count();
        let parts = self.path.components().filter(is_part).skip(num_above);
        parts.map(|part| part.as_os_str().to_string_lossy()).collect::<Vec<_>>().join("/")
    }

    /// What follows the last dot of the name, in lower case.
    pub fn extension(&self) -> Option<String> {
        Some(self.path.extension()?.to_string_lossy().to_lowercase())
    }

    /// A name for the same place that does not depend on the working folder.
    pub fn absolute(&self) -> Result<Self> {
        let Some(path) = self.local_path() else { return Ok(self.clone()) };
        std::path::absolute(path).map(Self::from).map_err(|cause| Error::io("find", self, cause))
    }

    /// The file that a write to this name reaches. Links are followed, even to a missing file.
    pub fn destination(&self) -> Result<Self> {
        let Some(path) = self.local_path() else { return Ok(self.clone()) };
        destination(path).map(Self::from).map_err(|cause| Error::io("write", self, cause))
    }

    /// Fails if this is a link into the Hub's cache, whose files are named after their content.
    pub fn refuse_link_into_hub(&self) -> Result<()> {
        if !self.local_path().is_some_and(Path::is_symlink) {
            return Ok(());
        }
        let real = self.resolved();
        let above = |count: usize| real.ancestors().nth(count)?.file_name()?.to_str();
        let is_repository = |it: &str| it.starts_with("models--") || it.starts_with("datasets--");
        if above(1) != Some("blobs") || !above(2).is_some_and(is_repository) {
            return Ok(());
        }
        Err(Error::usage(format!(
            "cannot write `{self}`: it is a link to `{}`, so that would replace a file in the \
             Hub's cache",
            real.display()
        ))
        .with_hint("choose another output"))
    }

    /// A usable name for a working file. If another user's file has this name and cannot be
    /// replaced, as in `/tmp`, this user's id is appended.
    pub fn or_own_name(self) -> Self {
        let is_protected = self.local_path().is_some_and(|path| {
            path.symlink_metadata().is_ok_and(|file| !is_mine(&file))
                && folder_of(path).metadata().is_ok_and(|it| is_sticky(&it) && !is_mine(&it))
        });
        match is_protected {
            true => self.with_suffix(&format!("-{}", rustix::process::geteuid().as_raw())),
            false => self,
        }
    }

    /// Whether this is a pipe or a device, which can be read only once, from its start.
    pub fn is_stream(&self) -> bool {
        let status = self.local_path().and_then(|path| path.metadata().ok());
        status.is_some_and(|status| !status.is_file() && !status.is_dir())
    }

    /// Whether both names lead to one file, which need not exist yet.
    pub fn is_same_file(&self, other: &Self) -> bool {
        match (self.is_local(), other.is_local()) {
            (true, true) => self.resolved() == other.resolved(),
            (false, false) => self.path == other.path && self.identity() == other.identity(),
            _ => false,
        }
    }

    /// The name with links followed, as far as it exists.
    fn resolved(&self) -> PathBuf {
        self.path.canonicalize().unwrap_or_else(|_| {
            let path = Self::from(destination(&self.path).unwrap_or_else(|_| self.path.clone()));
            // A dangling link may point into a folder whose path goes through that same link, so
            // recursing there might never end.
            let parent = match path == *self {
                true => path.path.file_name().map(|_| path.parent().resolved()),
                false => path.parent().path.canonicalize().ok(),
            };
            parent.zip(path.path.file_name()).map_or(path.path.clone(), |(it, name)| it.join(name))
        })
    }

    /// Creates this folder and its parents, unless they exist. It does nothing in an object store,
    /// which has no folders.
    pub fn create_folder(&self) -> Result<()> {
        let made = self.local_path().map_or(Ok(()), fs::create_dir_all);
        made.map_err(|cause| Error::io("create the folder", self, cause))
    }

    /// The path of a location that is known to be local.
    pub(crate) fn path(&self) -> &Path {
        assert!(self.is_local(), "a key must not be taken for a local path");
        &self.path
    }

    pub(crate) fn remote(&self) -> Option<(&Address, &Path)> {
        Some((self.address.as_deref()?, &self.path))
    }

    pub(crate) fn with_path(&self, path: PathBuf) -> Self {
        Self { address: self.address.clone(), path }
    }

    /// The components of this path below `folder`, which must be this location or an ancestor of
    /// it.
    pub(crate) fn parts_below(&self, folder: &Self) -> impl Iterator<Item = &OsStr> + use<'_> {
        self.path.iter().skip(folder.path.iter().count())
    }

    /// Text that identifies the file or object, whatever credentials are used for it. Use it only
    /// as input to a hash.
    pub fn identity(&self) -> String {
        let address = self.address.as_ref().map(|address| address.identity()).unwrap_or_default();
        format!("{address} {}", self.path.display())
    }
}

impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self { address: None, path }
    }
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        path.to_owned().into()
    }
}

/// The file `.NAME.ROLE` beside `target`. A name too long for that is replaced by its hash.
pub fn hidden_sibling(target: &Location, role: &str) -> Location {
    const MAX_NAME_BYTES: usize = 230;
    let mut name = target.file_name();
    if name.len() > MAX_NAME_BYTES {
        name = Fingerprint::of(name.as_bytes()).to_string();
    }
    target.parent().join(format!(".{name}.{role}"))
}
