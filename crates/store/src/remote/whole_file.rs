//! Whole objects downloaded to the cache, so that they can be mapped into memory.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use trainio_core::{Error, Result};

use super::Object;
use super::cache::{half_of_limit, private_folder};
use crate::{Fingerprint, Location, Staged, cache_area, publish};

impl Object {
    /// A copy of the whole object in the cache, which is kept while it is open or mapped. One
    /// process downloads it while the others wait.
    pub(crate) fn local_file(self: &Arc<Self>) -> Result<File> {
        const PIECE_BYTES: u64 = 1 << 20;
        let (folder, num_bytes) = (private_folder(cache_area::OBJECTS)?, self.status.num_bytes);
        let path = folder.join(format!("{}.whole", self.id));
        loop {
            if let Ok(file) = use_copy(&path, num_bytes) {
                return Ok(file);
            }
            let mut staged = Staged::create(&Location::from(path.as_path()))?;
            if use_copy(&path, num_bytes).is_ok() {
                continue;
            }
            evict(&folder, half_of_limit()?.saturating_sub(num_bytes));
            let mut piece = Vec::new();
            for start in (0..num_bytes).step_by(PIECE_BYTES as usize) {
                piece.resize(PIECE_BYTES.min(num_bytes - start) as usize, 0);
                self.read_into(start, &mut piece, Some(num_bytes))?;
                staged.append(&piece)?;
            }
            publish([staged])?;
            match use_copy(&path, num_bytes) {
                // Another process has evicted the copy already, so it is downloaded again.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                other => return other.map_err(|cause| Error::io("open", path.display(), cause)),
            }
        }
    }
}

/// Opens a copy and marks it as in use, with a shared lock that lasts while the file is open or
/// mapped.
fn use_copy(path: &Path, num_bytes: u64) -> io::Result<File> {
    let file = File::open(path)?;
    file.lock_shared()?;
    if file.metadata()?.len() != num_bytes {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let _ = file.set_modified(SystemTime::now());
    Ok(file)
}

/// Deletes copies that are not in use, least recently used first, until the rest fit in `room`
/// bytes.
fn evict(folder: &Path, room: u64) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let described = |path: PathBuf| {
        let id = path.file_name()?.to_str()?.strip_suffix(".whole")?;
        let status = path
            .symlink_metadata()
            .ok()
            .filter(|it| it.is_file() && Fingerprint::is_spelled(id))?;
        Some((status.modified().ok()?, status.len(), path))
    };
    let mut copies: Vec<_> = paths.filter_map(described).collect();
    copies.sort();
    let mut total: u64 = copies.iter().map(|(_, num_bytes, _)| num_bytes).sum();
    for (_, num_bytes, path) in copies {
        let is_unused = || File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
        if total > room && is_unused() && fs::remove_file(&path).is_ok() {
            total -= num_bytes;
        }
    }
}
