//! What was read from objects, on local disk and for all processes of a user.
//!
//! Blocks live in one sparse file, each in the slot that its object and number give, so the file
//! cannot outgrow its limit. A slot ends in a hash of its key and content. A slot that is torn,
//! or that holds another block, is then a miss, and nobody needs a lock.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, io};

use trainio_core::{Error, Result};

use super::Object;
use super::process::Process;
use crate::{Fingerprint, Hasher, Location, Staged, cache_area, cache_folder, publish};

pub(super) const BLOCK_BYTES: u64 = 64 << 10;
const SEAL_BYTES: usize = 16;
const LIMIT: &str = "TRAINIO_OBJECT_CACHE_BYTES";
const DEFAULT_LIMIT_BYTES: u64 = 8 << 30;

/// Blocks get one half of the limit, and whole files the other.
fn half_of_limit() -> Result<u64> {
    let limit = env::var(LIMIT).ok().filter(|text| !text.is_empty());
    let limit = limit.map_or(Ok(DEFAULT_LIMIT_BYTES), |text| text.parse());
    Ok(limit.map_err(|_| Error::usage(format!("{LIMIT} must be a whole number of bytes")))? / 2)
}

/// A folder in the cache that only this user can read.
pub(super) fn private_folder(name: &str) -> Result<PathBuf> {
    let cache = cache_folder()?.absolute()?;
    let folder = cache_area::private(cache.path().join(name));
    cache
        .create_folder()
        .map_err(|error| error.with_hint("set TRAINIO_CACHE to another folder"))?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.map_err(|cause| Error::io("create the folder", folder.display(), cause))?;
    Ok(folder)
}

pub(super) struct BlockCache {
    file: File,
    num_slots: u64,
}

impl BlockCache {
    pub fn of(process: &Process) -> Result<&Self> {
        process.blocks.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        let slot_bytes = BLOCK_BYTES + SEAL_BYTES as u64;
        let num_slots = (half_of_limit()? / slot_bytes).max(1);
        let shared = private_folder(cache_area::OBJECTS).ok().and_then(|folder| {
            let mut options = File::options();
            options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW);
            options.open(folder.join(cache_area::BLOCKS)).ok()
        });
        // A job with a read-only home folder can still read.
        let file = shared.map_or_else(tempfile::tempfile, Ok);
        let file = file.map_err(|cause| Error::io("create", "a cache of blocks", cause))?;
        if file.metadata().is_ok_and(|status| status.len() > num_slots * slot_bytes) {
            let _ = file.set_len(num_slots * slot_bytes);
        }
        Ok(Self { file, num_slots })
    }

    pub fn get(&self, object: Fingerprint, block: u64, num_bytes: u64) -> Option<Vec<u8>> {
        let mut slot = vec![0; num_bytes as usize + SEAL_BYTES];
        self.file.read_exact_at(&mut slot, self.offset(object, block)).ok()?;
        let found = slot.split_off(num_bytes as usize);
        (found == seal(object, block, &slot)).then_some(slot)
    }

    /// A full disk costs only the saving.
    pub fn put(&self, object: Fingerprint, block: u64, content: &[u8]) {
        let slot = [content, &seal(object, block, content)].concat();
        let _ = self.file.write_all_at(&slot, self.offset(object, block));
    }

    /// The blocks of one object take slots in a row, so they do not push each other out.
    fn offset(&self, object: Fingerprint, block: u64) -> u64 {
        (object.0 as u64 % self.num_slots + block) % self.num_slots
            * (BLOCK_BYTES + SEAL_BYTES as u64)
    }
}

fn seal(object: Fingerprint, block: u64, content: &[u8]) -> [u8; SEAL_BYTES] {
    let mut hasher = Hasher::new();
    [&object.0.to_le_bytes()[..], &block.to_le_bytes(), content]
        .iter()
        .for_each(|it| hasher.update(it));
    hasher.finish().0.to_le_bytes()
}

/// A copy of all of `object`. One process makes it while the others wait.
pub(super) fn whole_file(object: &Arc<Object>) -> Result<File> {
    const PIECE_BYTES: u64 = 1 << 20;
    let (folder, num_bytes) = (private_folder(cache_area::OBJECTS)?, object.status.num_bytes);
    let path = folder.join(format!("{}.whole", object.id));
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
            object.read_into(start, &mut piece, Some(num_bytes))?;
            staged.append(&piece)?;
        }
        publish([staged])?;
        match use_copy(&path, num_bytes) {
            // Another process has made room already.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            other => return other.map_err(|cause| Error::io("open", path.display(), cause)),
        }
    }
}

/// The shared lock lasts as long as the file is open or mapped.
fn use_copy(path: &Path, num_bytes: u64) -> io::Result<File> {
    let file = File::open(path)?;
    file.lock_shared()?;
    if file.metadata()?.len() != num_bytes {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let _ = file.set_modified(SystemTime::now());
    Ok(file)
}

/// Deletes copies that are not in use, from the one used longest ago, until `room` holds the rest.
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
