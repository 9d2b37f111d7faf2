//! One caller's turn at a result: lock, build aside, sync, rename.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use trainio_core::{Error, Progress, Result, Unit};
use trainio_store::{LOCK_TIMEOUT, Location, Lock, LockMode, Staged, Waiting, publish};

use crate::Key;
use crate::files::{self, LOCK, WORK, sibling};
use crate::record::{Record, file_of};

/// How a result is obtained.
#[derive(Clone, Debug)]
pub struct Options {
    /// Builds again, and replaces what is there once the new result is whole.
    pub overwrite: bool,
    /// What the builder reads. An output that holds any of it is never replaced.
    pub sources: Vec<Location>,
    /// How long to wait for another caller that is building the same result.
    pub lock_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { overwrite: false, sources: Vec::new(), lock_timeout: LOCK_TIMEOUT }
    }
}

/// A finished result. While this value lives, pruning spares it.
#[derive(Debug, Serialize)]
pub struct Entry {
    /// The file or folder.
    pub path: Location,
    /// Whether it was there already.
    pub cached: bool,
    /// Why it had to be built. `None` for a hit, and for an output where there was nothing.
    pub miss: Option<String>,
    /// What its builder returned.
    pub report: Value,
    #[serde(skip)]
    #[expect(dead_code, reason = "it is held for its lock")]
    pub(crate) in_use: Option<Lock>,
}

impl Entry {
    pub(crate) fn hit(path: &Location, report: Value) -> Self {
        Self { path: path.clone(), cached: true, miss: None, report, in_use: None }
    }
}

/// A result that is there, or the turn to build it.
pub enum Claim {
    /// There is nothing to do.
    Done(Entry),
    /// The caller builds it, while every other caller waits.
    Build(Build),
}

/// The turn to build a result. Dropping it deletes what was written and leaves the old result.
pub struct Build {
    /// The result's name as the caller gave it.
    output: Location,
    /// That name with links followed. For an output in object storage, a local stand-in.
    place: PathBuf,
    pub(crate) miss: Option<String>,
    pub(crate) in_use: Option<Lock>,
    /// In object storage, what keeps other machines away. It is never published.
    _lease: Option<Staged>,
    lock: Lock,
}

impl Build {
    pub(crate) fn begin(
        output: &Location,
        place: PathBuf,
        options: &Options,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Location::from(place.as_path()).parent().create_folder()?;
        let lock = sibling(&place, LOCK);
        let lock = Lock::take(
            &lock,
            LockMode::Alone,
            &mut Waiting::new(&place.display(), options.lock_timeout, progress),
        )?;
        let lease =
            || Staged::create_with_progress(&output.with_suffix(&format!(".{LOCK}")), progress);
        let _lease = (!output.is_local()).then(lease).transpose()?;
        let build = Self { output: output.clone(), place, miss: None, in_use: None, _lease, lock };
        clear_work(&build.place)?;
        build.aside().parent().create_folder()?;
        Ok(build)
    }

    /// Where to write the result: a local name that is free and ends like the result's own.
    pub fn aside(&self) -> Location {
        let name = self.place.file_name().unwrap_or_default();
        sibling(&self.place, WORK).join("new").join(name).into()
    }

    /// Why the result has to be built.
    pub fn miss(&self) -> Option<&str> {
        self.miss.as_deref()
    }

    /// Publishes the file or folder at [`Build::aside`] as the result for `key`.
    pub fn finish(mut self, key: &Key, report: Value, progress: &dyn Progress) -> Result<Entry> {
        let aside = self.aside();
        if !aside.exists() {
            let message = format!("nothing was written for `{}`", self.output);
            return Err(Error::usage(message).with_hint("write a file or folder at the given path"));
        }
        let record = Record::describe(&aside, key.clone(), report)?;
        match self.output.is_local() {
            true => self.rename(&record)?,
            false => self.upload(&record, progress)?,
        }
        let (path, miss, in_use) = (self.output.clone(), self.miss.take(), self.in_use.take());
        Ok(Entry { path, cached: false, miss, report: record.report, in_use })
    }

    fn rename(&self, record: &Record) -> Result<()> {
        let (aside, place) = (self.aside(), Location::from(self.place.as_path()));
        let (work, beside) = (sibling(&self.place, WORK), Record::location(&place, false));
        files::sync(&work)?;
        let record_of_file = match aside.is_folder() {
            true => publish([record.stage(&Record::location(&aside, true))?]).map(|()| None)?,
            false => Some(record.stage(&beside)?),
        };
        // The record of an old file must at no time vouch for the new one.
        beside.remove()?;
        aside.publish_folder(&place, &work.join("previous").into())?;
        publish(record_of_file)
    }

    /// Object storage has no rename, so the record comes last and the small markers just before.
    fn upload(&self, record: &Record, progress: &dyn Progress) -> Result<()> {
        let aside = self.aside();
        let before = match self.output.try_is_folder()? {
            true => files::walk(&self.output, &|_| true)?,
            false => Vec::new(),
        };
        let mut by_size: Vec<_> = record.files.iter().collect();
        by_size.sort_by_key(|(_, num_bytes)| std::cmp::Reverse(**num_bytes));
        progress.begin("uploading", Some(record.files.values().sum()), Unit::Bytes);
        let mut staged = Vec::new();
        for (name, &num_bytes) in by_size {
            const BLOCK_BYTES: u64 = 1 << 20;
            let source = file_of(&aside, name).open()?;
            let file = staged.push_mut(Staged::create(&file_of(&self.output, name))?);
            for start in (0..num_bytes).step_by(BLOCK_BYTES as usize) {
                let block = source.read_range(start..num_bytes.min(start + BLOCK_BYTES))?;
                file.append(&block)?;
                progress.advance(block.len() as u64)?;
            }
        }
        let location = Record::location(&self.output, aside.is_folder());
        staged.push(record.stage(&location)?);
        publish(staged)?;
        let is_stale = |(name, file): &&(String, Location)| {
            !record.files.contains_key(name) && *file != location
        };
        before.iter().filter(is_stale).try_for_each(|(_, file)| file.remove())
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        if self.lock.is_mine() {
            let _ = clear_work(&self.place);
        }
    }
}

/// Deletes what a build left beside `place`. The caller holds its lock.
pub(crate) fn clear_work(place: &Path) -> Result<()> {
    let (work, place) = (Location::from(sibling(place, WORK)), Location::from(place));
    // Where folders cannot be exchanged, a kill may fall between the two renames that replace one.
    if !place.exists() && work.join("previous").exists() {
        work.join("previous").rename(&place)?;
    }
    work.remove()
}
