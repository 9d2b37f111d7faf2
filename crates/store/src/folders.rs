//! Whole folders, moved in one step.

use std::{fs, io};

use trainio_core::{Error, Result};

use crate::Location;
use crate::staged::sync_folder;

impl Location {
    /// Gives this file or folder a name that is free, durably. Both must be local.
    pub fn rename(&self, target: &Self) -> Result<()> {
        if let Some(remote) = [self, target].into_iter().find(|it| !it.is_local()) {
            return Err(Error::unsupported(format!("`{remote}` is where nothing can be renamed")));
        }
        let renamed = fs::rename(self.path(), target.path());
        renamed.map_err(|cause| Error::io("rename", self, cause))?;
        sync_folder(target);
        Ok(())
    }

    /// Makes this folder appear as `target`. A folder that has that name moves to `aside`.
    ///
    /// On a local Linux file system `target` is at no time missing. Elsewhere it is missing between
    /// two renames.
    pub fn publish_folder(&self, target: &Self, aside: &Self) -> Result<()> {
        if !self.is_local() || !target.is_local() || !target.exists() {
            return self.rename(target);
        }
        aside.parent().create_folder()?;
        self.rename(aside)?;
        if exchange(aside, target).is_ok() {
            sync_folder(target);
            return Ok(());
        }
        aside.rename(self)?;
        target.rename(aside)?;
        self.rename(target).inspect_err(|_| drop(aside.rename(target)))
    }
}

#[cfg(target_os = "linux")]
fn exchange(a: &Location, b: &Location) -> io::Result<()> {
    use std::ffi::CString;
    use std::os::unix::ffi::OsStrExt;

    let [a, b] = [a, b].map(|it| CString::new(it.path().as_os_str().as_bytes()));
    let (a, b, here) = (a?, b?, libc::AT_FDCWD);
    // SAFETY: both pointers are to strings that end in a zero byte and outlive the call.
    let status = unsafe {
        libc::syscall(
            libc::SYS_renameat2,
            here,
            a.as_ptr(),
            here,
            b.as_ptr(),
            libc::RENAME_EXCHANGE,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
fn exchange(_: &Location, _: &Location) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
