//! The hashes of a result's files, obtained without reading a large file where that is possible.
//!
//! A file that trainio writes is hashed on its way to disk. The cache then stores that hash with
//! the file's [`Status`] (size, inode and timestamps), so a later check reads the file only if it
//! was edited, touched or copied.

use std::collections::BTreeMap;
use std::sync::{Mutex, Once, PoisonError};
use std::thread;
use std::time::Duration;

use trainio_core::{Progress, Result, Unit};
use trainio_store::{Fingerprint, Location, Staged, publish};

use crate::Cache;
use crate::identity::{MIN_REMEMBERED_BYTES, Method, Status};

/// A low estimate of how fast files are read and hashed.
const BYTES_PER_SECOND: f64 = 500e6;
const SHORT_WAIT: Duration = Duration::from_millis(50);

/// The hashes of large files that this process has written and not yet recorded, by file status.
static WRITTEN: Mutex<BTreeMap<String, Fingerprint>> = Mutex::new(BTreeMap::new());

/// Closes a file that a builder has written in its work folder, and keeps its hash for the result's
/// record.
///
/// A builder may write files in any other way too. Those are read once more to hash them.
pub fn finish_file(file: Staged) -> Result<()> {
    let (target, hash) = (file.target().clone(), file.fingerprint());
    let is_worth_keeping = target.is_local() && file.num_bytes() >= MIN_REMEMBERED_BYTES;
    publish([file])?;
    if is_worth_keeping {
        let status = Status::of(&target)?;
        WRITTEN.lock().unwrap_or_else(PoisonError::into_inner).insert(status.text, hash);
    }
    Ok(())
}

/// Hashes files. If there is a cache, hashes are looked up in it and stored in it.
pub(crate) struct Checksums<'a> {
    cache: Option<&'a Cache>,
    progress: &'a dyn Progress,
    stage: Once,
}

impl<'a> Checksums<'a> {
    pub(crate) fn new(cache: Option<&'a Cache>, progress: &'a dyn Progress) -> Self {
        Self { cache, progress, stage: Once::new() }
    }

    /// The hash of the file as it is now.
    pub(crate) fn of(&self, file: &Location, status: &Status) -> Result<Fingerprint> {
        let written = WRITTEN.lock().unwrap_or_else(PoisonError::into_inner).remove(&status.text);
        if let Some(hash) = written.or_else(|| self.cache?.recall(Method::Whole, file, status)) {
            return Ok(hash);
        } else if status.num_bytes >= MIN_REMEMBERED_BYTES {
            self.stage.call_once(|| self.progress.begin("checking", None, Unit::Bytes));
        }
        let hash = file.open()?.fingerprint(self.progress)?;
        // If the file was written while it was hashed, its status has changed, so the hash that is
        // stored here under the old status is never used.
        self.cache.inspect(|cache| cache.remember(Method::Whole, file, status, hash));
        Ok(hash)
    }

    /// Remembers the hash of a local file that has just been published.
    pub(crate) fn remember(&self, file: &Location, hash: Fingerprint) {
        let (Some(cache), Ok(mut status)) = (self.cache, Status::of(file)) else { return };
        // An edit within the same timestamp tick would not change the status, so the hash can be
        // stored only after that tick. Waiting is often quicker than hashing the file on the next
        // cache hit.
        let hashing = Duration::from_secs_f64(status.num_bytes as f64 / BYTES_PER_SECOND);
        if status.num_bytes >= MIN_REMEMBERED_BYTES && status.settles_in <= hashing.max(SHORT_WAIT)
        {
            thread::sleep(status.settles_in);
            status.settles_in = Duration::ZERO;
            cache.remember(Method::Whole, file, &status, hash);
        }
    }
}
