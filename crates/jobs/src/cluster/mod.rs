//! A job spread over many processes, by any scheduler that can carry text to them.
//!
//! The driver plans, and from then on only sends small tasks through a [`Cluster`]. Each reaches a
//! [`Worker`]. Any worker runs a shard, and publishes it in a hidden folder beside the output. One
//! more, the merger, appends shards to the output in order while later ones are still being made.
//! Tokens thus go through storage, and the driver sees none.
//!
//! Every task may run twice, and any worker may be replaced by a new one at any time: what a worker
//! remembers only saves work. A shard is kept if it has the content hash of its input and options.

mod driver;
mod folder;
mod job;
mod task;
#[cfg(test)]
mod tests;
mod worker;

use std::time::Duration;

use trainio_core::{Progress, Result};
use trainio_store::Location;
use trainio_tokenizer::{Files, TokenizerType};
pub use worker::Worker;

use self::driver::drive;
use self::job::AnyJob;
use crate::pack::{PackJob, PackOptions, PackReport};
use crate::run::{Job, Run};
use crate::tokenize::{TokenizeJob, TokenizeOptions, TokenizeReport};

/// [`pack`](crate::pack::pack) on `cluster`, with the same files and report. Each task takes
/// `workers` cores, or else one.
pub fn pack_on(
    cluster: &mut dyn Cluster,
    options: &PackOptions,
    progress: &dyn Progress,
) -> Result<PackReport> {
    let mut options = options.with_mix_read()?;
    let others = &mut options.other_outputs;
    let outputs = [&mut options.output]
        .into_iter()
        .chain(&mut others.valid_output)
        .chain(&mut others.metadata)
        .chain(&mut others.rejects);
    let of_sources = options.mixing.sources.iter_mut().flat_map(|source| &mut source.path);
    add_credentials(options.inputs.iter_mut().chain(of_sources), outputs)?;
    let mut job = PackJob::new(&options, true, progress)?;
    let _shared = job.parts.input.share(&options.output, progress)?;
    let run = Run::new(job.parts(), &options.output, &options.running, progress)?;
    let files = Some(Files::read(&options.tokenizer)?);
    let finished = drive(&job, AnyJob::Pack, files, (&run, &options.running), cluster)?;
    PackReport::of_run(&job, &options, &run, finished)
}

/// [`tokenize`](crate::tokenize::tokenize) on `cluster`, with the same files and report. Each task
/// takes `workers` cores, or else one.
pub fn tokenize_on(
    cluster: &mut dyn Cluster,
    options: &TokenizeOptions,
    progress: &dyn Progress,
) -> Result<TokenizeReport> {
    let mut options = options.clone();
    let files = [&mut options.output]
        .into_iter()
        .chain(&mut options.tokenizer_options.merge_file)
        .chain(&mut options.rejects);
    add_credentials(options.inputs.iter_mut().chain([&mut options.tokenizer]), files)?;
    let mut job = TokenizeJob::new(&options, progress)?;
    let _shared = job.parts.input.share(&options.output, progress)?;
    let run = Run::new(job.parts(), &options.output, &options.running, progress)?;
    let has_usual_files = options.tokenizer_options.kind() == TokenizerType::HuggingFaceTokenizer;
    let files = has_usual_files.then(|| Files::read(&options.tokenizer)).transpose()?;
    let finished = drive(&job, AnyJob::Tokenize, files, (&run, &options.running), cluster)?;
    TokenizeReport::new(&job, &run, finished)
}

/// Gives each URL the credentials that this process has for it, so that they reach the workers.
fn add_credentials<'a>(
    names: impl IntoIterator<Item = &'a mut String>,
    locations: impl Iterator<Item = &'a mut Location>,
) -> Result<()> {
    for name in names {
        if let Some(url) = Location::parse(name).ok().filter(|it| !it.is_local()) {
            *name = url.portable()?.spelled();
        }
    }
    for location in locations {
        *location = location.portable()?;
    }
    Ok(())
}

/// The driver's side of a scheduler.
pub trait Cluster {
    /// How many tasks of `num_cpus` cores each can run at once. Fails if none can.
    fn num_slots(&mut self, num_cpus: usize) -> Result<usize>;

    /// Gives the bytes from which every [`Worker`] is made. They may hold credentials.
    fn start(&mut self, job: &[u8], num_cpus: usize) -> Result<()>;

    /// Has a worker run `task`, and another if that one is lost.
    fn send(&mut self, to: Recipient, task: &str) -> Result<()>;

    /// What [`Worker::run`] gave for any task, unless none ends within `timeout`.
    fn receive(&mut self, timeout: Duration) -> Result<Option<String>>;

    /// Stops all tasks, waits until they have stopped, and forgets their replies.
    fn interrupt(&mut self) -> Result<()>;
}

/// Who is to run a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// Whichever worker has a free slot.
    Any,
    /// One lasting worker that takes no slot. It gets one task at a time.
    Merger,
}
