//! Publishes one step, then supersedes or deletes other steps as needed.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Replacement, Staged, Versioned};

use super::step::{FileRecord, is_link};
use super::supersede::{self, ExistingStep};
use super::unfinished::Unfinished;
use super::{
    History, MANIFEST, Metrics, Retention, Spared, Step, cleanup, delete, part, remote,
    step_folder, step_numbers,
};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::formats::dcp::{self, INDEX, Index};

/// A step that is being written. While it lasts, other jobs that save to the run wait.
pub struct Save {
    run: Location,
    work: Unfinished,
    lock: Staged,
}

/// What publishing a step did to the others.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Saved {
    /// The steps that retention deleted.
    pub deleted: Vec<u64>,
    /// The steps that retention left alone although no rule keeps them, by the reason.
    pub spared: BTreeMap<Spared, Vec<u64>>,
    /// The new locations of steps that an earlier attempt had saved at or after this step number.
    pub superseded: Vec<Location>,
}

/// Locks the run. The lock is a lease, so it works even where `flock` is local to one node.
fn lock(run: &Location, progress: &dyn Progress) -> Result<Staged> {
    Staged::create_with_progress(&run.join("save.lock"), progress)
}

impl Save {
    /// Waits for any other job that saves to `run`, and makes the folder that the ranks write in.
    pub fn begin(run: &Location, number: u64, progress: &dyn Progress) -> Result<Self> {
        let lock = lock(run, progress)?;
        cleanup::clear_leftovers(run)?;
        // Each save gets a new folder, because a rank of a killed job may still write to its old
        // one.
        let work = Unfinished::new(run, number);
        work.begin()?;
        Ok(Self { run: run.clone(), work, lock })
    }

    /// Where the ranks write.
    pub fn folder(&self) -> &Location {
        &self.work.folder
    }

    /// Waits for the part of every rank, publishes the step, and applies `retention` to `history`.
    ///
    /// Saving the step that `history` last saved or restored replaces it and keeps its metrics.
    /// Saving any other step rolls the run back: existing steps with the same or a higher number
    /// move to `superseded`.
    pub fn commit(
        self,
        world_size: usize,
        metrics: Metrics,
        (retention, history): (&Retention, &mut History),
        progress: &dyn Progress,
    ) -> Result<Saved> {
        let Unfinished { number, step: target, .. } = &self.work;
        let (index, files) = part::collect(self.folder(), world_size, progress)?;
        let (mut step, index_bytes) = (Step::new(*number, world_size, files), index.to_bytes()?);
        history.record_in(&mut step);

        self.complete(&mut step, &index_bytes)?;
        let mut saved = Saved::default();
        if target.is_local()
            && !target.try_is_folder()?
            && (target.try_exists()? || is_link(target)?)
        {
            saved.superseded.push(supersede::rename_aside(target)?);
        }
        // In an object store the new data is in the step's folder already, under its own names.
        let incoming = step.files.keys().filter(|it| target.is_local() || *it == INDEX);
        let mut old = ExistingStep::find(target, &Vec::from_iter(incoming.map(String::as_str)))?;
        old.files.retain(|name| !name.contains(&self.work.token));
        let repeated = old.step.as_ref().filter(|it| history.ends_at(it));
        step.metrics = repeated.map(|it| it.metrics.clone()).unwrap_or_default();
        step.metrics.extend(metrics);
        let may_delete = repeated.is_some() && old.is_as_recorded()? && self.covers(&index)?;
        if !old.files.is_empty() && !may_delete {
            saved.superseded.push(old.copy_aside()?);
        }
        self.lock.confirm()?;
        match target.is_local() {
            true => self.publish_locally(&step, &old)?,
            false => remote::publish(&self.work, (&index_bytes, &step), &old)?,
        }
        history.advance_to(&step);

        let (earlier, later): (Vec<_>, Vec<_>) =
            step_numbers(&self.run)?.into_iter().partition(|it| it <= number);
        // The newest step is moved last. If the job is killed part-way, the run's latest step is
        // then still the old attempt's latest.
        for later in later.into_iter().filter(|_| repeated.is_none()) {
            if step_folder(&self.run, later).join(MANIFEST).try_exists()? {
                saved.superseded.push(supersede::move_aside(&self.run, later)?);
            }
        }
        if !retention.keeps_all() {
            self.prune(&earlier, (retention, history), &mut saved)?;
        }
        Ok(saved)
    }

    /// Writes the index beside the data, checks that the two fit, and records the files in `step`.
    fn complete(&self, step: &mut Step, index: &[u8]) -> Result<()> {
        let file = match self.run.is_local() {
            true => self.folder().join(INDEX),
            false => remote::pending_index(&self.work),
        };
        file.write(index)?;
        // Shards that overlap or leave gaps must fail now, rather than at the restore.
        dcp::read(&Folder::Disk(file.parent()), &[file.file_name()])?;
        step.stamp_files(&file.parent())?;
        step.files.insert(INDEX.into(), FileRecord::of_bytes(index));
        Ok(())
    }

    /// Whether the `new` index has every key of the save that is in the step's folder now.
    fn covers(&self, new: &Index) -> Result<bool> {
        let old = Index::read(&Blob::open(&self.work.step.join(INDEX))?)?;
        let keys: HashSet<_> = new.entries.iter().map(|(key, _)| key).collect();
        Ok(old.entries.iter().all(|(key, _)| keys.contains(key)))
    }

    /// If the step's folder already exists, it is kept, with its permissions and the user's files.
    fn publish_locally(&self, step: &Step, old: &ExistingStep) -> Result<()> {
        let Unfinished { folder, step: target, .. } = &self.work;
        folder.join(MANIFEST).write(step.to_json()?.as_bytes())?;
        if !target.try_exists()? {
            match folder.rename(target) {
                // The training loop may have just made the folder, to put its own files in.
                Err(_) if target.try_is_folder()? => {}
                renamed => return renamed,
            }
        }
        let mut replacement = Replacement::new(target);
        for name in old.files.iter().filter(|it| *it != MANIFEST && !step.files.contains_key(*it)) {
            replacement.remove(&target.join(name));
        }
        let data = step.files.keys().map(String::as_str).filter(|name| *name != INDEX);
        for name in data.chain([INDEX, MANIFEST]) {
            replacement.put(&folder.join(name), &target.join(name));
        }
        replacement.commit()
    }

    /// Deletes the expired steps among `numbers`. The last of them is the new step, which is
    /// complete by now, so a good step always remains.
    fn prune(
        &self,
        numbers: &[u64],
        (retention, history): (&Retention, &mut History),
        saved: &mut Saved,
    ) -> Result<()> {
        let mut spare = |why, step: &Step| saved.spared.entry(why).or_default().push(step.number);
        let whole = numbers.iter().filter_map(|&number| Step::read(&self.run, number).ok());
        let (own, others): (Vec<_>, Vec<_>) = whole.partition(|step| history.contains(step));
        others.iter().for_each(|step| spare(Spared::OtherHistory, step));
        for step in retention.expired(&own) {
            if retention.lacks_metric(step) {
                spare(Spared::NoMetric, step);
            } else if history.changed.contains(&step.number)
                || is_link(&step_folder(&self.run, step.number))?
                || step.unchanged_files()?.len() < step.files.len()
            {
                history.changed.insert(step.number);
                spare(Spared::Changed, step);
            } else {
                self.lock.confirm()?;
                delete::delete(&self.run, step)?;
                saved.deleted.push(step.number);
            }
        }
        Ok(())
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        let _ = cleanup::clear(&self.work);
    }
}

/// Adds metrics to a published step, or updates them, by rewriting its manifest alone.
pub fn add_metrics(
    run: &Location,
    number: u64,
    metrics: Metrics,
    progress: &dyn Progress,
) -> Result<()> {
    let folder = step_folder(run, number);
    let missing = || Error::new(ErrorKind::NotFound, format!("`{run}` has no step {number}"));
    // Taking the lock would make the run's folder.
    Step::manifest(&folder)?.ok_or_else(missing)?;
    let _lock = lock(run, progress)?;
    let mut step = Step::manifest(&folder)?.ok_or_else(missing)?;
    step.metrics.extend(metrics);
    folder.join(MANIFEST).write(step.to_json()?.as_bytes())
}
