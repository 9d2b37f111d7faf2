//! Writing and publishing one step.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Staged, Versioned, publish};

use super::remote::{self, Unfinished};
use super::step::FileRecord;
use super::{MANIFEST, Metrics, Retention, Share, Step, step_folder, step_numbers};
use crate::Node;
use crate::blob::Blob;
use crate::formats::dcp::{self, Index};

/// What is left of an unfinished save or deletion has a name that starts with this.
pub(super) const HIDDEN: &str = ".unpublished-";
const SUPERSEDED: &str = "superseded";

/// A step that is being written. While it lasts, no other job saves to the run.
pub struct Save {
    run: Location,
    number: u64,
    folder: Location,
    _turn: Staged,
}

/// What publishing a step did to the others.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Saved {
    /// The steps that retention deleted.
    pub deleted: Vec<u64>,
    /// Where the steps went that an earlier attempt had saved at or after this one.
    pub superseded: Vec<Location>,
}

impl Save {
    /// Waits for any other job that saves to `run`, and makes the folder that the ranks write in.
    pub fn begin(run: &Location, number: u64, progress: &dyn Progress) -> Result<Self> {
        let turn = Staged::create_with_progress(&run.join("save.lock"), progress)?;
        let is_left_over = |entry: &Location| entry.file_name().starts_with(HIDDEN);
        let entries = if run.try_exists()? { run.list()? } else { Vec::new() };
        entries.iter().filter(|entry| is_left_over(entry)).try_for_each(clear)?;
        // A rank of a killed job may still be writing, and must not reach this save.
        let folder = run.join(format!("{HIDDEN}{number}-{:016x}", RandomState::new().hash_one(0)));
        Unfinished::of(&folder).map_or_else(|| folder.create_folder(), |save| save.begin())?;
        Ok(Self { run: run.clone(), number, folder, _turn: turn })
    }

    /// Where the ranks write.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Waits for the part of every rank, publishes the step, and applies `retention`.
    ///
    /// Steps at or after this one are from before a rollback. They move to `superseded`, except
    /// that with `replaces` an earlier save of this very step is deleted, and hands on its metrics.
    pub fn commit(
        self,
        world_size: usize,
        metrics: Metrics,
        (retention, replaces): (&Retention, bool),
        progress: &dyn Progress,
    ) -> Result<Saved> {
        let (mut parts, mut files) = (Vec::new(), BTreeMap::new());
        for rank in 0..world_size {
            let [index, record] = part_files(&self.folder, rank);
            while !record.try_exists()? {
                if failure_marker(&self.folder, rank).try_exists()? {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format!("rank {rank} could not write its files"),
                    ));
                }
                progress.advance(0)?;
                thread::sleep(Duration::from_millis(if self.run.is_local() { 5 } else { 100 }));
            }
            files.extend(Step::from_json(&record.read()?)?.files);
            parts.push(Index::read(&Blob::open(&index)?)?);
            [index, record].iter().try_for_each(Location::remove)?;
        }
        let index = Index::merge(parts)?.to_bytes()?;
        files.insert(dcp::INDEX.into(), FileRecord::of_bytes(&index));
        let earlier = Step::read(&self.run, self.number).ok().filter(|_| replaces);
        let metrics = earlier.into_iter().flat_map(|step| step.metrics).chain(metrics).collect();
        let step = Step { number: self.number, world_size, metrics, files, folder: None };

        let mut saved = Saved::default();
        // Even a step that is replaced goes where a kill would leave it in view.
        let aside = self.free_name(&step_folder(&self.run, self.number))?;
        let had_old = self.publish(&index, step.to_json()?.as_bytes(), &aside)?;
        if had_old && replaces {
            self.delete(&aside)?;
            if aside.is_local() && aside.parent().list()?.is_empty() {
                aside.parent().remove()?;
            }
        } else if had_old {
            saved.superseded.push(aside);
        }
        let mut whole = Vec::new();
        for number in step_numbers(&self.run)? {
            if number > self.number {
                saved.superseded.push(self.supersede(number)?);
            } else {
                whole.extend(Step::read(&self.run, number).ok());
            }
        }
        // The new step is whole by now, and the last of these, so a good one always stays.
        for number in retention.expired(&whole) {
            match self.run.is_local() {
                true => self.delete(&step_folder(&self.run, number))?,
                false => remote::withdraw(&self.run, number, None)?,
            }
            saved.deleted.push(number);
        }
        Ok(saved)
    }

    /// Makes the step appear, and says whether an earlier save of it has moved to `aside`.
    fn publish(&self, index: &[u8], manifest: &[u8], aside: &Location) -> Result<bool> {
        if let Some(save) = Unfinished::of(&self.folder) {
            return save.publish(index, manifest, aside);
        }
        let index = staged(&self.folder.join(dcp::INDEX), index)?;
        publish([index, staged(&self.folder.join(MANIFEST), manifest)?])?;
        // Shares that overlap or leave gaps must fail now, and not at the restore.
        crate::open(&self.folder)?;
        let target = step_folder(&self.run, self.number);
        let had_old = target.exists();
        self.folder.publish_folder(&target, aside).map(|()| had_old)
    }

    fn supersede(&self, number: u64) -> Result<Location> {
        let folder = step_folder(&self.run, number);
        let aside = self.free_name(&folder)?;
        aside.parent().create_folder()?;
        match self.run.is_local() {
            true => folder.rename(&aside)?,
            false => remote::withdraw(&self.run, number, Some(&aside))?,
        }
        Ok(aside)
    }

    /// A kill leaves the folder whole, or else without its name or its manifest.
    fn delete(&self, folder: &Location) -> Result<()> {
        if !folder.is_local() {
            return folder.join(MANIFEST).remove().and_then(|()| folder.remove());
        }
        let trash = self.run.join(format!("{HIDDEN}deleted"));
        folder.rename(&trash).and_then(|()| trash.remove())
    }

    fn free_name(&self, step: &Location) -> Result<Location> {
        let first = self.run.join(SUPERSEDED).join(step.file_name());
        let (mut name, mut attempt) = (first.clone(), 1_u64);
        while name.try_exists()? {
            attempt += 1;
            name = first.with_suffix(&format!(".{attempt}"));
        }
        Ok(name)
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        let _ = clear(&self.folder);
    }
}

/// Deletes a hidden folder, and what else its unfinished work has left.
fn clear(hidden: &Location) -> Result<()> {
    Unfinished::of(hidden).map_or_else(|| hidden.remove(), |work| work.clear())
}

/// Writes what one rank holds of `root` into the folder of a [`Save`].
///
/// Every rank passes a tree of the same form, and `is_mine` says which of its flat keys to write.
/// `shares` places the tensors that are only a part of the whole.
pub fn write_part(
    (folder, rank): (&Location, usize),
    root: &Node,
    is_mine: &dyn Fn(&str) -> bool,
    shares: &HashMap<String, Share>,
    progress: &dyn Progress,
) -> Result<()> {
    let Node::Dict(root) = root else { return Err(Error::usage("the state must be a dict")) };
    if !folder.try_is_folder()? {
        return Err(Error::usage(format!("rank {rank} cannot see `{folder}`, which rank 0 made"))
            .with_hint("put the run on a file system that all ranks share"));
    }
    let mut flat = dcp::flatten(root)?;
    flat.leaves.retain(|(key, _)| is_mine(key));
    write_files((folder, rank), flat, shares, progress).inspect_err(|_| {
        // Rank 0 then stops waiting. If even this fails, the next collective call tells it.
        let marker = failure_marker(folder, rank);
        let _ = if marker.is_local() { marker.create_folder() } else { marker.write(b"") };
    })
}

fn failure_marker(folder: &Location, rank: usize) -> Location {
    folder.join(format!("part-{rank}.failed"))
}

fn write_files(
    (folder, rank): (&Location, usize),
    flat: dcp::Flat<'_>,
    shares: &HashMap<String, Share>,
    progress: &dyn Progress,
) -> Result<()> {
    let file = match Unfinished::of(folder) {
        Some(save) => save.data_file(rank),
        None => folder.join(dcp::data_name(rank)),
    };
    let (name, mut data) = (file.file_name(), Staged::create(&file)?);
    let index = dcp::write(flat, shares, (&name, &mut data), &mut Vec::new(), progress)?;
    let files = BTreeMap::from([(name, FileRecord::of(&data))]);
    let record = Step { number: 0, world_size: 1, metrics: Metrics::new(), files, folder: None };
    let [index_file, record_file] = part_files(folder, rank);
    let index = staged(&index_file, &index.to_bytes()?)?;
    publish([data, index, staged(&record_file, record.to_json()?.as_bytes())?])
}

/// A rank's index, and the manifest of its data, which comes last.
fn part_files(folder: &Location, rank: usize) -> [Location; 2] {
    ["index", "json"].map(|extension| folder.join(format!("part-{rank}.{extension}")))
}

pub(super) fn staged(location: &Location, content: &[u8]) -> Result<Staged> {
    let mut file = Staged::create(location)?;
    file.append(content)?;
    Ok(file)
}
