//! Walking folders, and the names that are kept beside a result.

use std::fs;
use std::path::{Path, PathBuf};

use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location};

pub const LOCK: &str = "trainio-lock";
pub const USERS: &str = "trainio-users";
pub const WORK: &str = "trainio-work";
/// The role of a file's record. A folder's is inside it, under this name with a dot before it.
pub const RECORD: &str = "trainio-result.json";

/// The hidden name beside `target` that plays `role` for it.
pub fn sibling(target: &Path, role: &str) -> PathBuf {
    const MAX_NAME_BYTES: usize = 200;
    let mut name = target.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if name.len() > MAX_NAME_BYTES {
        name = Fingerprint::of(name.as_bytes()).to_string();
    }
    target.with_file_name(format!(".{name}.{role}"))
}

/// The absolute name with links followed, as far as it exists.
pub fn resolved(path: &Path) -> Result<PathBuf> {
    let failed = |cause| Error::io("find", path.display(), cause);
    let path = std::path::absolute(path).map_err(failed)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => Ok(real),
        (_, Some(parent), Some(name)) => Ok(resolved(parent)?.join(name)),
        (Err(cause), ..) => Err(failed(cause)),
    }
}

/// Every file in `folder` that `keep` accepts along with the folders above it, by relative name.
///
/// Links are followed, because a Hub snapshot consists of them.
pub fn walk(
    folder: &Location,
    keep: &dyn Fn(&Location) -> bool,
) -> Result<Vec<(String, Location)>> {
    let mut found = Vec::new();
    let mut pending = vec![(String::new(), vec![folder.clone()])];
    while let Some((prefix, above)) = pending.pop() {
        let Some(current) = above.last() else { continue };
        for entry in current.list()?.into_iter().filter(keep) {
            let name = format!("{prefix}{}", entry.file_name());
            if !entry.is_folder() {
                found.push((name, entry));
            } else if above.iter().any(|it| it.is_same_file(&entry)) {
                return Err(Error::bad_input(format!("`{entry}` is a link to a folder above it")));
            } else {
                pending.push((name + "/", [&above[..], &[entry]].concat()));
            }
        }
    }
    found.sort();
    Ok(found)
}

/// Whether this belongs to a source, and is not a tool's own state, such as `.git` or our locks.
pub fn is_content(entry: &Location) -> bool {
    let name = entry.file_name();
    let is_ours = [LOCK, USERS, RECORD].iter().any(|role| name.ends_with(role));
    !name.starts_with('.') || !(is_ours || entry.is_folder())
}

/// Makes a file, or a folder with all that is in it, durable.
pub fn sync(path: &Path) -> Result<()> {
    let failed = |cause| Error::io("write", path.display(), cause);
    let status = path.symlink_metadata().map_err(failed)?;
    if status.is_dir() {
        for entry in fs::read_dir(path).map_err(failed)? {
            sync(&entry.map_err(failed)?.path())?;
        }
        // Some file systems cannot sync a folder, which is no failure.
        let _ = fs::File::open(path).and_then(|folder| folder.sync_all());
    } else if status.is_file() {
        fs::File::open(path).and_then(|file| file.sync_all()).map_err(failed)?;
    }
    Ok(())
}
