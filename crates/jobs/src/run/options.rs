//! The options that every job has for how it runs.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, parallel};
use trainio_store::Location;

use super::Shard;

/// How the work is done. None of these changes the final result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Running")]
pub struct RunOptions {
    /// Replace an existing output
    #[arg(long)]
    pub overwrite: bool,

    /// The number of threads. It does not change the output [default: one per core]
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,

    /// Encode only share I of N, counted from 0. Give each shard its own output, and join them
    /// with `trainio merge`
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,

    /// How often to save the progress, which a rerun goes on from [default: from 1 up to 30]
    #[arg(long, value_name = "SECONDS")]
    pub save_every: Option<f64>,
}

impl RunOptions {
    pub(crate) fn check(&self) -> Result<()> {
        if self.save_every.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
            return Err(Error::usage("`--save-every` must be 0 seconds or more"));
        }
        parallel::num_workers(self.workers).map(drop)
    }
}

/// Refuses the empty name that options have by default.
pub(crate) fn check_output(output: &Location) -> Result<()> {
    match *output == Location::default() {
        true => Err(Error::usage("no output is given").with_hint("give its name as `--output`")),
        false => Ok(()),
    }
}
