//! One caller's turn at a result: lock, build aside, publish.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use trainio_core::{Error, Progress, Result};
use trainio_store::{LOCK_TIMEOUT, Location, Lock, LockMode, Staged, Waiting};

use crate::checksums::Checksums;
use crate::files::{LOCK, sibling};
use crate::inspect::Recorded;
use crate::plan::Rights;
use crate::publish::{Publication, record_text};
use crate::record::Record;
use crate::work::{self, Work};
use crate::{Cache, Key, loading, upload};

/// How a result is obtained.
#[derive(Clone, Debug)]
pub struct Options {
    /// Builds again, and replaces the earlier result once the new one is whole. Other files stay.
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
    Build(Box<Build>),
}

/// The turn to build a result. Dropping it deletes what was written and leaves the old result.
pub struct Build {
    /// The result's name as the caller gave it.
    pub(crate) output: Location,
    /// That name with links followed. For an output in object storage, a local stand-in.
    place: PathBuf,
    pub(crate) options: Options,
    /// The cache that remembers the hashes of large files.
    pub(crate) memory: Option<Cache>,
    /// The record that was there when the turn began.
    first_record: Option<Vec<u8>>,
    pub(crate) miss: Option<String>,
    pub(crate) in_use: Option<Lock>,
    pub(crate) work: Work,
    /// In object storage, what keeps other machines away. It is never published.
    _lease: Option<Staged>,
    pub(crate) turn: Turn,
}

impl Build {
    /// Waits for the turn, and then clears up after any job that was killed here.
    pub(crate) fn begin(
        output: &Location,
        place: PathBuf,
        options: &Options,
        memory: Option<Cache>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Location::from(place.as_path()).parent().create_folder()?;
        let turn = Turn::take(&place, &mut Waiting::new(output, options.lock_timeout, progress))?;
        let _lease =
            (!output.is_local()).then(|| upload::take_turn(output, progress)).transpose()?;
        recover(&place.as_path().into())?;
        work::sweep(&place);
        Ok(Self {
            output: output.clone(),
            first_record: record_text(&place)?,
            work: Work::new(&place),
            place,
            options: options.clone(),
            memory,
            miss: None,
            in_use: None,
            _lease,
            turn,
        })
    }

    /// Makes room for the builder, unless it is already clear that the result will be refused.
    pub(crate) fn start(mut self, progress: &dyn Progress) -> Result<Self> {
        let checksums = &Checksums::new(self.memory.as_ref(), progress);
        let (result, record) = (&self.output, Record::find(&self.output)?);
        let recorded = record.as_ref().map(|record| Recorded { result, record, checksums });
        loading::training_in(result, recorded.as_ref())?.map_or(Ok(()), Err)?;
        self.work.open().map(|()| self)
    }

    /// Where to write the result: a local name that is free and ends like the result's own.
    pub fn aside(&self) -> Location {
        self.work.aside()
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
        let record = Record::describe(&aside, key.clone(), report, progress)?;
        let rights = Rights { overwrite: self.options.overwrite, part: None };
        let of_another_job = match self.output.is_local() {
            true => self.publish(&record, rights, progress)?,
            false => {
                let checksums = &Checksums::new(self.memory.as_ref(), progress);
                upload::send(&aside, &self.output, &record, rights, checksums, progress)?;
                None
            }
        };
        Ok(Entry {
            path: self.output.clone(),
            cached: of_another_job.is_some(),
            miss: self.miss.take().filter(|_| of_another_job.is_none()),
            report: of_another_job.unwrap_or(record.report),
            in_use: self.in_use.take(),
        })
    }

    /// Publishes on disk. If another job has just published this very result, returns its report.
    pub(crate) fn publish(
        &mut self,
        new: &Record,
        rights: Rights<'_>,
        progress: &dyn Progress,
    ) -> Result<Option<Value>> {
        Publication {
            output: &self.output,
            place: &self.place,
            work: &mut self.work,
            new,
            rights,
            sources: &self.options.sources,
            checksums: &Checksums::new(self.memory.as_ref(), progress),
        }
        .run(self.first_record.as_deref())
    }
}

/// Finishes or undoes the replacement of `result`, if a job was killed in the middle of it.
pub fn recover(result: &Location) -> Result<()> {
    match result.local_path() {
        Some(path) => work::restore(path).and_then(|()| trainio_store::recover(result)),
        None if result.try_is_folder()? => upload::recover(result),
        None => Ok(()),
    }
}

/// The lock that makes the jobs for one result take turns.
///
/// It only saves work. Jobs that it cannot keep apart still do each other no harm.
pub(crate) struct Turn {
    lock: Option<(Lock, PathBuf)>,
    /// Whether the lock file is deleted at the end.
    pub leaves_no_file: bool,
}

impl Turn {
    fn take(place: &Path, waiting: &mut Waiting<'_>) -> Result<Self> {
        // The file may be a colleague's, or in a folder that is not ours to write to.
        let mut candidates =
            [sibling(place, LOCK)].into_iter().chain(place.is_dir().then(|| place.into()));
        let Some(path) = candidates.find(|it| Lock::try_take(it, LockMode::Alone).is_ok()) else {
            return Ok(Self { lock: None, leaves_no_file: false });
        };
        loop {
            let lock = Lock::take(&path, LockMode::Alone, waiting)?;
            // The job before may have deleted the file, and a third may have made a new one.
            if lock.is_on(&path) {
                return Ok(Self { lock: Some((lock, path)), leaves_no_file: false });
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let is_plain =
            |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
        if let Some((lock, path)) = &self.lock
            && self.leaves_no_file
            && lock.is_mine()
            && is_plain(path)
        {
            let _ = fs::remove_file(path);
        }
    }
}
