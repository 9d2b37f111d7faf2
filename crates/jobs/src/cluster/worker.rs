//! One process's side of a job.

use serde_json::json;
use trainio_core::{Error, ErrorKind, Progress, Result, parallel};
use trainio_rows::InputFile;
use trainio_store::{Fingerprint, Staged};

use super::folder::{ShardFolder, not_shared};
use super::job::{self, AnyJob, SentTokenizer, Setting};
use super::task::{Receipts, Reply, ShardResult, Task, decode, encode};
use crate::run::{self, InputHash, Job, Journal, Run, RunOptions, Shard, ShardRecord};

/// Shards of usual size end before their first save, which would only cost a sync.
const SAVE_EVERY_SECONDS: f64 = 30.0;

/// Runs the tasks of one job. Keep it for the next task: it holds the tokenizer and its caches.
pub struct Worker(Box<dyn RunTask + Send>);

impl Worker {
    /// The worker for what [`Cluster::start`](super::Cluster::start) was given.
    pub fn new(job: &[u8]) -> Result<Self> {
        let (job, setting, tokenizer) = job::from_bytes(job)?;
        Ok(Self(match job {
            AnyJob::Tokenize(job) => Box::new(State::new(*job, setting, tokenizer)),
            AnyJob::Pack(job) => Box::new(State::new(*job, setting, tokenizer)),
        }))
    }

    /// Runs a task and returns the reply for the driver, which also tells it of any failure.
    ///
    /// If the job has relative paths, this moves the process to the driver's working folder. Names
    /// in reports and records are then those of a run on one machine.
    pub fn run(&mut self, task: &str, progress: &dyn Progress) -> Result<String> {
        encode(&decode(task).and_then(|task| self.0.run(task, progress)))
    }
}

trait RunTask {
    fn run(&mut self, task: Task, progress: &dyn Progress) -> Result<Reply>;
}

struct State<J: Job> {
    job: J,
    setting: Setting,
    tokenizer: SentTokenizer,
    folder: ShardFolder,
    merger: Option<Merger<J>>,
    /// It outlasts the merge, so that no other job starts on shards that are about to be deleted.
    lock: Option<Staged>,
}

struct Merger<J: Job> {
    writer: J::Writer,
    counts: J::Counts,
    input: InputHash,
    num_shards: u32,
    is_resumed: bool,
    num_appended: u32,
    receipts: Receipts,
}

impl<J: Job> State<J> {
    fn new(job: J, setting: Setting, tokenizer: SentTokenizer) -> Self {
        let folder = ShardFolder::new(&setting.output, setting.run);
        Self { job, setting, tokenizer, folder, merger: None, lock: None }
    }

    /// The run that the user asked for. The merger finishes it when the node's cores are free.
    fn whole<'a>(&'a self, progress: &'a dyn Progress) -> Result<Run<'a>> {
        let (parts, Setting { output, shard, options, .. }) = (self.job.parts(), &self.setting);
        Ok(Run {
            parts,
            numbers: parts.of_shard(options.shard),
            output: output.clone(),
            shard: *shard,
            is_hidden: false,
            num_workers: parallel::num_workers(None)?,
            progress,
        })
    }

    fn run_shard(&mut self, place: Shard, progress: &dyn Progress) -> Result<Reply> {
        // This also ends a task that starts after its job has given up.
        self.folder.check_is_shared()?;
        self.job.load(self.tokenizer.get()?)?;
        let whole = self.whole(progress)?;
        let run = Run {
            numbers: whole.parts.share(whole.numbers.clone(), place),
            output: self.folder.name_of(place),
            // All come from one plan. Naming the whole input would void each when any file changes.
            shard: Some(ShardRecord { place, whole_input: Fingerprint(0) }),
            is_hidden: true,
            num_workers: self.setting.num_threads,
            ..whole
        };
        let save_every = self.setting.options.save_every.or(Some(SAVE_EVERY_SECONDS));
        let done =
            run::execute(&self.job, &run, &RunOptions { save_every, ..RunOptions::default() })?;
        let num_resumed_rows =
            if done.cached { J::num_rows(&done.outcome) } else { done.num_resumed_rows };
        let receipt = Fingerprint::of_json(&json!(done.outcome));
        Ok(Reply::Ran(place, ShardResult { receipt, is_reused: done.cached, num_resumed_rows }))
    }

    /// A merger that replaces a lost one gets no `Open`, so each of its tasks may be the first.
    fn merge(&mut self, task: &Task, progress: &dyn Progress) -> Result<Reply> {
        self.take_lock(progress)?;
        let earlier = self.merger.take();
        let (job, run) = (&self.job, self.whole(progress)?);
        let mut merger = match earlier {
            Some(merger) => merger,
            None => {
                let overwrite = self.setting.options.overwrite;
                let (claim, finished) = run::claim(job, &run, overwrite)?;
                Journal::of(job, &run.output, None).forget()?;
                let writer = job.begin(claim, false, overwrite)?;
                // If a lost merger finished, its report went with it, so the merge is done again.
                if let Some(outcome) = finished.filter(|_| matches!(task, Task::Open)) {
                    return Ok(Reply::Finished { outcome: json!(outcome), cached: true });
                }
                self.open(writer, &run, task)?
            }
        };
        let Merger { num_shards, is_resumed, .. } = merger;
        let reply = match *task {
            Task::Append(count) => {
                self.append(&mut merger, count, progress)?;
                Reply::Appended(count)
            }
            Task::Finish(receipts) => {
                self.append(&mut merger, num_shards, progress)?;
                if merger.receipts != receipts {
                    let message = format!("`{}` changed during the job", self.folder.location);
                    return Err(Error::bad_input(message).with_hint("run the job again"));
                }
                job.check(&run, &merger.writer, &merger.counts)?;
                let outcome =
                    json!(job.finish(&run, merger.writer, merger.counts, merger.input)?);
                return Ok(Reply::Finished { outcome, cached: false });
            }
            _ => Reply::Opened { num_shards, is_resumed },
        };
        self.merger = Some(merger);
        Ok(reply)
    }

    fn take_lock(&mut self, progress: &dyn Progress) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(self.folder.lock(progress)?);
        }
        Ok(())
    }

    fn open(&self, writer: J::Writer, run: &Run, task: &Task) -> Result<Merger<J>> {
        if !matches!(task, Task::Open) {
            self.folder.check_is_shared()?;
        }
        self.job
            .token_files(&run.output)
            .iter()
            .try_for_each(|it| self.folder.location.create_folder_for(it))?;
        let (num_shards, is_resumed) = self
            .folder
            .open(self.setting.num_wanted_shards, run.parts.num_bytes(run.numbers.clone()))?;
        let (counts, input) = (self.job.no_counts(), InputHash::EMPTY);
        Ok(Merger {
            writer,
            counts,
            input,
            num_shards,
            is_resumed,
            num_appended: 0,
            receipts: Receipts::NONE,
        })
    }

    fn append(&self, merger: &mut Merger<J>, count: u32, progress: &dyn Progress) -> Result<()> {
        for index in merger.num_appended..count {
            let name = self.folder.name_of(Shard::new(index, merger.num_shards)?);
            let (outcome, input) =
                self.job.append_shard(&mut merger.writer, &mut merger.counts, &name, progress)?;
            merger.receipts.add(Fingerprint::of_json(&json!(outcome)));
            merger.input.add(input);
            merger.num_appended += 1;
        }
        Ok(())
    }

    fn close(&mut self, keep_shards: bool, progress: &dyn Progress) -> Result<Reply> {
        self.merger = None;
        if keep_shards && self.lock.is_none() {
            return Ok(Reply::Closed);
        }
        self.take_lock(progress)?;
        let closed = self.folder.close(keep_shards);
        self.lock = None;
        closed.map(|()| Reply::Closed)
    }

    /// The driver has opened every input, so one that is missing here is not shared.
    fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::NotFound {
            return error;
        }
        let mut inputs = self.job.parts().input.files().iter().map(InputFile::stored_at);
        match inputs.find(|input| input.is_local() && !input.exists()) {
            Some(input) => not_shared(format!("the input `{input}`")),
            None => error,
        }
    }
}

impl<J: Job> RunTask for State<J> {
    fn run(&mut self, task: Task, progress: &dyn Progress) -> Result<Reply> {
        if let Some(folder) = &self.setting.working_folder {
            let what = |cause| format!("the working folder `{}` ({cause})", folder.display());
            std::env::set_current_dir(folder).map_err(|cause| not_shared(what(cause)))?;
        }
        let reply = match task {
            Task::WarmUp => self.tokenizer.get().map(|_| Reply::Warm),
            Task::Run(place) => self.run_shard(place, progress),
            Task::Open | Task::Append(_) | Task::Finish(_) => self.merge(&task, progress),
            Task::Close { keep_shards } => self.close(keep_shards, progress),
        };
        reply.map_err(|error| self.explain(error))
    }
}
