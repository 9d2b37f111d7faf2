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

pub(crate) use driver::{Finished, drive};
pub(crate) use job::{AnyJob, Context, Job, Merging, ShardResult, portable};
use trainio_core::Result;
pub use worker::Worker;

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
