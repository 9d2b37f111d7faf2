//! Writing and publishing one step.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Staged, Versioned, publish};

use super::step::FileRecord;
use super::{MANIFEST, Metrics, Retention, Share, Step, step_folder, step_numbers};
use crate::Node;
use crate::blob::Blob;
use crate::formats::dcp::{self, Index};

/// What is left of an unfinished save or deletion has a name that starts with this.
const HIDDEN: &str = ".unpublished-";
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
        run.list()?.iter().filter(|entry| is_left_over(entry)).try_for_each(Location::remove)?;
        // A rank of a killed job may still be writing, and must not reach this save.
        let folder = run.join(format!("{HIDDEN}{number}-{:016x}", RandomState::new().hash_one(0)));
        folder.create_folder()?;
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
            while !record.exists() {
                if failure_marker(&self.folder, rank).exists() {
                    return Err(Error::new(
                        ErrorKind::Io,
                        format!("rank {rank} could not write its files"),
                    ));
                }
                progress.advance(0)?;
                thread::sleep(Duration::from_millis(5));
            }
            files.extend(Step::from_json(&record.read()?)?.files);
            parts.push(Index::read(&Blob::open(&index)?)?);
            [index, record].iter().try_for_each(Location::remove)?;
        }
        let index = staged(&self.folder.join(dcp::INDEX), &Index::merge(parts)?.to_bytes()?)?;
        files.insert(dcp::INDEX.into(), FileRecord::of(&index));
        let earlier = Step::read(&self.run, self.number).ok().filter(|_| replaces);
        let metrics = earlier.into_iter().flat_map(|step| step.metrics).chain(metrics).collect();
        let step = Step { number: self.number, world_size, metrics, files, folder: None };
        publish([index, staged(&self.folder.join(MANIFEST), step.to_json()?.as_bytes())?])?;
        // Shares that overlap or leave gaps must fail now, and not at the restore.
        crate::open(&self.folder)?;

        let (mut saved, target) = (Saved::default(), step_folder(&self.run, self.number));
        let trash = self.run.join(format!("{HIDDEN}deleted"));
        // Even a step that is replaced goes where a kill would leave it in view.
        let (aside, had_old) = (self.free_name(&target), target.exists());
        self.folder.publish_folder(&target, &aside)?;
        if had_old && replaces {
            aside.rename(&trash)?;
            trash.remove()?;
            if aside.parent().list()?.is_empty() {
                aside.parent().remove()?;
            }
        } else if had_old {
            saved.superseded.push(aside);
        }
        let mut whole = Vec::new();
        for number in step_numbers(&self.run)? {
            let folder = step_folder(&self.run, number);
            if number > self.number {
                let aside = self.free_name(&folder);
                aside.parent().create_folder()?;
                folder.rename(&aside)?;
                saved.superseded.push(aside);
            } else {
                whole.extend(Step::read(&self.run, number).ok());
            }
        }
        // The new step is whole by now, and the last of these, so a good one always stays.
        for number in retention.expired(&whole) {
            step_folder(&self.run, number).rename(&trash)?;
            trash.remove()?;
            saved.deleted.push(number);
        }
        Ok(saved)
    }

    fn free_name(&self, step: &Location) -> Location {
        let first = self.run.join(SUPERSEDED).join(step.file_name());
        let mut later = (2_u64..).map(|attempt| first.with_suffix(&format!(".{attempt}")));
        if first.exists() { later.find(|it| !it.exists()).unwrap_or(first.clone()) } else { first }
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        let _ = self.folder.remove();
    }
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
    if !folder.is_folder() {
        return Err(Error::usage(format!("rank {rank} cannot see `{folder}`, which rank 0 made"))
            .with_hint("put the run on a file system that all ranks share"));
    }
    let mut flat = dcp::flatten(root)?;
    flat.leaves.retain(|(key, _)| is_mine(key));
    write_files((folder, rank), flat, shares, progress).inspect_err(|_| {
        // Rank 0 then stops waiting. If even this fails, the next collective call tells it.
        let _ = failure_marker(folder, rank).create_folder();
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
    let name = dcp::data_name(rank);
    let mut data = Staged::create(&folder.join(&name))?;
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

fn staged(location: &Location, content: &[u8]) -> Result<Staged> {
    let mut file = Staged::create(location)?;
    file.append(content)?;
    Ok(file)
}
