//! Calls to a local file system that writers and recovery share.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Fingerprint;

/// Linux follows no more links than this.
pub(crate) const MAX_LINKS: usize = 40;
const STICKY: u32 = 0o1000;

/// The size and modification time of a file. Renaming keeps both, and every node sees the same
/// values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    num_bytes: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(crate) fn of(status: &Metadata) -> Self {
        Self { num_bytes: status.len(), modified: (status.mtime(), status.mtime_nsec()) }
    }

    /// The stamp of the file or link at `path`, if there is one.
    pub(crate) fn at(path: &Path) -> io::Result<Option<Self>> {
        Ok(found(path.symlink_metadata())?.as_ref().map(Self::of))
    }
}

/// Turns an error that means "no such file" into `None`. Any other error is passed on.
pub(crate) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) => match cause.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => Ok(None),
            // The name holds a NUL byte, so the system was not even asked.
            ErrorKind::InvalidInput if cause.raw_os_error().is_none() => Ok(None),
            _ => Err(cause),
        },
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The hidden name `.{writer}.{name}.{role}` beside `file`, which no other writer uses.
pub(crate) fn own_name(file: &Path, writer: impl std::fmt::Display, role: &str) -> PathBuf {
    const MAX_NAME_BYTES: usize = 190;
    let name = file.file_name().unwrap_or_default();
    let mut own = OsString::from(format!(".{writer}."));
    match name.len() > MAX_NAME_BYTES {
        true => own.push(Fingerprint::of(name.as_encoded_bytes()).to_string()),
        false => own.push(name),
    }
    own.push(format!(".{role}"));
    file.with_file_name(own)
}

pub(crate) fn is_mine(status: &Metadata) -> bool {
    status.uid() == rustix::process::geteuid().as_raw()
}

pub(crate) fn is_sticky(folder: &Metadata) -> bool {
    folder.mode() & STICKY != 0
}

/// The file that a write to `path` reaches: links are followed, also to a file that is missing.
pub(crate) fn destination(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Some(link) = found(path.symlink_metadata())?.filter(Metadata::is_symlink) else {
            return Ok(path);
        };
        // This applies the rule of `fs.protected_symlinks`, which the kernel cannot apply to a
        // rename.
        let folder = folder_of(&path).metadata()?;
        let is_public = is_sticky(&folder) && folder.mode() & 0o002 != 0;
        if is_public && !is_mine(&link) && link.uid() != folder.uid() {
            let cause = "it is another user's link in a folder that anyone can write to";
            return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
        }
        path = folder_of(&path).join(path.read_link()?);
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

/// Renames a file, and fails with [`ErrorKind::AlreadyExists`] rather than replace another.
pub(crate) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        use rustix::io::Errno;
        match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
            // NFS and Lustre do not support rename flags.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
            other => return Ok(other?),
        }
    }
    match fs::hard_link(from, to) {
        Ok(()) => remove_file(from),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Err(cause),
        // Some file systems have no hard links either.
        Err(_) if found(to.symlink_metadata())?.is_none() => fs::rename(from, to),
        Err(_) => Err(ErrorKind::AlreadyExists.into()),
    }
}

/// Deletes a file or a link, which need not exist.
pub(crate) fn remove_file(path: &Path) -> io::Result<()> {
    found(fs::remove_file(path)).map(drop)
}

/// Makes renames in `folder` durable. Errors are ignored, because some file systems cannot sync a
/// folder.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// The permissions of a file or folder: its mode, owner, group and ACL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    mode: u32,
    owner: u32,
    group: u32,
    list: Option<Vec<u8>>,
}

impl Access {
    /// The permissions of `path`, with links followed. `None` if it does not exist.
    pub(crate) fn at(path: &Path) -> io::Result<Option<Self>> {
        let Some(status) = found(path.metadata())? else { return Ok(None) };
        // A file with new content does not inherit the setuid and setgid bits.
        let mode = status.mode() & if status.is_dir() { 0o7777 } else { 0o777 };
        Ok(Some(Self { mode, owner: status.uid(), group: status.gid(), list: list::read(path) }))
    }

    /// These permissions, but with this user as an owner who can read and write, so that the writer
    /// can reopen the file.
    pub(crate) fn while_writing(self) -> Self {
        Self { mode: self.mode | 0o600, owner: rustix::process::geteuid().as_raw(), ..self }
    }

    /// Applies these permissions to `path`. If the group or the ACL cannot be kept, the group gets
    /// no more rights than other users have.
    pub(crate) fn give(&self, path: &Path) -> io::Result<()> {
        let now = path.metadata()?;
        let has_group = now.gid() == self.group || chown(path, None, Some(self.group)).is_ok();
        let has_list = list::write(path, self.list.as_deref().filter(|_| has_group));
        let mode = match has_group && has_list {
            true => self.mode,
            false => self.mode & (!0o070 | (self.mode & 0o007) << 3),
        };
        let changed = fs::set_permissions(path, Permissions::from_mode(mode));
        // A file system without modes refuses the call, and shows one mode for all of its files.
        if changed.is_err() && now.mode() & 0o777 & !self.mode & !0o600 != 0 {
            return changed;
        }
        if now.uid() != self.owner {
            // Only root may change the owner of a file.
            let _ = chown(path, Some(self.owner), None);
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod list {
    use std::path::Path;

    use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

    const NAME: &str = "system.posix_acl_access";
    /// The largest size of an extended attribute.
    const MAX_BYTES: usize = 64 << 10;

    pub(super) fn read(path: &Path) -> Option<Vec<u8>> {
        let mut list = vec![0; MAX_BYTES];
        let num_bytes = getxattr(path, NAME, &mut list[..]).ok()?;
        list.truncate(num_bytes);
        Some(list)
    }

    /// Sets or removes the ACL. Returns whether `path` now has exactly `list`, and not an ACL
    /// inherited from its folder.
    pub(super) fn write(path: &Path, list: Option<&[u8]>) -> bool {
        match list {
            Some(list) => setxattr(path, NAME, list, XattrFlags::empty()).is_ok(),
            None => read(path).is_none() || removexattr(path, NAME).is_ok(),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod list {
    use std::path::Path;

    pub fn read(_: &Path) -> Option<Vec<u8>> {
        None
    }

    pub fn write(_: &Path, _: Option<&[u8]>) -> bool {
        true
    }
}
