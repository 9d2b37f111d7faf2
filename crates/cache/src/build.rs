//! One build of a result: take the lock, write into a work folder, then publish.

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
use crate::plan::ReplacePolicy;
use crate::publish::{Publication, record_text};
use crate::record::Record;
use crate::work::{self, Work};
use crate::{Cache, Key, loading, recover, upload};

/// The options for building a result.
#[derive(Clone, Debug)]
pub struct BuildOptions {
    /// Builds again, and replaces the earlier result once the new one is complete. Files that are
    /// not part of the earlier result stay.
    pub overwrite: bool,
    /// The builder's inputs. An output that contains any of them is never replaced.
    pub sources: Vec<Location>,
    /// How long to wait for another caller that is building the same result.
    pub lock_timeout: Duration,
}

impl Default for BuildOptions {
    fn default() -> Self {
        Self { overwrite: false, sources: Vec::new(), lock_timeout: LOCK_TIMEOUT }
    }
}

/// A finished result. Pruning does not delete it while this value is alive.
#[derive(Debug, Serialize)]
pub struct Entry {
    /// The file or folder.
    pub path: Location,
    /// Whether it was there already.
    pub cached: bool,
    /// Why it had to be built. `None` for a cache hit, and for an output path that was empty.
    pub miss: Option<String>,
    /// The report that its builder returned.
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
pub enum CacheClaim {
    /// There is nothing to do.
    Done(Entry),
    /// The caller builds it, while every other caller waits.
    Build(Box<Build>),
}

/// A build in progress, which holds the result's lock. Dropping it deletes what was written and
/// leaves the old result.
pub struct Build {
    /// The result's path as the caller gave it.
    pub(crate) output: Location,
    /// `output` with symlinks resolved. For an output in object storage, this is a path in the
    /// local cache that the lock and the work folder are named after.
    place: PathBuf,
    pub(crate) options: BuildOptions,
    /// The cache that remembers the hashes of large files.
    pub(crate) hash_cache: Option<Cache>,
    /// The bytes of the result's record at the time when the lock was taken.
    first_record: Option<Vec<u8>>,
    pub(crate) miss: Option<String>,
    pub(crate) in_use: Option<Lock>,
    pub(crate) work: Work,
    /// For object storage, a staged object whose lease locks out other machines. It is never
    /// published.
    _lease: Option<Staged>,
    pub(crate) lock: BuildLock,
}

impl Build {
    /// Waits for the lock, and then cleans up after any job that was killed at this output.
    pub(crate) fn begin(
        output: &Location,
        place: PathBuf,
        options: &BuildOptions,
        hash_cache: Option<Cache>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Location::from(place.as_path()).parent().create_folder()?;
        let lock =
            BuildLock::take(&place, &mut Waiting::new(output, options.lock_timeout, progress))?;
        let _lease =
            (!output.is_local()).then(|| upload::take_lease(output, progress)).transpose()?;
        recover(&place.as_path().into())?;
        work::sweep(&place);
        Ok(Self {
            output: output.clone(),
            first_record: record_text(&place)?,
            work: Work::new(&place),
            place,
            options: options.clone(),
            hash_cache,
            miss: None,
            in_use: None,
            _lease,
            lock,
        })
    }

    /// Creates the work folder. Fails early if the output holds a training run, because publishing
    /// would be refused later.
    pub(crate) fn start(mut self, progress: &dyn Progress) -> Result<Self> {
        let checksums = &Checksums::new(self.hash_cache.as_ref(), progress);
        let (result, record) = (&self.output, Record::find(&self.output)?);
        let recorded = record.as_ref().map(|record| Recorded { result, record, checksums });
        loading::refusal_if_training_run(result, recorded.as_ref())?.map_or(Ok(()), Err)?;
        self.work.open().map(|()| self)
    }

    /// Where to write the result: an unused local path with the same file name as the result.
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
        let policy = ReplacePolicy { overwrite: self.options.overwrite, part: None };
        let of_another_job = match self.output.is_local() {
            true => self.publish(&record, policy, progress)?,
            false => {
                let checksums = &Checksums::new(self.hash_cache.as_ref(), progress);
                upload::send(&aside, &self.output, &record, policy, checksums, progress)?;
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

    /// Publishes the result on local disk. If another job has just published the same result,
    /// nothing changes and that job's report is returned.
    pub(crate) fn publish(
        &mut self,
        new: &Record,
        policy: ReplacePolicy<'_>,
        progress: &dyn Progress,
    ) -> Result<Option<Value>> {
        Publication {
            output: &self.output,
            place: &self.place,
            work: &mut self.work,
            new,
            policy,
            sources: &self.options.sources,
            checksums: &Checksums::new(self.hash_cache.as_ref(), progress),
        }
        .run(self.first_record.as_deref())
    }
}

/// The lock that lets one job at a time build a result.
///
/// The lock only avoids duplicate work. Publishing is still safe where the lock has no effect.
pub(crate) struct BuildLock {
    lock: Option<(Lock, PathBuf)>,
    /// Whether the lock file is deleted when the lock is released.
    pub removes_file: bool,
}

impl BuildLock {
    fn take(place: &Path, waiting: &mut Waiting<'_>) -> Result<Self> {
        // The lock file may belong to another user, or be in a read-only folder. The result's own
        // folder is locked in that case.
        let mut candidates =
            [sibling(place, LOCK)].into_iter().chain(place.is_dir().then(|| place.into()));
        let Some(path) = candidates.find(|it| Lock::try_take(it, LockMode::Alone).is_ok()) else {
            return Ok(Self { lock: None, removes_file: false });
        };
        loop {
            let lock = Lock::take(&path, LockMode::Alone, waiting)?;
            // The job before may have deleted the file, and a third may have made a new one.
            if lock.is_on(&path) {
                return Ok(Self { lock: Some((lock, path)), removes_file: false });
            }
        }
    }
}

impl Drop for BuildLock {
    fn drop(&mut self) {
        let is_plain =
            |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
        if let Some((lock, path)) = &self.lock
            && self.removes_file
            && lock.is_mine()
            && is_plain(path)
        {
            let _ = fs::remove_file(path);
        }
    }
}
