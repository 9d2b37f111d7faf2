//! One copy of a file or folder on this machine, for as long as any process uses it.
//!
//! Each copy is a folder with two lock files. Its users hold a shared lock on `users`, and the
//! process that copies holds `copier`. Locks end with their process, so a copy whose `users` is
//! unlocked can always be deleted. Copies are created and deleted under a lock on the folder that
//! holds them all.
//!
//! `written` lists the copied files, and only those are deleted. A file that a program has added to
//! a copy or has changed stays, and a later copy of that source gets another folder.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use trainio_core::display::grouped;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent, Unit, parallel};

use crate::{Entry, Fingerprint, Hasher, LOCK_TIMEOUT, Location, Lock, LockMode, Waiting};

const WHOLE: &str = "whole";
const WRITTEN: &str = "written";

/// A handle on a local copy. The copy is deleted when the last handle in any process is dropped.
pub struct LocalCopy {
    location: Location,
    /// The folder that was asked for, and the shared lock on `users`. `None` if the source was in
    /// that folder already.
    share: Option<(Location, Lock)>,
}

impl LocalCopy {
    /// Shared memory, or the temporary folder where there is none.
    pub fn default_folder() -> Location {
        Some(PathBuf::from("/dev/shm"))
            .filter(|it| it.is_dir())
            .unwrap_or_else(std::env::temp_dir)
            .into()
    }

    /// Copies `source` into `folder`, or joins the copy that another process has made or is making.
    pub fn new(source: &Location, folder: &Location, progress: &dyn Progress) -> Result<Self> {
        let failed = |cause| Error::io("stage", source, cause);
        let name = if source.file_name().is_empty() { "data".into() } else { source.file_name() };
        if !folder.is_local() {
            return Err(Error::usage(format!("cannot stage in `{folder}`, which is not local")));
        } else if !source.is_local() {
            let files = crate::remote::files_below(source)?;
            let versions: Vec<_> = files.iter().map(|it| (&it.location, &it.version)).collect();
            let key = Fingerprint::of(format!("{} {versions:?}", source.identity()).as_bytes());
            let total = files.iter().map(|file| file.num_bytes).sum();
            let copy = |to: &Path| download(source, to, &files, progress);
            return Self::share((source, &name), folder, (&key.to_string(), total), copy, progress);
        }
        let real = source.path().canonicalize().map_err(failed)?;
        if folder.path().canonicalize().is_ok_and(|folder| real.starts_with(folder)) {
            return Ok(Self { location: source.clone(), share: None });
        }
        let mut files = Vec::new();
        list(&real, Path::new(""), &mut Vec::new(), &mut files).map_err(failed)?;
        let total =
            files.iter().map(|(_, status)| status.len() * u64::from(status.is_file())).sum();
        let copy = |to: &Path| copy_files(&real, to, &files, progress).map_err(failed);
        Self::share((source, &name), folder, (&key(&real, &name, &files), total), copy, progress)
    }

    /// Joins the copy that has `key`, and makes it if no other process has.
    fn share(
        (source, name): (&Location, &str),
        folder: &Location,
        (key, num_bytes): (&str, u64),
        make: impl FnOnce(&Path) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let failed = |cause| Error::io("stage", source, cause);
        // There is no timeout: a copy may take any time, and its lock ends with its process.
        let waiting = &mut Waiting::new(source, Duration::MAX, progress);
        let (root, guard) = lock_root(folder, waiting)?;
        sweep(&root);
        let is_left_over = |it: &Path| it.join(WHOLE).exists() && !it.join(WRITTEN).exists();
        let (mut entry, mut number) = (root.join(key), 1);
        while is_left_over(&entry) {
            number += 1;
            entry = root.join(format!("{key}.{number}"));
        }
        fs::create_dir_all(&entry).map_err(failed)?;
        let users = Lock::take(&entry.join("users"), LockMode::Shared, waiting)?;
        drop(guard);
        let location = entry.join(WHOLE).join(name).into();
        let copy = Self { location, share: Some((folder.clone(), users)) };

        let _copier = Lock::take(&entry.join("copier"), LockMode::Alone, waiting)?;
        if !copy.location.exists() {
            let partial = entry.join("partial");
            Location::from(partial.as_path()).remove()?;
            check_space(source, folder, num_bytes, progress)?;
            make(&partial.join(name))?;
            write_list(&partial, &entry.join(WRITTEN)).map_err(failed)?;
            fs::rename(partial, entry.join(WHOLE)).map_err(failed)?;
        }
        Ok(copy)
    }

    /// The copy, which has the source's own name.
    pub fn location(&self) -> &Location {
        &self.location
    }
}

impl Drop for LocalCopy {
    fn drop(&mut self) {
        if let Some((folder, users)) = self.share.take() {
            drop(users);
            sweep_local_copies(&folder);
        }
    }
}

/// Deletes the copies in `folder` that no process uses.
pub fn sweep_local_copies(folder: &Location) {
    if folder.is_local()
        && let Ok((root, _guard)) =
            lock_root(folder, &mut Waiting::new(folder, LOCK_TIMEOUT, &Silent))
    {
        sweep(&root);
    }
}

fn lock_root(folder: &Location, waiting: &mut Waiting<'_>) -> Result<(PathBuf, Lock)> {
    let root = own_root(folder).map_err(|cause| Error::io("stage in", folder, cause))?;
    Lock::take(&root.join("lock"), LockMode::Alone, waiting).map(|lock| (root, lock))
}

fn own_root(folder: &Location) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let root = std::path::absolute(folder.path())?.join(format!("trainio-staged-v1-{user}"));
    fs::create_dir_all(folder.path())?;
    DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
    let status = root.symlink_metadata()?;
    if !status.is_dir() || status.uid() != user {
        return Err(io::Error::other(format!("`{}` is not this user's folder", root.display())));
    }
    Ok(root)
}

fn sweep(root: &Path) {
    let entries = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_copy = |entry: &PathBuf| {
        let key = entry.file_name().and_then(|it| it.to_str()?.split('.').next());
        key.is_some_and(Fingerprint::is_spelled) && entry.is_dir() && !entry.is_symlink()
    };
    for entry in entries.filter(is_copy) {
        if matches!(Lock::try_take(&entry.join("users"), LockMode::Alone), Ok(Some(_))) {
            delete_copy(&entry);
        }
    }
}

/// The metadata that changes when a file is edited. A folder has none, because it is deleted only
/// if it is empty.
fn stamp(status: &fs::Metadata) -> Option<(u64, u64, i64, i64)> {
    (!status.is_dir()).then(|| (status.ino(), status.len(), status.mtime(), status.mtime_nsec()))
}

/// A name as bytes, since it need not be text, and its stamp.
type Written = (Vec<u8>, Option<(u64, u64, i64, i64)>);

fn write_list(copy: &Path, to: &Path) -> io::Result<()> {
    let mut files = Vec::new();
    list(copy, Path::new(""), &mut Vec::new(), &mut files)?;
    let describe =
        |(name, status): &(PathBuf, _)| (name.as_os_str().as_bytes().into(), stamp(status));
    let written: Vec<Written> = files.iter().map(describe).collect();
    fs::write(to, serde_json::to_vec(&written)?)
}

fn delete_copy(entry: &Path) {
    // The list is renamed first, so that no process starts to use a half-deleted copy.
    let (whole, list) = (entry.join(WHOLE), entry.join("deleting"));
    let _ = fs::rename(entry.join(WRITTEN), &list);
    let written = fs::read(&list).ok().and_then(|text| serde_json::from_slice(&text).ok());
    let written: Vec<Written> = written.unwrap_or_default();
    for (name, expected) in written.iter().rev() {
        let path = whole.join(OsStr::from_bytes(name));
        if path.symlink_metadata().is_ok_and(|status| stamp(&status) == *expected) {
            let _ = if expected.is_some() { fs::remove_file(path) } else { fs::remove_dir(path) };
        }
    }
    let _ = fs::remove_dir_all(entry.join("partial"));
    for file in [list, entry.join("copier"), entry.join("users")] {
        let _ = fs::remove_file(file);
    }
    let _ = fs::remove_dir(entry);
}

type Listing = Vec<(PathBuf, fs::Metadata)>;

/// Lists `path` recursively. Links are followed, because a Hub snapshot consists of them.
fn list(
    path: &Path,
    relative: &Path,
    above: &mut Vec<(u64, u64)>,
    found: &mut Listing,
) -> io::Result<()> {
    let status = path.metadata()?;
    let (identity, is_folder) = ((status.dev(), status.ino()), status.is_dir());
    if above.contains(&identity) || !is_folder && !status.is_file() {
        let message = format!("`{}` is a pipe, a device or a loop of links", path.display());
        return Err(io::Error::other(message));
    }
    found.push((relative.to_owned(), status));
    if is_folder {
        let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        above.push(identity);
        names.iter().try_for_each(|it| list(&path.join(it), &relative.join(it), above, found))?;
        above.pop();
    }
    Ok(())
}

/// Identifies a copy by the names and metadata of its files. Hashing the content would make every
/// process read what only one needs to.
fn key(real: &Path, name: &str, files: &Listing) -> String {
    let mut hasher = Hasher::new();
    hasher.update(format!("{real:?} {name:?}").as_bytes());
    for (path, it) in files {
        let status = (it.len(), it.ino(), it.ctime(), it.ctime_nsec());
        hasher.update(format!("{path:?} {status:?}").as_bytes());
    }
    hasher.finish().to_string()
}

fn check_space(
    source: &Location,
    folder: &Location,
    needed: u64,
    progress: &dyn Progress,
) -> Result<()> {
    progress.begin("staging", Some(needed), Unit::Bytes);
    let status = rustix::fs::statvfs(folder.path());
    let free = status.map_or(u128::MAX, |it| u128::from(it.f_bavail) * u128::from(it.f_frsize));
    if free >= needed.into() {
        return Ok(());
    }
    let (needed, free) = (grouped(needed), grouped(free as u64));
    let message =
        format!("staging `{source}` takes {needed} bytes, and `{folder}` has {free} free");
    Err(Error::new(ErrorKind::Io, message).with_hint("stage it in a folder with more room"))
}

fn copy_files(from: &Path, to: &Path, files: &Listing, progress: &dyn Progress) -> io::Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    for (relative, status) in files {
        // Joining an empty path would add a slash to the name of a file.
        let [from, to] = [from, to].map(|it| it.iter().chain(relative).collect::<PathBuf>());
        if status.is_dir() {
            fs::create_dir(to)?;
            continue;
        }
        let (input, mut output, mut total) = (File::open(&from)?, File::create(to)?, 0);
        while let count @ 1.. = io::copy(&mut (&input).take(16 << 20), &mut output)? {
            total += count;
            progress.advance(count)?;
        }
        if total != status.len() || input.metadata()?.modified()? != status.modified()? {
            return Err(io::Error::other(format!("`{}` changed meanwhile", from.display())));
        }
    }
    Ok(())
}

fn download(from: &Location, to: &Path, files: &[Entry], progress: &dyn Progress) -> Result<()> {
    const NUM_AT_ONCE: usize = 8;
    let failed = |cause| Error::io("stage", from, cause);
    let download = |(): &mut (), file: &Entry| {
        let source = file.location.open()?;
        // Listings and answers differ in how they quote an ETag.
        let bare = |version: Option<&str>| version.map(|it| it.trim_matches('"').to_owned());
        if bare(source.version()) != bare(file.version.as_deref()) {
            return Err(failed(io::Error::other(format!("`{}` changed meanwhile", file.location))));
        }
        let to: PathBuf = to.iter().chain(file.location.parts_below(from)).collect();
        fs::create_dir_all(to.parent().unwrap_or(&to)).map_err(failed)?;
        let mut output = File::create(to).map_err(failed)?;
        source.for_each_block(|block| {
            output.write_all(block).map_err(failed)?;
            progress.advance(block.len() as u64)
        })
    };
    parallel::for_each_ordered(NUM_AT_ONCE, files.iter().map(Ok), || (), download, Ok)
}
