//! The search for the fastest batch size that fits in memory.
//!
//! The next size depends only on the trials so far, so ranks that record the same outcomes try the
//! same sizes. The size doubles until throughput is lower twice in a row or memory runs out. In the
//! second case the search bisects to find the memory limit, subtracts a safety margin, and runs
//! that size too, so the answer is always a size that has run.

use std::collections::BTreeMap;

use trainio_core::{Error, Result};

/// The batch size is limited so that the dataset has at least this many batches.
const MIN_NUM_BATCHES: u64 = 5;
/// A throughput above this fraction of the best counts as equal to it, and the larger size wins.
const AS_FAST: f64 = 0.95;
/// A throughput below this fraction of the best counts as slower, rather than as noise.
const SLOWER: f64 = 0.9;
/// Bisection ends when the largest size that fits is known to within `size / RESOLUTION`.
const RESOLUTION: u64 = 32;
/// The answer stays `size / MARGIN` below the largest size that fit, to leave memory for
/// fragmentation and longer samples.
const MARGIN: u64 = 20;

/// A search in progress. Alternate [`Self::next_size`] and [`Self::record`], then call
/// [`Self::best`].
#[derive(Clone, Debug)]
pub struct BatchSizeSearch {
    max_size: u64,
    /// The throughput, in samples per second, of each size that ran and is smaller than
    /// `too_large`.
    rates: BTreeMap<u64, f64>,
    /// The smallest size that ran out of memory.
    too_large: Option<u64>,
}

impl BatchSizeSearch {
    /// A search up to a fifth of `num_rows` and up to `max_size`, over at most `max_trials` powers
    /// of two. Size 1 is always tried.
    pub fn new(num_rows: u64, max_size: Option<u64>, max_trials: u32) -> Result<Self> {
        if max_size == Some(0) || max_trials == 0 {
            return Err(Error::usage("`max_batch_size` and `max_trials` must be at least 1"));
        }
        let by_trials = 1 << (max_trials - 1).min(62);
        let max_size = (num_rows / MIN_NUM_BATCHES).min(max_size.unwrap_or(u64::MAX));
        Ok(Self { max_size: max_size.min(by_trials), rates: BTreeMap::new(), too_large: None })
    }

    /// The size to run next, or `None` once the search is over.
    pub fn next_size(&self) -> Option<u64> {
        let Some(&largest) = self.rates.keys().next_back() else {
            return (self.too_large != Some(1)).then_some(1);
        };
        let is_slowing = self.is_slowing();
        let Some(too_large) = self.too_large else {
            return (!is_slowing && largest <= self.max_size / 2).then(|| largest * 2);
        };
        let gap = too_large - largest;
        if !is_slowing && gap > (largest / RESOLUTION).max(1) {
            return Some(largest + gap / 2);
        }
        let safe = self.largest_safe_size();
        (self.fastest_up_to(u64::MAX) > Some(safe) && !self.rates.contains_key(&safe))
            .then_some(safe)
    }

    /// Records the throughput of `size` in samples per second. `None` means that it ran out of
    /// memory.
    pub fn record(&mut self, size: u64, rate: Option<f64>) -> Result<()> {
        match rate {
            Some(rate) if rate.is_nan() || rate < 0.0 => {
                let found = format!("batch size {size} was measured at {rate} samples a second");
                return Err(Error::bad_input(found));
            }
            Some(rate) => drop(self.rates.insert(size, rate)),
            None => self.too_large = Some(self.too_large.map_or(size, |known| known.min(size))),
        }
        // A size that ran is not to be trusted once a smaller one has failed.
        self.rates.retain(|&size, _| self.too_large.is_none_or(|too_large| size < too_large));
        Ok(())
    }

    /// The answer, or an error if no size has run.
    pub fn best(&self) -> Result<u64> {
        self.fastest_up_to(self.largest_safe_size()).ok_or_else(|| {
            Error::unsupported("even a batch of 1 runs out of memory")
                .with_hint("use a smaller model, shorter samples or a lower precision")
        })
    }

    fn largest_safe_size(&self) -> u64 {
        match (self.too_large, self.rates.keys().next_back()) {
            (Some(_), Some(largest)) => largest - largest / MARGIN,
            _ => u64::MAX,
        }
    }

    fn best_rate_up_to(&self, size: u64) -> f64 {
        self.rates.range(..=size).map(|(_, &rate)| rate).fold(0.0, f64::max)
    }

    fn fastest_up_to(&self, size: u64) -> Option<u64> {
        let enough = self.best_rate_up_to(size) * AS_FAST;
        self.rates.range(..=size).rfind(|&(_, &rate)| rate >= enough).map(|(&size, _)| size)
    }

    fn is_slowing(&self) -> bool {
        let slow = self.best_rate_up_to(u64::MAX) * SLOWER;
        self.rates.values().rev().take(2).all(|&rate| rate < slow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer, and the sizes that ran.
    fn run(mut rate: impl FnMut(u64) -> Option<f64>) -> (Result<u64>, Vec<u64>) {
        let (mut search, mut ran) = (BatchSizeSearch::new(1 << 30, None, 20).unwrap(), Vec::new());
        for _ in 0..200 {
            let Some(size) = search.next_size() else { return (search.best(), ran) };
            let outcome = rate(size);
            ran.extend(outcome.map(|_| size));
            search.record(size, outcome).unwrap();
        }
        panic!("the search does not end");
    }

    #[test]
    fn the_answer_has_run_and_is_just_below_the_edge_of_memory() {
        for edge in 1..3000 {
            let (best, ran) = run(|size| (size <= edge).then_some(size as f64));
            let best = best.unwrap();
            assert!(ran.contains(&best) && best <= edge - edge / MARGIN, "{edge}: {best}");
            assert!(best * 10 >= edge * 9, "{edge}: {best}");
        }
    }

    #[test]
    fn memory_that_shrinks_meanwhile_still_gives_a_size_that_ran() {
        let mut edge = 1000;
        let (best, ran) = run(|size| {
            edge = (edge - 45).max(100);
            (size <= edge).then_some(size as f64)
        });
        assert!(ran.contains(&best.unwrap()));
    }

    #[test]
    fn one_dip_does_not_end_the_search_and_two_do() {
        let rate = |size| match size {
            2 => 0.5,
            ..=64 => size as f64,
            _ => 10.0,
        };
        let (best, ran) = run(|size| Some(rate(size)));
        assert_eq!((best, ran.last()), (Ok(64), Some(&256)));
    }

    #[test]
    fn nothing_fits_or_everything_does() {
        assert!(run(|_| None).0.is_err());
        assert_eq!(run(|_| Some(f64::INFINITY)).0, Ok(1 << 19));
    }
}
