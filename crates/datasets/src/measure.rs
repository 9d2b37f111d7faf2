//! What a sample adds to a step: its counts, for the loss, and its cost, for balancing ranks.

use std::iter::Sum;
use std::ops::{Add, Mul};

use trainio_core::Sample;

/// A sequence of n tokens costs about n * (n + this). Attention costs as much as the rest of a
/// layer at 6 times the hidden size, which is taken to be 4,096. Full packs have the same linear
/// term, so the hidden size hardly changes which of them is the more costly.
const LINEAR_COST: u64 = 6 * 4096;

/// What some samples hold, without padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The terms of the loss, after any shift of the labels.
    pub num_trained_tokens: u64,
    /// The tokens that the model reads.
    pub num_tokens: u64,
    /// The chats, pairs or labelled replies in packs, or else the windows or rows.
    pub num_samples: u64,
    /// The samples that are preference pairs.
    pub num_pairs: u64,
}

impl Counts {
    /// The counts of one window or row.
    pub(crate) fn of_one(num_trained_tokens: usize, num_tokens: usize) -> Self {
        let [num_trained_tokens, num_tokens] = [num_trained_tokens, num_tokens].map(|it| it as u64);
        Self { num_trained_tokens, num_tokens, num_samples: 1, num_pairs: 0 }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            num_trained_tokens: self.num_trained_tokens + other.num_trained_tokens,
            num_tokens: self.num_tokens + other.num_tokens,
            num_samples: self.num_samples + other.num_samples,
            num_pairs: self.num_pairs + other.num_pairs,
        }
    }
}

impl Mul<u64> for Counts {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self {
            num_trained_tokens: self.num_trained_tokens * factor,
            num_tokens: self.num_tokens * factor,
            num_samples: self.num_samples * factor,
            num_pairs: self.num_pairs * factor,
        }
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}

/// The counts and the cost of one sample of a dataset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Measure {
    /// What it holds.
    pub counts: Counts,
    /// The time that a model takes for it, in a unit that only serves to compare samples.
    pub cost: u64,
}

impl Measure {
    /// The measure of a sample that is served as it is, with each sequence kept apart.
    pub(crate) fn of(sample: &Sample) -> Self {
        let num_pairs = sample.num_pairs();
        let counts = Counts {
            num_trained_tokens: sample.trained.iter().map(|&it| u64::from(it)).sum(),
            num_tokens: sample.ids.len() as u64,
            num_samples: (sample.ends.len() - num_pairs) as u64,
            num_pairs: num_pairs as u64,
        };
        Self { counts, cost: cost_of(sample.sequences().map(|sequence| sequence.len())) }
    }
}

/// The cost of sequences with these lengths, which do not attend to each other.
pub(crate) fn cost_of(lengths: impl Iterator<Item = usize>) -> u64 {
    lengths.map(|length| length as u64 * (length as u64 + LINEAR_COST)).sum()
}
