//! Folder traversal, and the names of the hidden files that trainio keeps beside a result.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Fingerprint, Location, WriterId};

pub(crate) const LOCK: &str = "trainio-lock";
pub(crate) const USERS: &str = "trainio-users";
pub(crate) const WORK: &str = "trainio-work";
/// The suffix of a file's record, `.NAME.trainio-result.json`. A folder's record is inside the
/// folder, as `.trainio-result.json`.
pub(crate) const RECORD: &str = "trainio-result.json";

/// The hidden path `.NAME.ROLE` beside `target`, such as `.model.trainio-lock` for `model`.
pub(crate) fn sibling(target: &Path, role: &str) -> PathBuf {
    const MAX_NAME_BYTES: usize = 200;
    let mut name = target.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if name.len() > MAX_NAME_BYTES {
        name = Fingerprint::of(name.as_bytes()).to_string();
    }
    target.with_file_name(format!(".{name}.{role}"))
}

/// If `name` is that of a work folder, returns the name of its result. For example,
/// `.model.trainio-work-ID` gives `model`. A work folder inside its result, `.trainio-work-ID`,
/// gives the empty string.
pub(crate) fn work_folder_target(name: &str) -> Option<&str> {
    let (result, token) = name.rsplit_once(&format!(".{WORK}"))?;
    // Work folders from release 0.1.0, and those in object storage, have no writer id because all
    // writers share them.
    (token.is_empty() || WriterId::parse(token.strip_prefix('-')?).is_some()).then_some(())?;
    if result.is_empty() { Some("") } else { result.strip_prefix('.') }
}

/// Whether this name in a result's folder is that of a work folder.
pub(crate) fn is_inner_work_folder(name: &str) -> bool {
    work_folder_target(name) == Some("")
}

/// Whether this name in a result's folder belongs to a job that is running or was killed.
pub(crate) fn is_scratch(name: &str) -> bool {
    is_inner_work_folder(name)
        || name.starts_with('.') && name.ends_with(&format!("..{RECORD}.partial"))
}

/// The absolute path with symlinks resolved, including a symlink whose target does not exist yet.
pub(crate) fn resolved(path: &Path) -> Result<PathBuf> {
    let failed = |cause| Error::io("find", path.display(), cause);
    let path = std::path::absolute(path).map_err(failed)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => Ok(real),
        (Err(cause), Some(parent), Some(name)) => match path.read_link() {
            // A loop of symlinks gives a different error, so this recursion ends.
            Ok(target) if cause.kind() == io::ErrorKind::NotFound => resolved(&parent.join(target)),
            _ => Ok(resolved(parent)?.join(name)),
        },
        (Err(cause), ..) => Err(failed(cause)),
    }
}

/// The status of `path` itself, even if it is a link. `None` only if it is certain to be missing.
pub(crate) fn status(path: &Path) -> Result<Option<fs::Metadata>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match path.symlink_metadata() {
        Ok(status) => Ok(Some(status)),
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(None),
        Err(cause) => Err(Error::io("read", path.display(), cause)),
    }
}

/// Turns a `NotFound` error into `None`.
pub(crate) fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The names in `folder`, which need not exist.
pub(crate) fn names_in(folder: &Location) -> Result<Vec<String>> {
    if folder.is_local() && !folder.try_is_folder()? {
        return Ok(Vec::new());
    }
    Ok(if_present(folder.list())?.iter().flatten().map(Location::file_name).collect())
}

/// The folders above a relative name, the innermost first: `a/b` and `a` for `a/b/c`.
pub(crate) fn folders_above(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('/').map(|(end, _)| &name[..end])
}

/// Joins `folder` and `name` into a relative name. The top folder is the empty string.
pub(crate) fn within(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}

/// Lists the files in `folder` recursively, by relative name. A file or folder that `keep` rejects
/// is skipped.
///
/// Links are followed, because a Hub snapshot consists of them.
pub(crate) fn walk(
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
pub(crate) fn is_source_content(entry: &Location) -> bool {
    let name = entry.file_name();
    let is_ours = [LOCK, USERS, RECORD].iter().any(|role| name.ends_with(role));
    !name.starts_with('.') || !(is_ours || entry.is_folder())
}

/// Makes a file, or a folder with all that is in it, durable.
pub(crate) fn sync(path: &Path) -> Result<()> {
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

/// The size of all files at `path`, and the last time that one was written. Links are not followed.
pub(crate) fn measure(path: &Path) -> (u64, SystemTime) {
    let Ok(status) = path.symlink_metadata() else { return (0, UNIX_EPOCH) };
    let written = status.modified().unwrap_or(UNIX_EPOCH);
    if !status.is_dir() {
        // The file that caches blocks from object storage is sparse, so count only allocated space.
        return (status.len().min(status.blocks() * 512), written);
    }
    let inside = fs::read_dir(path).into_iter().flatten().flatten();
    inside.map(|it| measure(&it.path())).fold((0, written), |a, b| (a.0 + b.0, a.1.max(b.1)))
}
