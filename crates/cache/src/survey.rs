//! What a cache holds, and freeing its space.
//!
//! Only trainio's own areas are looked at, so a cache may share its folder with other things.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Map, Value};
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::cache_area::{INDEXES, OBJECTS, TOKENIZERS, UPLOADS};
use trainio_store::{Location, Lock, LockMode};

use crate::files::{LOCK, USERS, WORK, sibling};
use crate::record::Record;
use crate::{Cache, identity};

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
    #[serde(skip)]
    place: PathBuf,
    /// The lock files that must all be free.
    #[serde(skip)]
    locks: Vec<PathBuf>,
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
    /// Those that it would have deleted, had they not been in use.
    pub spared: Vec<Item>,
    /// The size of the deleted ones.
    pub num_bytes_freed: u64,
    /// The size of all others.
    pub num_bytes_left: u64,
}

impl Cache {
    /// Everything in the cache, the longest unused first.
    pub fn list(&self) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for place in children(&self.entries()?)? {
            let name = file_name(&place);
            let built = name.strip_prefix('.').and_then(|it| it.strip_suffix(&format!(".{WORK}")));
            if let Some(built) = built {
                let lock = sibling(&place.with_file_name(built), LOCK);
                items
                    .push(Item { name: built.into(), ..item(ItemKind::Unfinished, place, [lock]) });
            } else if !name.starts_with('.') {
                let locks = [LOCK, USERS].map(|role| sibling(&place, role));
                let mut entry = item(ItemKind::Result, place, locks);
                entry.last_used = entry.last_used.max(measure(&entry.locks[1]).1);
                if let Ok(Record { key, .. }) = Record::read(&entry.path) {
                    (entry.name, entry.key) = (key.name().into(), Some(key.parts().clone()));
                }
                items.push(entry);
            }
        }
        let mapped = mapped_files();
        for place in children(&self.area(INDEXES)?)? {
            if file_name(&place).ends_with(".index.partial") {
                // A staged file is its own lock.
                items.push(item(ItemKind::Unfinished, place.clone(), [place]));
            } else if file_name(&place).ends_with(".index") {
                items.push(Item {
                    in_use: mapped.contains(&place),
                    ..item(ItemKind::Index, place, [])
                });
            }
        }
        for (area, kind) in [(OBJECTS, ItemKind::Objects), (UPLOADS, ItemKind::Unfinished)] {
            let files = children(&self.area(area)?)?.into_iter().filter(|place| place.is_file());
            items.extend(files.map(|place| item(kind, place.clone(), [place])));
        }
        for place in children(&self.area(TOKENIZERS)?)? {
            items.push(item(ItemKind::Tokenizer, place, []));
        }
        let memos = Some(self.area(identity::AREA)?).filter(|it| it.exists());
        items.extend(memos.map(|place| item(ItemKind::Fingerprints, place, [])));
        items.sort_by(|a, b| (a.last_used, &a.path).cmp(&(b.last_used, &b.path)));
        Ok(items)
    }

    /// Deletes items that are not in use. Lock files stay, and are empty.
    pub fn prune(&self, options: &PruneOptions) -> Result<Pruned> {
        let items = self.list()?;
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
            let is_waste = item.kind == ItemKind::Unfinished && item.place.is_dir();
            if !(is_named && (is_old && is_too_much || is_waste)) {
                continue;
            } else if item.in_use || !(options.dry_run || remove(&item)?) {
                pruned.spared.push(Item { in_use: true, ..item });
                continue;
            }
            pruned.num_bytes_freed += item.num_bytes;
            pruned.num_bytes_left -= item.num_bytes;
            pruned.removed.push(item);
        }
        Ok(pruned)
    }
}

fn item(kind: ItemKind, place: PathBuf, locks: impl Into<Vec<PathBuf>>) -> Item {
    let (locks, (num_bytes, last_used)) = (locks.into(), measure(&place));
    let is_held =
        |lock: &PathBuf| lock.exists() && matches!(Lock::try_take(lock, LockMode::Alone), Ok(None));
    let (name, path, in_use) =
        (file_name(&place), place.as_path().into(), locks.iter().any(is_held));
    Item { kind, name, path, num_bytes, last_used, in_use, key: None, place, locks }
}

/// Deletes the item under its locks. False if one of them has been taken since the listing.
fn remove(item: &Item) -> Result<bool> {
    let mut held = Vec::new();
    for path in &item.locks {
        let Some(lock) = Lock::try_take(path, LockMode::Alone)?.filter(|it| it.is_on(path)) else {
            return Ok(false);
        };
        held.push(lock);
    }
    if item.kind == ItemKind::Result && !item.place.is_symlink() {
        // Without its record, what a kill leaves of the entry is no result.
        Record::location(&item.path, item.path.is_folder()).remove()?;
    }
    item.path.remove().map(|()| true)
}

fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let entries = fs::read_dir(folder).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    entries.map_err(|cause| Error::io("list", folder.display(), cause))
}

fn file_name(path: &Path) -> String {
    Location::from(path).file_name()
}

/// The size of all files at `path`, and the last time that one was written. Links are not followed.
fn measure(path: &Path) -> (u64, u64) {
    let Ok(status) = path.symlink_metadata() else { return (0, 0) };
    let written = status.modified().map_or(0, seconds);
    if !status.is_dir() {
        // The file of blocks has holes.
        return (status.len().min(status.blocks() * 512), written);
    }
    let inside = children(path).unwrap_or_default();
    inside.iter().map(|it| measure(it)).fold((0, written), |a, b| (a.0 + b.0, a.1.max(b.1)))
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// The indexes that this machine's processes have mapped, where the system tells. One that is
/// deleted all the same stays readable to them.
fn mapped_files() -> HashSet<PathBuf> {
    let mut files = HashSet::new();
    for process in children(Path::new("/proc")).unwrap_or_default() {
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        let indexes = maps.lines().filter(|line| line.ends_with(".index"));
        files.extend(indexes.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))));
    }
    files
}
