//! A folder of results, each named after its key.

use std::path::{Path, PathBuf};

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Lock, LockMode, Waiting, cache_folder};

use crate::files::{USERS, resolved, sibling};
use crate::record::{Found, Record, look};
use crate::{Build, Claim, Entry, Key, Options};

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
        Ok(self.entries()?.join(key.entry_name()).into())
    }

    /// Whether the result for `key` is there and whole.
    pub fn contains(&self, key: &Key) -> Result<bool> {
        Ok(matches!(look(&self.location(key)?, key)?, Found::Whole(_)))
    }

    /// The result for `key`. If it is missing or damaged, `build` fills an empty folder with it,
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
        let place = self.entries()?.join(key.entry_name());
        let entry = Location::from(place.as_path());
        // Taken before the look, so that a prune comes wholly before it or not at all.
        let in_use = entry.parent().create_folder().and_then(|()| {
            let users = sibling(&place, USERS);
            Lock::take(
                &users,
                LockMode::Shared,
                &mut Waiting::new(&place.display(), options.lock_timeout, progress),
            )
        });
        in_use.iter().for_each(Lock::touch);
        let hit = |report, in_use| Ok(Claim::Done(Entry { in_use, ..Entry::hit(&entry, report) }));
        if let (false, Found::Whole(report)) = (options.overwrite, look(&entry, key)?) {
            // A cache that this user cannot write to still serves what it has.
            return hit(report, in_use.ok());
        }
        let in_use = Some(in_use.map_err(with_remedy)?);
        let is_inside = |source: &&Location| {
            source
                .local_path()
                .is_some_and(|it| resolved(it).is_ok_and(|it| it.starts_with(&place)))
        };
        if let Some(source) = options.sources.iter().find(is_inside) {
            return Err(Error::usage(format!(
                "building `{entry}` would replace its source `{source}`"
            )));
        }
        let mut turn =
            Build::begin(&entry, place.clone(), options, progress).map_err(with_remedy)?;
        turn.miss = Some(match look(&entry, key)? {
            Found::Whole(report) if !options.overwrite => return hit(report, in_use),
            Found::Whole(_) => "overwrite was asked for".into(),
            Found::Other(how) => format!("the entry was damaged: {how}"),
            Found::Nothing => explain_miss(&entry.parent(), key),
        });
        turn.in_use = in_use;
        turn.aside().create_folder()?;
        Ok(Claim::Build(turn))
    }

    /// Marks the entry that holds `path` as in use, if one does.
    pub fn hold(&self, path: &Location, progress: &dyn Progress) -> Result<Option<Entry>> {
        let (entries, Some(path)) = (self.entries()?, path.local_path()) else { return Ok(None) };
        let path = resolved(path)?;
        let Some(place) = path.ancestors().find(|it| it.parent() == Some(&entries)) else {
            return Ok(None);
        };
        let (users, timeout) = (sibling(place, USERS), Options::default().lock_timeout);
        let in_use = Lock::take(
            &users,
            LockMode::Shared,
            &mut Waiting::new(&place.display(), timeout, progress),
        )
        .ok();
        in_use.iter().for_each(Lock::touch);
        let entry = Location::from(place);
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
