//! Exact distributions of lengths.

use std::collections::BTreeMap;

use serde::Serialize;

/// Lengths below this are counted in an array, which is quicker than a map.
const SHORT: u64 = 1 << 16;

/// How often each length occurs. There are few distinct long lengths, so this stays small.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    short: Vec<u64>,
    long: BTreeMap<u64, u64>,
}

/// Exact length statistics. Percentiles use the nearest-rank method.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[expect(missing_docs, reason = "the names are those of the statistics")]
pub struct Lengths {
    pub min: u64,
    pub p10: u64,
    pub median: u64,
    pub p90: u64,
    pub p99: u64,
    pub max: u64,
    pub mean: f64,
}

impl Histogram {
    /// Counts one occurrence of `length`.
    #[inline]
    pub fn add(&mut self, length: u64) {
        match self.short.get_mut(length as usize) {
            Some(count) => *count += 1,
            None if length < SHORT => {
                self.short.resize(length as usize, 0);
                self.short.push(1);
            }
            None => *self.long.entry(length).or_default() += 1,
        }
    }

    /// How often `length` occurs.
    pub fn count_of(&self, length: u64) -> u64 {
        self.short.get(length as usize).or(self.long.get(&length)).copied().unwrap_or(0)
    }

    /// Each length that occurs and how often, shortest first.
    pub fn counts(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        let long = self.long.iter().map(|(&length, &count)| (length, count));
        (0..).zip(self.short.iter().copied()).filter(|&(_, count)| count > 0).chain(long)
    }

    /// The percentiles and the mean, unless nothing was counted.
    pub fn lengths(&self) -> Option<Lengths> {
        let total: u64 = self.counts().map(|(_, count)| count).sum();
        let sum: u128 = self.counts().map(|(it, count)| u128::from(it) * u128::from(count)).sum();
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((total * percent).div_ceil(100), 0);
            self.counts().find_map(|(length, count)| {
                seen += count;
                (seen >= rank).then_some(length)
            })
        };
        Some(Lengths {
            min: percentile(0)?,
            p10: percentile(10)?,
            median: percentile(50)?,
            p90: percentile(90)?,
            p99: percentile(99)?,
            max: percentile(100)?,
            mean: sum as f64 / total as f64,
        })
    }
}
