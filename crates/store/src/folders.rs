//! Creates, renames and atomically replaces whole folders.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::{fs, io};

use trainio_core::{Error, Result};

use crate::Location;
use crate::local::{Access, folder_of, found, is_mine, sync_folder};

impl Location {
    /// Durably renames this file or folder to `target`, which should not exist. Both must be local.
    pub fn rename(&self, target: &Self) -> Result<()> {
        if let Some(remote) = [self, target].into_iter().find(|it| !it.is_local()) {
            return Err(Error::unsupported(format!("`{remote}` is where nothing can be renamed")));
        }
        let renamed = fs::rename(self.path(), target.path());
        renamed.map_err(|cause| Error::io("rename", self, cause))?;
        sync_folder(folder_of(target.path()));
        Ok(())
    }

    /// Creates this folder. If `file` exists, users who may not read it are also denied access to
    /// the folder.
    pub fn create_folder_for(&self, file: &Self) -> Result<()> {
        self.create_folder()?;
        let Some((folder, file)) = self.local_path().zip(file.local_path()) else { return Ok(()) };
        let restrict = || {
            let (Some(file), now) = (found(file.metadata())?, folder.metadata()?) else {
                return Ok(());
            };
            let may_read = |bit: u32| file.mode() & bit != 0;
            let group = if may_read(0o004) || may_read(0o040) && file.gid() == now.gid() {
                0
            } else {
                0o070
            };
            let closed = group | if may_read(0o004) { 0 } else { 0o007 };
            match now.mode() & closed != 0 && is_mine(&now) {
                true => {
                    fs::set_permissions(folder, fs::Permissions::from_mode(now.mode() & !closed))
                }
                false => Ok(()),
            }
        };
        restrict().map_err(|cause| Error::io("create the folder", self, cause))
    }

    /// Renames this folder to `target`. If `target` exists, it is moved to `aside`, and this folder
    /// inherits its permissions.
    ///
    /// On a local Linux file system the swap is atomic. Elsewhere `target` is briefly missing
    /// between two renames.
    pub fn publish_folder(&self, target: &Self, aside: &Self) -> Result<()> {
        if !self.is_local() || !target.is_local() || !target.try_exists()? {
            return self.rename(target);
        }
        let access = Access::at(target.path());
        let given = access.and_then(|it| it.map_or(Ok(()), |access| access.give(self.path())));
        given.map_err(|cause| Error::io("replace", target, cause))?;
        aside.parent().create_folder()?;
        self.rename(aside)?;
        if exchange(aside, target).is_ok() {
            sync_folder(folder_of(target.path()));
            return Ok(());
        }
        aside.rename(self)?;
        target.rename(aside)?;
        self.rename(target).inspect_err(|_| drop(aside.rename(target)))
    }
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn exchange(a: &Location, b: &Location) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, a.path(), CWD, b.path(), RenameFlags::EXCHANGE)?)
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn exchange(_: &Location, _: &Location) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
