//! Progress reporting and cancellation for long jobs.

use crate::{Error, ErrorKind, Result};

/// What a stage counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Bytes read or written.
    Bytes,
    /// Rows, packs, samples and the like.
    Items,
}

/// Receives a job's progress, and can cancel the job. Any thread may call it.
pub trait Progress: Sync {
    /// A new stage starts, and the one before it is over.
    fn begin(&self, _stage: &str, _total: Option<u64>, _unit: Unit) {}

    /// Advances the current stage by `amount` units.
    fn add(&self, _amount: u64) {}

    /// Whether the caller wants the job to stop.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// Records progress, and fails if the job should stop. Jobs call this many times a second.
    fn advance(&self, amount: u64) -> Result<()> {
        self.add(amount);
        if self.is_cancelled() {
            return Err(Error::new(ErrorKind::Cancelled, "interrupted"));
        }
        Ok(())
    }
}

/// Shows nothing and never cancels.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silent;

impl Progress for Silent {}
