//! Lists and prunes a cache.
//!
//! A cache may share its folder with the user's own files. [`areas`](crate::areas) decides what is
//! trainio's, and nothing else is listed or deleted.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Lock, LockMode};

use crate::Cache;
use crate::item::{Item, ItemKind, seconds};

/// Which items [`Cache::prune`] deletes. By default, all that are not in use.
#[derive(Clone, Debug, Default)]
pub struct PruneOptions {
    /// Deletes only items with one of these names or paths.
    pub names: Vec<String>,
    /// Deletes only items that have not been used for this long.
    pub older_than: Option<Duration>,
    /// Deletes only enough items to bring the cache down to this size, least recently used first.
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
    /// Everything in the cache, least recently used first.
    pub fn list(&self) -> Result<Vec<Item>> {
        let mut items = self.items()?;
        items.sort_by(|a, b| (a.last_used, &a.path).cmp(&(b.last_used, &b.path)));
        Ok(items)
    }

    /// Deletes items that are not in use, and are as trainio wrote them. Empty lock files stay.
    pub fn prune(&self, options: &PruneOptions) -> Result<Pruned> {
        let mut items = self.list()?;
        // The stored fingerprints are deleted last, because they speed up checking the other items.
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
            // The work folder of a killed build is of no use, so it is deleted whatever the age and
            // size limits are. A partial upload follows the limits, because a later run may resume
            // it.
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
            // An item that cannot be read or deleted, such as another user's, does not stop the
            // rest.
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

/// Takes the item's locks. Returns `None` if another process has taken one since the listing.
fn take_locks(item: &Item, is_dry_run: bool) -> Result<Option<Vec<Lock>>> {
    let take =
        |path: &PathBuf| Ok(Lock::try_take(path, LockMode::Alone)?.filter(|it| it.is_on(path)));
    item.locks.iter().filter(|_| !is_dry_run).map(take).collect()
}
