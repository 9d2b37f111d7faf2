//! One process's side of a job.

use serde_json::json;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::Staged;

use super::folder::{ShardFolder, not_shared};
use super::job::{self, SentTokenizer, Setting};
use super::task::{Receipts, Reply, Task, decode, encode};
use super::{AnyJob, Context, Job, Merging};
use crate::tokenize::Shard;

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
    is_folder_shared: bool,
    merger: Option<Merger<J::Merge>>,
    /// It outlasts the merge, so that no other job starts on shards that are about to be deleted.
    lock: Option<Staged>,
}

struct Merger<Merge> {
    merge: Merge,
    num_shards: u32,
    is_resumed: bool,
    num_appended: u32,
    receipts: Receipts,
}

impl<J: Job> State<J> {
    fn new(job: J, setting: Setting, tokenizer: SentTokenizer) -> Self {
        let folder = ShardFolder::new(job.outputs()[0], setting.run);
        Self { job, setting, tokenizer, folder, is_folder_shared: false, merger: None, lock: None }
    }

    fn context<'a>(&'a self, progress: &'a dyn Progress) -> Context<'a> {
        Context { num_threads: self.setting.num_threads, progress, sent: &self.tokenizer }
    }

    fn run_shard(&mut self, place: Shard, progress: &dyn Progress) -> Result<Reply> {
        if !self.is_folder_shared {
            self.folder.check_is_shared()?;
            self.is_folder_shared = true;
        }
        let result = self.job.run_shard(place, &self.folder.name_of(place), self.context(progress));
        Ok(Reply::Ran(place, result?))
    }

    /// A merger that replaces a lost one gets no `Open`, so each of its tasks may be the first.
    fn merge(&mut self, task: &Task, progress: &dyn Progress) -> Result<Reply> {
        self.take_lock(progress)?;
        let earlier = self.merger.take();
        let context = self.context(progress);
        let mut merger = match earlier {
            Some(merger) => merger,
            None => match self.job.begin_merge(!matches!(task, Task::Open), context)? {
                Merging::Needed(merge) => self.open(merge, task)?,
                Merging::Needless(outcome) => {
                    let cached = matches!(task, Task::Open);
                    return Ok(Reply::Finished { outcome: json!(outcome), cached });
                }
            },
        };
        let Merger { num_shards, is_resumed, .. } = merger;
        let reply = match *task {
            Task::Append(count) => {
                self.append(&mut merger, count, context)?;
                Reply::Appended(count)
            }
            Task::Finish(receipts) => {
                self.append(&mut merger, num_shards, context)?;
                if merger.receipts != receipts {
                    let message = format!("`{}` changed during the job", self.folder.location);
                    return Err(Error::bad_input(message).with_hint("run the job again"));
                }
                let outcome = json!(self.job.finish(merger.merge, context)?);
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

    fn open(&self, merge: J::Merge, task: &Task) -> Result<Merger<J::Merge>> {
        if !matches!(task, Task::Open) {
            self.folder.check_is_shared()?;
        }
        let (parts, numbers) = self.job.parts();
        self.job
            .token_files()
            .iter()
            .try_for_each(|it| self.folder.location.create_folder_for(it))?;
        let (num_shards, is_resumed) =
            self.folder.open(self.setting.num_wanted_shards, parts.num_bytes(numbers))?;
        Ok(Merger { merge, num_shards, is_resumed, num_appended: 0, receipts: Receipts::NONE })
    }

    fn append(&self, merger: &mut Merger<J::Merge>, count: u32, context: Context) -> Result<()> {
        for index in merger.num_appended..count {
            let name = self.folder.name_of(Shard::new(index, merger.num_shards)?);
            merger.receipts.add(self.job.append(&mut merger.merge, &name, context)?);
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
        let mut inputs = self.job.parts().0.input.files().iter().map(|file| &file.location);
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
            Task::WarmUp => self.context(progress).tokenizer().map(|_| Reply::Warm),
            Task::Run(place) => self.run_shard(place, progress),
            Task::Open | Task::Append(_) | Task::Finish(_) => self.merge(&task, progress),
            Task::Close { keep_shards } => self.close(keep_shards, progress),
        };
        reply.map_err(|error| self.explain(error))
    }
}
