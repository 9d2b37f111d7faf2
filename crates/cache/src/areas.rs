//! Finds and deletes the items that trainio wrote in each area (subfolder) of a cache.
//!
//! | Area | How trainio recognises the files that it wrote |
//! |---|---|
//! | Results | The record, whose key gives the folder's name, and the hash of each file |
//! | Indexes | The trailer, which repeats the hash in the name, and the checksum at the end |
//! | Tokenizers | The folder's name, which is the hash of its files |
//! | Fingerprints | The name and the format |
//! | Downloads, uploads and partial files | The name, which holds a hash of what it is a copy of |

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use trainio_core::{Error, Result, Silent};
use trainio_store::cache_area::{BLOCKS, INDEXES, OBJECTS, TOKENIZERS, UPLOADS, private};
use trainio_store::{Fingerprint, Hasher, Location, Versioned, WriterId};

use crate::checksums::Checksums;
use crate::files::{
    LOCK, USERS, is_inner_work_folder, is_scratch, measure, names_in, sibling, walk,
    work_folder_target,
};
use crate::identity::{self, Memo};
use crate::inspect::Recorded;
use crate::item::seconds;
use crate::record::Record;
use crate::{Cache, Item, ItemKind, recover, work};

/// An index ends in the length of its trailer and a checksum.
const INDEX_END_BYTES: u64 = 8 + 16;
const MAX_TRAILER_BYTES: u64 = 64 << 20;

impl Cache {
    pub(crate) fn items(&self) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for (name, place) in children(&self.entries()?, Path::is_dir)? {
            if let Some(result) = work_folder_target(&name).filter(|it| !it.is_empty()) {
                items.push(unfinished(place.with_file_name(result), place));
            } else if !name.starts_with('.') {
                let inside = children(&place, Path::is_dir).unwrap_or_default().into_iter();
                let inside = inside.filter(|(name, _)| is_inner_work_folder(name));
                let mut builds: Vec<_> = inside.map(|it| unfinished(place.clone(), it.1)).collect();
                let entry = entry(&name, place).map(|entry| Item {
                    in_use: entry.in_use || builds.iter().any(|it| it.in_use),
                    num_bytes: entry
                        .num_bytes
                        .saturating_sub(builds.iter().map(|it| it.num_bytes).sum()),
                    ..entry
                });
                items.append(&mut builds);
                items.extend(entry);
            }
        }
        let mapped = mapped_files();
        for (name, place) in children(&self.area(INDEXES)?, Path::is_file)? {
            if target_of_partial(&name).and_then(hash_of_index).is_some() {
                items.push(partial(place));
            } else if hash_of_index(&name).is_some_and(|hash| has_trailer(&place, hash)) {
                let in_use = mapped.contains(&place);
                items.push(Item { in_use, ..Item::new(ItemKind::Index, place, []) });
            }
        }
        for (name, place) in children(&private(self.area(OBJECTS)?), Path::is_file)? {
            let is_copy =
                |name: &str| name.strip_suffix(".whole").is_some_and(Fingerprint::is_spelled);
            if target_of_partial(&name).is_some_and(is_copy) {
                items.push(partial(place));
            } else if name == BLOCKS || is_copy(&name) {
                items.push(Item::new(ItemKind::Objects, place.clone(), [place]));
            }
        }
        for (name, place) in children(&private(self.area(UPLOADS)?), Path::is_file)? {
            if target_of_partial(&name).is_some_and(Fingerprint::is_spelled) {
                items.push(partial(place));
            }
        }
        let tokenizers = children(&self.area(TOKENIZERS)?, Path::is_dir)?.into_iter();
        let tokenizers = tokenizers.filter(|(name, _)| Fingerprint::is_spelled(name));
        items.extend(tokenizers.map(|(_, place)| Item::new(ItemKind::Tokenizer, place, [])));

        let folder = self.area(identity::AREA)?;
        if let memos @ [_, ..] = &memos(&folder)?[..] {
            let num_bytes = memos.iter().map(|it| measure(it).0).sum();
            items.push(Item { num_bytes, ..Item::new(ItemKind::Fingerprints, folder, []) });
        }
        Ok(items)
    }

    /// Deletes an item, or returns the reason why it must stay. The caller holds the item's locks.
    pub(crate) fn delete_if_ours(&self, item: &Item, is_dry_run: bool) -> Result<Option<String>> {
        let changed = || Ok(Some("it has changed since trainio wrote it".to_owned()));
        match item.kind {
            ItemKind::Result => return self.delete_entry(&item.path, is_dry_run),
            ItemKind::Index if !has_checksum(&item.path)? => return changed(),
            ItemKind::Tokenizer if !is_named_after_content(&item.path)? => return changed(),
            _ if is_dry_run => {}
            ItemKind::Fingerprints => {
                memos(&item.place)?.iter().try_for_each(|it| delete_file(it))?;
                let _ = fs::remove_dir(&item.place);
            }
            _ => match &item.result {
                Some(result) => {
                    recover(&result.as_path().into())?;
                    work::clear(&item.place, result)?;
                }
                None => item.path.remove()?,
            },
        }
        Ok(None)
    }

    /// Deletes an entry. If a file in it was added or changed, the whole entry stays, because that
    /// file may depend on the others.
    fn delete_entry(&self, entry: &Location, is_dry_run: bool) -> Result<Option<String>> {
        let (record, checksums) = (&Record::read(entry)?, &Checksums::new(Some(self), &Silent));
        if let Some(name) = (Recorded { result: entry, record, checksums }).first_foreign()? {
            return Ok(Some(format!("`{}` was added or changed", entry.join(name))));
        }
        if let (false, Some(place)) = (is_dry_run, entry.local_path()) {
            work::sweep(place);
            record.names().into_iter().try_for_each(|name| delete_file(&place.join(name)))?;
            for folder in record.folders().into_iter().rev() {
                let _ = fs::remove_dir(place.join(folder));
            }
            let scratch =
                children(place, Path::is_file)?.into_iter().filter(|it| is_scratch(&it.0));
            scratch.map(|it| it.1).try_for_each(|file| delete_file(&file))?;
            // The record is deleted last, so that files left by a kill are still known to be
            // trainio's.
            Record::location(entry, true).remove()?;
            let _ = fs::remove_dir(place);
        }
        Ok(None)
    }
}

/// The entry at `place`, if the cache put it there.
fn entry(name: &str, place: PathBuf) -> Option<Item> {
    let location = Location::from(place.as_path());
    let Record { key, .. } = recover(&location).and_then(|()| Record::read(&location)).ok()?;
    (name.split('.').next()? == key.entry_name()).then_some(())?;
    let locks = [LOCK, USERS].map(|role| sibling(&place, role));
    let last_held = seconds(measure(&locks[1]).1);
    let item = Item::new(ItemKind::Result, place, locks);
    Some(Item {
        name: key.name().into(),
        key: Some(key.parts().clone()),
        last_used: item.last_used.max(last_held),
        ..item
    })
}

fn unfinished(result: PathBuf, work: PathBuf) -> Item {
    let item = Item::new(ItemKind::Unfinished, work, [sibling(&result, LOCK)]);
    Item {
        name: Location::from(result.as_path()).file_name(),
        in_use: item.in_use || !work::is_abandoned(&item.place),
        result: Some(result),
        ..item
    }
}

/// The files or the folders in `folder`, each with its name. trainio puts no links there.
fn children(folder: &Path, is_wanted: fn(&Path) -> bool) -> Result<Vec<(String, PathBuf)>> {
    let places = names_in(&folder.into())?.into_iter().map(|name| (folder.join(&name), name));
    let places = places.filter(|(place, _)| !place.is_symlink() && is_wanted(place));
    Ok(places.map(|(place, name)| (name, place)).collect())
}

fn delete_file(path: &Path) -> Result<()> {
    Location::from(path).remove_file()
}

/// Extracts `NAME` from the name of a partial file, `.WRITER.NAME.partial`, or of its lock,
/// `.NAME.partial`.
fn target_of_partial(name: &str) -> Option<&str> {
    let name = name.strip_prefix('.')?.strip_suffix(".partial")?;
    let own = name.split_once('.').filter(|(writer, _)| WriterId::parse(writer).is_some());
    Some(own.map_or(name, |(_, target)| target))
}

/// The item for a partial file or its lock file. A writer with many files closes them, which
/// releases their locks, so this also checks whether the writer is still running.
fn partial(place: PathBuf) -> Item {
    const MAX_LOCK_BYTES: u64 = 1 << 20;
    let item = Item::new(ItemKind::Unfinished, place.clone(), [place]);
    let in_name = item.name.split('.').nth(1).and_then(WriterId::parse);
    let in_lock = || {
        let text = (item.num_bytes <= MAX_LOCK_BYTES).then(|| fs::read_to_string(&item.place));
        text?.ok()?.lines().rev().find_map(WriterId::parse)
    };
    let is_written = in_name.or_else(in_lock).is_some_and(|it| !work::has_ended(it, &item.place));
    Item { in_use: item.in_use || is_written, ..item }
}

/// The hash in `KIND-vN-HASH.index`.
fn hash_of_index(name: &str) -> Option<&str> {
    let (start, hash) = name.strip_suffix(".index")?.rsplit_once('-')?;
    start.rsplit_once("-v")?.1.parse::<u32>().ok()?;
    Fingerprint::is_spelled(hash).then_some(hash)
}

fn has_trailer(index: &Path, hash: &str) -> bool {
    let trailer = || {
        let file = Location::from(index).open().ok()?;
        let end = file.num_bytes().checked_sub(INDEX_END_BYTES)?;
        let length = u64::from_le_bytes(file.read_range(end..end + 8).ok()?.try_into().ok()?);
        let start = end.checked_sub(length).filter(|_| length <= MAX_TRAILER_BYTES)?;
        serde_json::from_slice::<Value>(&file.read_range(start..end).ok()?).ok()
    };
    trailer().is_some_and(|it| it["format"] == "trainio.index" && it["built_from"] == hash)
}

fn has_checksum(index: &Location) -> Result<bool> {
    let (file, mut hasher) = (index.open()?, Hasher::new());
    let end = file.num_bytes().saturating_sub(16);
    let mut content = std::io::BufReader::with_capacity(256 << 10, file.reader(0..end));
    std::io::copy(&mut content, &mut hasher).map_err(|cause| Error::io("read", index, cause))?;
    Ok(file.read_range(end..file.num_bytes())? == hasher.finish().0.to_le_bytes())
}

fn is_named_after_content(tokenizer: &Location) -> Result<bool> {
    const MAX_FILE_BYTES: u64 = 512 << 20;
    let (mut hasher, is_odd) = (Hasher::new(), std::cell::Cell::new(false));
    let is_plain = |it: &Location| {
        let is_link = it.local_path().is_some_and(Path::is_symlink);
        let is_plain = !is_link && !it.is_stream() && !it.list().is_ok_and(|it| it.is_empty());
        is_odd.set(is_odd.get() || !is_plain);
        is_plain
    };
    for (name, file) in walk(tokenizer, &is_plain)? {
        if file.open()?.num_bytes() > MAX_FILE_BYTES {
            return Ok(false);
        }
        let content = file.read()?;
        hasher.update(format!("{name}\0{}\0", content.len()).as_bytes());
        hasher.update(&content);
    }
    Ok(!is_odd.get() && hasher.finish().to_string() == tokenizer.file_name())
}

fn memos(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_memo = |(name, place): &(String, PathBuf)| {
        name.strip_suffix(".json").is_some_and(Fingerprint::is_spelled)
            && fs::read(place).is_ok_and(|text| Memo::from_json(&text).is_ok())
    };
    Ok(children(folder, Path::is_file)?.into_iter().filter(is_memo).map(|it| it.1).collect())
}

/// The index files that processes on this machine have memory-mapped, if `/proc` shows them. An
/// index that is missed here and deleted stays readable to those processes.
fn mapped_files() -> HashSet<PathBuf> {
    let mut files = HashSet::new();
    for (_, process) in children(Path::new("/proc"), Path::is_dir).unwrap_or_default() {
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        let indexes = maps.lines().filter(|line| line.ends_with(".index"));
        files.extend(indexes.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))));
    }
    files
}
