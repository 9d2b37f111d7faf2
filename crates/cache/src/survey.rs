//! What a cache holds, and freeing its space.
//!
//! A cache may share its folder with the user's own files. [`areas`](crate::areas) decides what is
//! trainio's, and nothing else is listed or deleted.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Map, Value};
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Location, Lock, LockMode};

use crate::Cache;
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
    /// A tokenizer that was given as an object.
    Tokenizer,
    /// All remembered fingerprints of sources.
    Fingerprints,
    /// What a build has written so far, or had when it was killed.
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
    /// The lock files that must all be free.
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

/// Which items [`Cache::prune`] deletes. By default, all that are not in use.
#[derive(Clone, Debug, Default)]
pub struct PruneOptions {
    /// Only those with one of these names or paths.
    pub names: Vec<String>,
    /// Only those not used for this long.
    pub older_than: Option<Duration>,
    /// Only as many as bring the cache down to this size, the longest unused first.
    pub max_bytes: Option<u64>,
    /// Reports, but deletes nothing.
    pub dry_run: bool,
}

/// What [`Cache::prune`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The items that it deleted.
    pub removed: Vec<Item>,
    /// Those that it left, because they are in use or hold something that is not trainio's.
    pub spared: Vec<Item>,
    /// The size of the deleted ones.
    pub num_bytes_freed: u64,
    /// The size of all others.
    pub num_bytes_left: u64,
}

impl Cache {
    /// Everything in the cache, the longest unused first.
    pub fn list(&self) -> Result<Vec<Item>> {
        let mut items = self.items()?;
        items.sort_by(|a, b| (a.last_used, &a.path).cmp(&(b.last_used, &b.path)));
        Ok(items)
    }

    /// Deletes items that are not in use, and are as trainio wrote them. Empty lock files stay.
    pub fn prune(&self, options: &PruneOptions) -> Result<Pruned> {
        let mut items = self.list()?;
        // The remembered hashes speed up checking the others.
        items.sort_by_key(|item| item.kind == ItemKind::Fingerprints);
        let has_name =
            |item: &Item, name: &String| item.name == *name || item.path.to_string() == *name;
        let is_unknown = |name: &&String| !items.iter().any(|item| has_name(item, name));
        if let Some(name) = options.names.iter().find(is_unknown) {
            let known = names(items.iter().map(|item| &item.name));
            let message = format!("the cache has nothing named `{name}`; it has {known}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let num_bytes_left = items.iter().map(|item| item.num_bytes).sum();
        let mut pruned = Pruned { num_bytes_left, ..Pruned::default() };
        let now = seconds(SystemTime::now());
        for item in items {
            let is_named =
                options.names.is_empty() || options.names.iter().any(|it| has_name(&item, it));
            let is_old = options
                .older_than
                .is_none_or(|age| now.saturating_sub(item.last_used) >= age.as_secs());
            let is_too_much = options.max_bytes.is_none_or(|max| pruned.num_bytes_left > max);
            // No later run can use what a killed build has left, but one may continue an upload.
            let is_waste = item.result.is_some();
            if !(is_named && (is_old && is_too_much || is_waste)) {
                continue;
            }
            let held = if item.in_use { Ok(None) } else { take_locks(&item, options.dry_run) };
            let reason = match held {
                Ok(None) => {
                    pruned.spared.push(Item { in_use: true, ..item });
                    continue;
                }
                Ok(Some(_locks)) => self.delete_if_ours(&item, options.dry_run),
                Err(error) => Err(error),
            };
            // An item that cannot be read or deleted, such as a colleague's, does not stop the rest.
            let reason = reason.or_else(|error| match error.kind() {
                ErrorKind::Cancelled => Err(error),
                _ => Ok(Some(error.message().into())),
            })?;
            if reason.is_some() {
                pruned.spared.push(Item { reason, ..item });
                continue;
            }
            pruned.num_bytes_freed += item.num_bytes;
            pruned.num_bytes_left -= item.num_bytes;
            pruned.removed.push(item);
        }
        Ok(pruned)
    }
}

/// The item's locks. `None` if one of them has been taken since the listing.
fn take_locks(item: &Item, is_dry_run: bool) -> Result<Option<Vec<Lock>>> {
    let take =
        |path: &PathBuf| Ok(Lock::try_take(path, LockMode::Alone)?.filter(|it| it.is_on(path)));
    item.locks.iter().filter(|_| !is_dry_run).map(take).collect()
}

pub(crate) fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
