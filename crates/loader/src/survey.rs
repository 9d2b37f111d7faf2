//! Measures whole steps ahead: the samples of all ranks, where a loader builds only its own.
//!
//! A survey starts when a loader first needs one, and has threads of its own, so that it never
//! waits behind batches. It keeps a few numbers for each step, and none of the tokens.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use trainio_core::Result;
use trainio_datasets::{Counts, Dataset, Measure};

use crate::prefetch::{Prefetcher, Product};
use crate::{Sampler, Samples, balance};

/// At least this many steps, and two chunks for each thread, are measured ahead.
const MIN_STEPS_AHEAD: usize = 3;
/// The samples of a chunk are fetched together, and threads that read remote chunks mostly wait.
const NUM_REMOTE_THREADS: usize = 8;

/// How many samples are read at once.
pub(crate) fn chunk_size(dataset: &dyn Dataset) -> usize {
    const MAX_TOKENS: u64 = 1 << 20;
    (MAX_TOKENS / dataset.traits().seq_length.unwrap_or(1 << 15).max(1)).clamp(1, 128) as usize
}

impl Product for Vec<Measure> {
    fn build(dataset: &dyn Dataset, samples: &[Option<u64>]) -> Result<Self> {
        dataset.measures(samples)
    }

    fn num_bytes(&self) -> usize {
        size_of_val(&self[..])
    }
}

/// What is known of a step once all its samples are measured.
pub(crate) struct Step {
    pub counts: Counts,
    /// This rank's micro batches, if they were dealt by cost.
    pub dealt: Option<Vec<Samples>>,
}

/// A step whose chunks have been requested.
struct Requested {
    consumed: u64,
    samples: Samples,
    num_chunks_left: usize,
    measures: Result<Vec<Measure>>,
}

/// Consecutive steps: first those that are measured, then those that are requested.
pub(crate) struct Survey {
    prefetcher: Prefetcher<Vec<Measure>>,
    /// A copy, because a cyclic sampler keeps the shuffle of only one epoch.
    sampler: Sampler,
    chunk_size: usize,
    num_threads: usize,
    /// The rank to deal for, if steps are balanced.
    dp_rank: Option<u64>,
    measured: VecDeque<(u64, Result<Step>)>,
    requested: VecDeque<Requested>,
    /// The samples before the first step that is not requested.
    end: u64,
}

impl Survey {
    /// A survey from the step after `consumed` samples.
    pub(crate) fn start(
        dataset: Arc<dyn Dataset>,
        sampler: Sampler,
        consumed: u64,
        dp_rank: Option<u64>,
        num_workers: usize,
    ) -> Self {
        let num_threads = if dataset.traits().is_remote { NUM_REMOTE_THREADS } else { num_workers };
        Self {
            chunk_size: chunk_size(&*dataset),
            prefetcher: Prefetcher::start(dataset, num_threads),
            num_threads,
            sampler,
            dp_rank,
            measured: VecDeque::new(),
            requested: VecDeque::new(),
            end: consumed,
        }
    }

    /// Whether the step after `consumed` samples is one of this survey's, or the next.
    pub(crate) fn reaches(&self, consumed: u64) -> bool {
        let first_requested = self.requested.front().map_or(self.end, |step| step.consumed);
        let first = self.measured.front().map_or(first_requested, |step| step.0);
        !self.prefetcher.is_inherited() && (first..=self.end).contains(&consumed)
    }

    /// Frees the steps before the one after `consumed` samples.
    pub(crate) fn forget_before(&mut self, consumed: u64) {
        while self.measured.pop_front_if(|step| step.0 < consumed).is_some() {}
    }

    /// The step after `consumed` samples, if it is measured within the timeout `patience`. A step
    /// that could not be read has the error, which does not affect the others.
    pub(crate) fn step(&mut self, consumed: u64, patience: Duration) -> Option<&Result<Step>> {
        let began = Instant::now();
        while self.measured.back().is_none_or(|step| step.0 < consumed) {
            self.request_more();
            self.take_chunk(patience.saturating_sub(began.elapsed()))?;
        }
        let at = self.measured.binary_search_by_key(&consumed, |step| step.0).ok()?;
        Some(&self.measured[at].1)
    }

    fn request_more(&mut self) {
        let mut num_chunks: usize = self.requested.iter().map(|step| step.num_chunks_left).sum();
        let mut chunks = Vec::new();
        while (self.requested.len() < MIN_STEPS_AHEAD || num_chunks < 2 * self.num_threads)
            && self.sampler.has_step(self.end)
        {
            let (consumed, samples) = (self.end, self.sampler.step(self.end));
            let num_chunks_left = samples.len().div_ceil(self.chunk_size);
            chunks.extend(samples.chunks(self.chunk_size).map(Vec::from));
            num_chunks += num_chunks_left;
            self.end += samples.len() as u64;
            let measures = Ok(Vec::new());
            self.requested.push_back(Requested { consumed, samples, num_chunks_left, measures });
        }
        if !chunks.is_empty() {
            self.prefetcher.request(chunks);
        }
    }

    fn take_chunk(&mut self, patience: Duration) -> Option<()> {
        let oldest = self.requested.front_mut()?;
        match (self.prefetcher.take(patience)?.1, &mut oldest.measures) {
            (Ok(more), Ok(measures)) => measures.extend(more),
            (Err(error), measures @ Ok(_)) => *measures = Err(error),
            (_, Err(_)) => {}
        }
        oldest.num_chunks_left -= 1;
        if let Some(Requested { consumed, samples, measures, .. }) =
            self.requested.pop_front_if(|step| step.num_chunks_left == 0)
        {
            let step = measures.map(|measures| Step {
                counts: measures.iter().map(|measure| measure.counts).sum(),
                dealt: self.dp_rank.and_then(|dp_rank| {
                    let mut all = balance::deal_step(&self.sampler, &samples, &measures)?;
                    Some(all.swap_remove(dp_rank as usize))
                }),
            });
            self.measured.push_back((consumed, step));
        }
        Some(())
    }
}
