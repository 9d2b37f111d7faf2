//! Megatron's blend: each sample goes to the source that is furthest behind its share.
//!
//! The index is a series of blocks. Each holds every source's count before it (`u64`), then the
//! source of each sample (`u16`). Counting from there gives a sample's index in its source.

use bytes::Bytes;
use serde_json::json;
use trainio_core::Result;

use super::too_many;
use crate::cache::{Cache, u64_at};

/// Beyond this the index would fill a disk before anyone noticed the mistake.
const MAX_SAMPLES: u64 = 1 << 36;
/// How many samples are assigned from one shortlist of candidate sources.
const SHORTLIST_SAMPLES: usize = 32;

/// `weights / numpy.sum(weights)`, to the last bit.
pub(crate) fn normalize(weights: &[f64]) -> Vec<f64> {
    let total = pairwise_sum(weights);
    weights.iter().map(|weight| weight / total).collect()
}

fn pairwise_sum(values: &[f64]) -> f64 {
    if values.len() > 128 {
        let (first, second) = values.split_at(values.len() / 2 / 8 * 8);
        return pairwise_sum(first) + pairwise_sum(second);
    }
    let (rows, tail) = values.as_chunks::<8>();
    let add = |sums: [f64; 8], row: &[f64; 8]| std::array::from_fn(|lane| sums[lane] + row[lane]);
    let [a, b, c, d, e, f, g, h] = rows.iter().fold([0.0; 8], add);
    tail.iter().fold(((a + b) + (c + d)) + ((e + f) + (g + h)), |sum, value| sum + value)
}

pub(crate) struct Blend {
    table: Bytes,
    num_sources: usize,
}

impl Blend {
    /// Indexes the first `num_samples` samples. A source is dropped when it reaches its limit.
    pub(crate) fn new(
        weights: &[f64],
        limits: Option<&[u64]>,
        num_samples: u64,
        cache: Cache,
    ) -> Result<Self> {
        if num_samples > MAX_SAMPLES {
            return Err(too_many(num_samples, "samples"));
        }
        let index =
            cache.index("megatron-blend", json!([weights, limits, num_samples]), |tables| {
                let mut contest = Contest::new(weights, limits);
                let block_samples = block_samples(weights.len());
                let mut winners = Vec::new();
                // The last block, even if empty, holds the counts at the end of the blend.
                for start in (0..=num_samples).step_by(block_samples as usize) {
                    tables.append(&contest.counts, u64::to_le_bytes)?;
                    let end = num_samples.min(start + block_samples);
                    winners.clear();
                    for first in (start..end).step_by(SHORTLIST_SAMPLES) {
                        contest.run(first..end.min(first + SHORTLIST_SAMPLES as u64), &mut winners);
                    }
                    tables.append(&winners, u16::to_le_bytes)?;
                    cache.progress.advance(0)?;
                }
                Ok(())
            })?;
        Ok(Self { table: index.tables, num_sources: weights.len() })
    }

    pub(crate) fn locate(&self, sample: u64) -> (usize, u64) {
        let (counts, winners, place) = self.block_of(sample);
        let source = winners[place];
        let rank: u32 = winners[..place].iter().map(|&winner| u32::from(winner == source)).sum();
        let source = u16::from_le_bytes(source);
        (source.into(), u64_at(counts, source.into()) + u64::from(rank))
    }

    pub(crate) fn counts(&self, num_samples: u64) -> Vec<u64> {
        let (counts, winners, place) = self.block_of(num_samples);
        let mut counts: Vec<_> =
            (0..self.num_sources as u64).map(|at| u64_at(counts, at)).collect();
        winners[..place].iter().for_each(|&w| counts[usize::from(u16::from_le_bytes(w))] += 1);
        counts
    }

    fn block_of(&self, sample: u64) -> (&[u8], &[[u8; 2]], usize) {
        let (size, counts_bytes) = (block_samples(self.num_sources), 8 * self.num_sources);
        let start = (sample / size) as usize * (counts_bytes + 2 * size as usize);
        let (counts, winners) = self.table[start..].split_at(counts_bytes);
        (counts, winners.as_chunks().0, (sample % size) as usize)
    }
}

/// The samples per block: enough that the counts are a small part of it.
fn block_samples(num_sources: usize) -> u64 {
    (8 * num_sources as u64).max(1024)
}

#[derive(Clone, Copy)]
struct Entrant {
    weight: f64,
    /// The samples drawn from this source so far, or infinity once it is exhausted.
    num_given: f64,
    source: u16,
}

impl Entrant {
    #[inline]
    fn lag(&self, sample: u64) -> f64 {
        self.weight * sample.max(1) as i64 as f64 - self.num_given
    }
}

struct Contest<'a> {
    entrants: Vec<Entrant>,
    limits: Option<&'a [u64]>,
    counts: Vec<u64>,
    shortlist: Vec<Entrant>,
    lags: Vec<f64>,
}

impl<'a> Contest<'a> {
    fn new(weights: &[f64], limits: Option<&'a [u64]>) -> Self {
        let enter = |(&weight, source)| Entrant { weight, num_given: 0.0, source };
        let entrants = weights.iter().zip(0..).map(enter).collect();
        let counts = vec![0; weights.len()];
        Self { entrants, limits, counts, shortlist: Vec::new(), lags: Vec::new() }
    }

    /// Appends the chosen source for each of at most [`SHORTLIST_SAMPLES`] samples.
    fn run(&mut self, samples: std::ops::Range<u64>, winners: &mut Vec<u16>) {
        // At each sample, one of the `SHORTLIST_SAMPLES` sources that lag most now is undrawn. Its
        // lag only grows, so a source that never reaches the least of those lags cannot win.
        let mut bar = f64::NEG_INFINITY;
        if self.entrants.len() > 2 * SHORTLIST_SAMPLES {
            self.lags.clear();
            self.lags.extend(self.entrants.iter().map(|entrant| entrant.lag(samples.start)));
            bar = *self.lags.select_nth_unstable_by(SHORTLIST_SAMPLES - 1, |a, b| b.total_cmp(a)).1;
        }
        self.shortlist.clear();
        self.shortlist
            .extend(self.entrants.iter().filter(|entrant| entrant.lag(samples.end) >= bar));

        for sample in samples {
            let (mut place, mut most) = (0, f64::NEG_INFINITY);
            for (at, entrant) in self.shortlist.iter().enumerate() {
                let lag = entrant.lag(sample);
                place = std::hint::select_unpredictable(lag > most, at, place);
                most = if lag > most { lag } else { most };
            }
            let winner = &mut self.shortlist[place];
            let source = usize::from(winner.source);
            self.counts[source] += 1;
            winner.num_given += 1.0;
            if self.limits.is_some_and(|limits| limits[source] == self.counts[source]) {
                winner.num_given = f64::INFINITY;
            }
            self.entrants[source].num_given = winner.num_given;
            winners.push(winner.source);
        }
    }
}
