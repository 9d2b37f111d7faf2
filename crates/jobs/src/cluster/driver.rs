//! The process that hands out a job's tasks.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Progress, Result, Unit, parallel};
use trainio_rows::InputFile;
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::Files;

use super::folder::ShardFolder;
use super::job::{self, AnyJob, Setting};
use super::task::{Receipts, Reply, Task, decode, encode, garbled};
use super::{Cluster, Recipient};
use crate::run::{Finished, Job, Parts, Run, RunOptions, Shard};

/// With this many, the slots that idle through the last shards waste about 3% of the time.
const SHARDS_PER_SLOT: u64 = 16;
/// Bounds the work that a lost task costs.
const MAX_SHARD_BYTES: u64 = 512 << 20;
/// Bounds the time between two signs of progress from the merger.
const SHARDS_PER_APPEND: u32 = 16;
const POLL: Duration = Duration::from_millis(100);
const RECOUNT_SLOTS_EVERY: Duration = Duration::from_secs(10);
/// How long a cluster that has lost its last worker node gets to bring up another.
const NEW_NODE_TIMEOUT: Duration = Duration::from_secs(900);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Does the `whole` run on `cluster`, each task on `workers` cores or else on one.
pub(super) fn drive<J: Job>(
    job: &J,
    any_job: fn(Box<J>) -> AnyJob,
    tokenizer: Option<Files>,
    (whole, options): (&Run, &RunOptions),
    cluster: &mut dyn Cluster,
) -> Result<Finished<J::Outcome>> {
    let (parts, numbers, progress) = (whole.parts, whole.numbers.clone(), whole.progress);
    if !parts.input.is_repeatable() {
        return Err(Error::usage("standard input and pipes cannot be read by a cluster")
            .with_hint("write the data to a file first"));
    }
    let num_threads = parallel::num_workers(options.workers.or(Some(1)))?;
    let num_slots = cluster.num_slots(num_threads)?;
    let num_wanted_shards = (num_slots as u64 * SHARDS_PER_SLOT)
        .max(parts.num_bytes(numbers.clone()).div_ceil(MAX_SHARD_BYTES))
        .clamp(1, numbers.len().clamp(1, u32::MAX as usize) as u64)
        as u32;
    let run = Fingerprint(RandomState::new().hash_one(()).into());
    let setting = Setting {
        run,
        working_folder: working_folder(job, &whole.output)?,
        output: whole.output.clone(),
        shard: whole.shard,
        options: options.clone(),
        num_threads,
        num_wanted_shards,
    };
    cluster
        .start(&job::to_bytes(&any_job(job.clone().into()), &setting, tokenizer)?, num_threads)?;

    let mut driver = Driver {
        cluster,
        progress,
        parts,
        numbers,
        folder: ShardFolder::new(&whole.output, run),
        num_threads,
        num_slots,
        slots_counted: Instant::now(),
        slots_seen: Instant::now(),
        is_open: false,
        has_shards: false,
        num_reused_shards: 0,
        num_resumed_rows: 0,
    };
    let (outcome, cached) = driver.run().map_err(|error| driver.give_up(error))?;
    // The result is published. At worst some shards stay, which the next run deletes.
    let _ = driver.close(false);
    let Driver { num_reused_shards, num_resumed_rows, .. } = driver;
    let outcome = serde_json::from_value(outcome).map_err(garbled)?;
    Ok(Finished { outcome, cached, num_reused_shards, num_resumed_rows, note: None })
}

fn working_folder(job: &impl Job, output: &Location) -> Result<Option<PathBuf>> {
    let inputs = job.parts().input.files().iter().map(InputFile::stored_at);
    let mut paths =
        inputs.chain([output]).chain(job.other_outputs()).filter_map(Location::local_path);
    let folder = paths.any(Path::is_relative).then(std::env::current_dir);
    folder.transpose().map_err(|cause| Error::io("find", "the working folder", cause))
}

struct Driver<'a> {
    cluster: &'a mut dyn Cluster,
    progress: &'a dyn Progress,
    parts: &'a Parts,
    numbers: Range<usize>,
    folder: ShardFolder,
    num_threads: usize,
    num_slots: usize,
    slots_counted: Instant,
    /// When there last were any.
    slots_seen: Instant,
    /// Whether the merger holds the folder.
    is_open: bool,
    /// Whether the folder may hold work that is worth keeping.
    has_shards: bool,
    num_reused_shards: u64,
    num_resumed_rows: u64,
}

impl Driver<'_> {
    fn run(&mut self) -> Result<(Value, bool)> {
        self.progress.begin("starting on the cluster", None, Unit::Items);
        self.send(&Task::Open)?;
        (0..self.num_slots.min(self.numbers.len())).try_for_each(|_| self.send(&Task::WarmUp))?;
        match self.receive()? {
            Reply::Opened { num_shards, is_resumed } => {
                (self.is_open, self.has_shards) = (true, is_resumed);
                self.folder.check_is_shared()?;
                self.run_shards(num_shards)
            }
            Reply::Finished { outcome, cached } => Ok((outcome, cached)),
            _ => Err(garbled("a reply out of turn")),
        }
    }

    fn run_shards(&mut self, num_shards: u32) -> Result<(Value, bool)> {
        let num_bytes = self.parts.num_bytes(self.numbers.clone());
        self.progress.begin("tokenizing", Some(num_bytes), Unit::Bytes);
        let (mut num_sent, mut num_done, mut num_appended) = (0, 0, 0);
        // All shards before `num_ready` are done, and so are those in `done_early`.
        let (mut num_ready, mut done_early) = (0, BTreeSet::new());
        let (mut receipts, mut is_merger_idle) = (Receipts::NONE, true);
        loop {
            // Waiting tasks keep every slot busy, and tell an autoscaler to grow.
            while num_sent < num_shards && ((num_sent - num_done) as usize) < 2 * self.num_slots {
                self.send(&Task::Run(Shard::new(num_sent, num_shards)?))?;
                num_sent += 1;
            }
            if is_merger_idle && num_appended == num_shards {
                self.progress.begin("writing the output", None, Unit::Items);
                self.send(&Task::Finish(receipts))?;
                is_merger_idle = false;
            } else if is_merger_idle && num_appended < num_ready {
                self.send(&Task::Append(num_ready.min(num_appended + SHARDS_PER_APPEND)))?;
                is_merger_idle = false;
            }
            match self.receive()? {
                Reply::Ran(place, result) => {
                    (self.has_shards, num_done) = (true, num_done + 1);
                    self.num_reused_shards += u64::from(result.is_reused);
                    self.num_resumed_rows += result.num_resumed_rows;
                    receipts.add(result.receipt);
                    done_early.insert(place.index());
                    while done_early.remove(&num_ready) {
                        num_ready += 1;
                    }
                    let numbers = self.parts.share(self.numbers.clone(), place);
                    self.progress.advance(self.parts.num_bytes(numbers))?;
                    if num_done == num_shards {
                        self.progress.begin("merging", Some(num_shards.into()), Unit::Items);
                        self.progress.advance(num_appended.into())?;
                    }
                }
                Reply::Appended(count) => {
                    if num_done == num_shards {
                        self.progress.advance((count - num_appended).into())?;
                    }
                    (num_appended, is_merger_idle) = (count, true);
                }
                Reply::Finished { outcome, cached } => return Ok((outcome, cached)),
                _ => return Err(garbled("a reply out of turn")),
            }
        }
    }

    fn send(&mut self, task: &Task) -> Result<()> {
        let to = match task {
            Task::WarmUp | Task::Run(_) => Recipient::Any,
            _ => Recipient::Merger,
        };
        self.cluster.send(to, &encode(task)?)
    }

    fn receive(&mut self) -> Result<Reply> {
        loop {
            self.progress.advance(0)?;
            self.recount_slots()?;
            match self.cluster.receive(POLL)?.map(decode::<Result<Reply>>).transpose()? {
                None | Some(Ok(Reply::Warm)) => {}
                Some(reply) => return reply,
            }
        }
    }

    fn recount_slots(&mut self) -> Result<()> {
        if self.slots_counted.elapsed() > RECOUNT_SLOTS_EVERY {
            self.slots_counted = Instant::now();
            match self.cluster.num_slots(self.num_threads) {
                Ok(count) => (self.num_slots, self.slots_seen) = (count, Instant::now()),
                Err(error) if self.slots_seen.elapsed() > NEW_NODE_TIMEOUT => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Stops the work, keeps what is finished, and says so in `error`.
    fn give_up(&mut self, error: Error) -> Error {
        let keep_shards = !self.is_open || self.has_shards || error.kind() == ErrorKind::Cancelled;
        // `error` is the cause, and a failure to clean up would only hide it.
        let _ = self.close(keep_shards);
        if !self.has_shards {
            return error;
        }
        let kept = format!("a rerun goes on from the shards kept in `{}`", self.folder.location);
        let hint = error.hint().map_or_else(|| kept.clone(), |hint| format!("{hint}; {kept}"));
        error.with_hint(hint)
    }

    fn close(&mut self, keep_shards: bool) -> Result<()> {
        self.cluster.interrupt()?;
        self.send(&Task::Close { keep_shards })?;
        self.progress.begin("cleaning up", None, Unit::Items);
        let started = Instant::now();
        // Deleting many shards takes its time, but a job that has failed must not hang.
        while self.cluster.receive(POLL)?.is_none() {
            if self.has_shards && !keep_shards {
                self.progress.advance(0)?;
            } else if started.elapsed() > CLOSE_TIMEOUT {
                break;
            }
        }
        Ok(())
    }
}
