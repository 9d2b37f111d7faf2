//! The description of one item in a cache, as listing and pruning report it.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Map, Value};
use trainio_store::{Location, Lock, LockMode};

use crate::files::measure;

/// What something in the cache is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ItemKind {
    /// An import, an export or any other result with a key.
    Result,
    /// An index of a dataset.
    Index,
    /// Blocks or a whole file that were read from object storage.
    Objects,
    /// The saved files of a tokenizer that was passed as an in-memory object.
    Tokenizer,
    /// All remembered fingerprints of sources.
    Fingerprints,
    /// The partial output of a build that is running or was killed.
    Unfinished,
}

/// One thing in the cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Item {
    /// What it is.
    pub kind: ItemKind,
    /// The name of its key, or else of its file.
    pub name: String,
    /// Its file or folder.
    pub path: Location,
    /// The size of its files.
    pub num_bytes: u64,
    /// When it was last used, as far as is known, in seconds since 1970.
    pub last_used: u64,
    /// Whether a process is building or using it.
    pub in_use: bool,
    /// The parts of its key.
    pub key: Option<Map<String, Value>>,
    /// Why pruning has spared it, if that is not because it is in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip)]
    pub(crate) place: PathBuf,
    /// The lock files that must all be free before the item is deleted.
    #[serde(skip)]
    pub(crate) locks: Vec<PathBuf>,
    /// For a work folder, the result that it was for.
    #[serde(skip)]
    pub(crate) result: Option<PathBuf>,
}

impl Item {
    pub(crate) fn new(kind: ItemKind, place: PathBuf, locks: impl Into<Vec<PathBuf>>) -> Self {
        let (locks, (num_bytes, written)) = (locks.into(), measure(&place));
        let is_held = |lock: &PathBuf| {
            lock.exists() && matches!(Lock::try_take(lock, LockMode::Alone), Ok(None))
        };
        let path = Location::from(place.as_path());
        Self {
            kind,
            name: path.file_name(),
            path,
            num_bytes,
            last_used: seconds(written),
            in_use: locks.iter().any(is_held),
            key: None,
            reason: None,
            place,
            locks,
            result: None,
        }
    }
}

pub(crate) fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
