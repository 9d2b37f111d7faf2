//! A folder of results, each named after its key.
//!
//! An entry whose files someone has changed is no longer the result, and is not trainio's to
//! delete. It stays as it is, and the result is built again beside it, as `NAME.2`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::{Location, Lock, LockMode, Waiting, cache_folder};

use crate::checksums::Checksums;
use crate::files::{USERS, resolved, sibling};
use crate::inspect::{Found, look};
use crate::record::Record;
use crate::{Build, Claim, Entry, Key, Options, recover};

/// A local folder that keeps results by key. Every result in it is a folder.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Location,
}

impl Cache {
    /// The cache in `TRAINIO_CACHE`, else in the platform's cache folder.
    pub fn standard() -> Result<Self> {
        cache_folder().map(Self::at)
    }

    /// The cache in `folder`, which is made when it is first written to.
    pub fn at(folder: Location) -> Self {
        Self { folder }
    }

    /// The cache's folder.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Where the result for `key` is, or will be.
    pub fn location(&self, key: &Key) -> Result<Location> {
        self.find(key).map(|(entry, _)| entry)
    }

    /// Whether the result for `key` is there and whole.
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

    /// The first, second or a later place for the result of `key`.
    fn place(&self, key: &Key, number: u32) -> Result<PathBuf> {
        let suffix = if number == 1 { String::new() } else { format!(".{number}") };
        Ok(self.entries()?.join(key.entry_name() + &suffix))
    }

    /// The result for `key`. If it is missing or changed, `build` fills an empty folder with it,
    /// and returns a report that every later hit returns too.
    pub fn get_or_build(
        &self,
        key: &Key,
        options: &Options,
        progress: &dyn Progress,
        build: impl FnOnce(&Location) -> Result<Value>,
    ) -> Result<Entry> {
        match self.claim(key, options, progress)? {
            Claim::Done(entry) => Ok(entry),
            Claim::Build(turn) => {
                build(&turn.aside()).and_then(|report| turn.finish(key, report, progress))
            }
        }
    }

    /// The first half of [`Cache::get_or_build`], for a caller that cannot use a closure.
    pub fn claim(&self, key: &Key, options: &Options, progress: &dyn Progress) -> Result<Claim> {
        let (checksums, mut number) = (&Checksums::new(Some(self), progress), 0);
        let mut passed_over = None;
        loop {
            number += 1;
            let place = self.place(key, number)?;
            let entry = Location::from(place.as_path());
            // Taken before the look, so that a prune comes wholly before it or not at all.
            let in_use = mark_in_use(&place, options.lock_timeout, progress)?;
            let hit =
                |report, in_use| Ok(Claim::Done(Entry { in_use, ..Entry::hit(&entry, report) }));
            if !options.overwrite
                && let Found::Whole(report) = look(&entry, key, checksums)?
            {
                return hit(report, in_use);
            }
            let turn = Build::begin(&entry, place.clone(), options, Some(self.clone()), progress);
            let mut turn = turn.map_err(with_remedy)?;
            turn.miss = Some(match look(&entry, key, checksums)? {
                Found::Trained(refusal) => return Err(refusal),
                Found::Nothing => passed_over.unwrap_or_else(|| explain_miss(&entry.parent(), key)),
                Found::Other(how) => {
                    passed_over =
                        Some(format!("`{entry}` has been changed, and is left as it is: {how}"));
                    continue;
                }
                _ if options.overwrite => "overwrite was asked for".into(),
                Found::Whole(report) => return hit(report, in_use),
                Found::Incomplete(how) => format!("the entry was incomplete: {how}"),
            });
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
            return Ok(Claim::Build(turn.into()));
        }
    }

    /// Prepares `path` for reading: finishes or undoes a replacement of it that was killed, and marks
    /// the entry that holds it as in use, if one does.
    pub fn hold(&self, path: &Location, progress: &dyn Progress) -> Result<Option<Entry>> {
        recover(path)?;
        let (entries, Some(path)) = (self.entries()?, path.local_path()) else { return Ok(None) };
        let path = resolved(path)?;
        let Some(place) = path.ancestors().find(|it| it.parent() == Some(&entries)) else {
            return Ok(None);
        };
        let in_use = mark_in_use(place, Options::default().lock_timeout, progress)?;
        let entry = Location::from(place);
        recover(&entry)?;
        let record = Record::read(&entry).ok();
        Ok(record.map(|record| Entry { in_use, ..Entry::hit(&entry, record.report) }))
    }

    pub(crate) fn entries(&self) -> Result<PathBuf> {
        self.area("results-v1")
    }

    pub(crate) fn area(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.folder.local_path().ok_or_else(|| {
            Error::usage(format!("a cache needs a local folder, and `{}` is none", self.folder))
        })?;
        resolved(&folder.join(name))
    }
}

/// The lock that makes pruning spare an entry. A cache that this user cannot write to gives none,
/// and still serves what it has.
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

/// What sets `key` apart from the nearest entry of its name.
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
