//! The arguments of a loader, as a user gives them.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, choice};

use crate::Schedule;

/// How a step's samples are divided among the ranks. The names are Megatron's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplerKind {
    /// Each rank in turn takes a micro batch of consecutive samples.
    #[default]
    Single,
    /// Each rank owns a block of the dataset, and reshuffles it every epoch.
    Cyclic,
    /// Each rank in turn takes one sample.
    Batch,
}

choice!(SamplerKind);

/// What a loader serves, and how far ahead. `docs/loader.md` says more.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoaderOptions {
    /// The samples in one forward pass of one rank.
    pub micro_batch_size: u64,
    /// The samples in one optimiser step. The default is one micro batch on each rank.
    pub global_batch_size: Option<u64>,
    /// The first global batch size, its increment, and the samples to ramp over.
    pub rampup_batch_size: Option<[u64; 3]>,
    /// `TOKENS:GLOBAL_BATCH_SIZE` pairs.
    pub step_batch_size_schedule: Option<String>,
    /// This process's rank in its data-parallel group. The default is 0.
    pub dp_rank: Option<u64>,
    /// The size of the data-parallel group. The default is 1.
    pub dp_size: Option<u64>,
    /// How samples are divided among the ranks.
    pub sampler: SamplerKind,
    /// Deals the samples of each step to the ranks by their cost. The steps stay the same.
    pub balance: bool,
    /// Every pass gives every sample once. The default is true for validation and test splits,
    /// and for the validation file of a packing job.
    pub evaluation: Option<bool>,
    /// Whether packs are reshuffled each epoch. The default is true in training.
    pub shuffle: Option<bool>,
    /// The seed for shuffling packs, or for the cyclic sampler.
    pub seed: Option<u64>,
    /// The threads that build batches ahead. With 0, the caller builds each when it asks.
    pub num_workers: Option<usize>,
    /// The most micro batches that are built ahead.
    pub prefetch: Option<usize>,
}

/// The options that make a [`Schedule`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the manual explains each under its name")]
pub struct BatchSizes {
    pub global_batch_size: Option<u64>,
    pub rampup_batch_size: Option<[u64; 3]>,
    pub step_batch_size_schedule: Option<String>,
}

impl BatchSizes {
    /// The schedule for samples of `seq_length` tokens, or `None` if no size is given.
    pub fn schedule(&self, seq_length: Option<u64>) -> Result<Option<Schedule>> {
        let steps = self.step_batch_size_schedule.as_deref();
        Ok(Some(match (self.global_batch_size, self.rampup_batch_size, steps) {
            (None, None, None) => return Ok(None),
            (Some(size), None, None) => Schedule::constant(size)?,
            (Some(size), Some(ramp), None) => Schedule::ramp(size, ramp)?,
            (None, Some(_), None) => {
                return Err(Error::usage("`rampup_batch_size` needs a `global_batch_size`"));
            }
            (_, Some(_), Some(_)) => {
                let message = "give `rampup_batch_size` or `step_batch_size_schedule`, not both";
                return Err(Error::usage(message));
            }
            (size, None, Some(steps)) => {
                let seq_length = seq_length.ok_or_else(|| {
                    Error::usage(
                        "`step_batch_size_schedule` counts tokens, so it needs `pack_size`",
                    )
                })?;
                let schedule = Schedule::steps(steps, seq_length)?;
                let last = schedule.last_size();
                if let Some(size) = size.filter(|&size| size != last) {
                    return Err(Error::usage(format!(
                        "`global_batch_size` is {size}, but `step_batch_size_schedule` ends on {last}"
                    ))
                    .with_hint(format!("set `global_batch_size` to {last}")));
                }
                schedule
            }
        }))
    }
}

impl LoaderOptions {
    pub(crate) fn batch_sizes(&self) -> BatchSizes {
        BatchSizes {
            global_batch_size: self.global_batch_size,
            rampup_batch_size: self.rampup_batch_size,
            step_batch_size_schedule: self.step_batch_size_schedule.clone(),
        }
    }
}
