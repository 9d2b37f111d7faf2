//! From a dataset's sample number to a source and a sample number within it.

use std::sync::Arc;

use crate::{megatron, stable};

#[derive(Clone)]
pub enum Blend {
    Single,
    Megatron(Arc<megatron::Blend>),
    Stable(Arc<stable::Schedule>),
}

impl Blend {
    /// The source of a sample, and how many samples that source has given before.
    #[inline]
    pub fn locate(&self, sample: u64) -> (usize, u64) {
        match self {
            Self::Single => (0, sample),
            Self::Megatron(blend) => blend.locate(sample),
            Self::Stable(schedule) => schedule.locate(sample),
        }
    }

    /// How many of the first `num_samples` samples each source gives.
    pub fn counts(&self, num_samples: u64) -> Vec<u64> {
        match self {
            Self::Single => vec![num_samples],
            Self::Megatron(blend) => blend.counts(num_samples),
            Self::Stable(schedule) => schedule.counts(num_samples),
        }
    }
}
