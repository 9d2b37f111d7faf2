//! Looks up and builds the entries of a cache. Each entry is a folder named after its key.
//!
//! If someone has changed an entry's files, trainio neither serves nor deletes it. It stays as it
//! is, and the result is built again beside it, as `NAME.2`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::{Location, Lock, LockMode, Once, Waiting, find_or_claim};

use crate::checksums::Checksums;
use crate::files::{USERS, resolved, sibling};
use crate::lookup::{Found, look};
use crate::record::Record;
use crate::{Build, BuildOptions, Cache, CacheClaim, Entry, Key, recover};

impl Cache {
    /// Where the result for `key` is, or will be.
    pub fn location(&self, key: &Key) -> Result<Location> {
        self.find(key).map(|(entry, _)| entry)
    }

    /// Whether the cache has a complete, unchanged result for `key`.
    pub fn contains(&self, key: &Key) -> Result<bool> {
        Ok(matches!(self.find(key)?.1, Found::Whole(_)))
    }

    fn find(&self, key: &Key) -> Result<(Location, Found)> {
        let (checksums, mut number) = (&Checksums::new(Some(self), &Silent), 1);
        loop {
            let entry = Location::from(self.place(key, number)?);
            match look(&entry, key, checksums)? {
                Found::Other(_) => number += 1,
                found => return Ok((entry, found)),
            }
        }
    }

    /// The path of a candidate entry for `key`: `NAME` for number 1, then `NAME.2` and so on.
    fn place(&self, key: &Key, number: u32) -> Result<PathBuf> {
        let suffix = if number == 1 { String::new() } else { format!(".{number}") };
        Ok(self.entries()?.join(key.entry_name() + &suffix))
    }

    /// The result for `key`. If it is missing or changed, `build` fills an empty folder with it,
    /// and returns a report that every later hit returns too.
    pub fn get_or_build(
        &self,
        key: &Key,
        options: &BuildOptions,
        progress: &dyn Progress,
        build: impl FnOnce(&Location) -> Result<Value>,
    ) -> Result<Entry> {
        match self.claim(key, options, progress)? {
            CacheClaim::Done(entry) => Ok(entry),
            CacheClaim::Build(turn) => {
                build(&turn.aside()).and_then(|report| turn.finish(key, report, progress))
            }
        }
    }

    /// The first half of [`Cache::get_or_build`], for a caller that cannot use a closure.
    pub fn claim(
        &self,
        key: &Key,
        options: &BuildOptions,
        progress: &dyn Progress,
    ) -> Result<CacheClaim> {
        let (checksums, mut number) = (&Checksums::new(Some(self), progress), 0);
        let mut passed_over = None;
        loop {
            number += 1;
            let place = self.place(key, number)?;
            let entry = Location::from(place.as_path());
            // Taken before the look, so that a prune comes wholly before it or not at all.
            let in_use = mark_in_use(&place, options.lock_timeout, progress)?;
            let claim = || {
                Build::begin(&entry, place.clone(), options, Some(self.clone()), progress)
                    .map_err(with_remedy)
            };
            // This finds either the result's report, or how the entry has been changed.
            let find = |lock: Option<&mut Build>| {
                let Some(lock) = lock else {
                    let found =
                        (!options.overwrite).then(|| look(&entry, key, checksums)).transpose()?;
                    return Ok(if let Some(Found::Whole(report)) = found {
                        Some(Ok(report))
                    } else {
                        None
                    });
                };
                lock.miss = Some(match look(&entry, key, checksums)? {
                    Found::Trained(refusal) => return Err(refusal),
                    Found::Nothing => {
                        passed_over.take().unwrap_or_else(|| explain_miss(&entry.parent(), key))
                    }
                    Found::Other(how) => return Ok(Some(Err(how))),
                    _ if options.overwrite => "overwrite was asked for".into(),
                    Found::Whole(report) => return Ok(Some(Ok(report))),
                    Found::Incomplete(how) => format!("the entry was incomplete: {how}"),
                });
                Ok(None)
            };
            let mut turn = match find_or_claim(claim, find)? {
                Once::Found(Ok(report), _) => {
                    return Ok(CacheClaim::Done(Entry { in_use, ..Entry::hit(&entry, report) }));
                }
                Once::Found(Err(how), _) => {
                    passed_over =
                        Some(format!("`{entry}` has been changed, and is left as it is: {how}"));
                    continue;
                }
                Once::Claimed(build) => build,
            };
            let is_inside = |path: &Path| resolved(path).is_ok_and(|it| it.starts_with(&place));
            if let Some(source) =
                options.sources.iter().find(|it| it.local_path().is_some_and(is_inside))
            {
                return Err(Error::usage(format!(
                    "building `{entry}` would replace its source `{source}`"
                )));
            }
            turn.in_use = in_use;
            let turn = turn.start(progress).map_err(with_remedy)?;
            turn.aside().create_folder()?;
            return Ok(CacheClaim::Build(turn.into()));
        }
    }

    /// Prepares `path` for reading. If a job was killed while replacing it, that replacement is
    /// finished or undone. If `path` is inside a cache entry, the entry is marked as in use.
    pub fn hold(&self, path: &Location, progress: &dyn Progress) -> Result<Option<Entry>> {
        recover(path)?;
        let (entries, Some(path)) = (self.entries()?, path.local_path()) else { return Ok(None) };
        let path = resolved(path)?;
        let Some(place) = path.ancestors().find(|it| it.parent() == Some(&entries)) else {
            return Ok(None);
        };
        let in_use = mark_in_use(place, BuildOptions::default().lock_timeout, progress)?;
        let entry = Location::from(place);
        recover(&entry)?;
        let record = Record::read(&entry).ok();
        Ok(record.map(|record| Entry { in_use, ..Entry::hit(&entry, record.report) }))
    }
}

/// Takes the shared lock that stops pruning from deleting an entry. Returns `None` if this user
/// cannot write to the cache, so that a read-only cache still serves its entries.
fn mark_in_use(place: &Path, timeout: Duration, progress: &dyn Progress) -> Result<Option<Lock>> {
    let lock = Location::from(place).parent().create_folder().and_then(|()| {
        let name = place.display();
        Lock::take(
            &sibling(place, USERS),
            LockMode::Shared,
            &mut Waiting::new(&name, timeout, progress),
        )
    });
    match lock.inspect(Lock::touch) {
        Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
        lock => Ok(lock.ok()),
    }
}

/// Explains a cache miss by how `key` differs from the most similar key with the same name.
fn explain_miss(entries: &Location, key: &Key) -> String {
    let slug = key.slug();
    let entries = entries.list().unwrap_or_default();
    let records = entries.iter().filter(|it| it.file_name().starts_with(&slug));
    let records = records.filter_map(|entry| Record::read(entry).ok());
    let changes =
        records.filter(|it| it.key.name() == key.name()).map(|it| key.changes_from(&it.key));
    match changes.filter(|it| !it.is_empty()).min_by_key(Vec::len) {
        Some(changes) => changes.join("; "),
        None => format!("the cache has no entry named `{}`", key.name()),
    }
}

fn with_remedy(error: Error) -> Error {
    if error.hint().is_some() || error.kind() == ErrorKind::Cancelled {
        return error;
    }
    error.with_hint("set TRAINIO_CACHE to a folder that you can write to")
}
