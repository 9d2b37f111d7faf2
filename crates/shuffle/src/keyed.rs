//! Shuffles that need no table: the item at each position is computed from a key, in constant time.
//!
//! Resumed training runs depend on these values, so none of them may ever change.
//!
//! ```
//! use trainio_shuffle::keyed::{Key, Permutation};
//!
//! let (seed, epoch) = (1234, 7);
//! let order = Permutation::new(1_000_000_000_000, Key::new(seed).with(epoch));
//! assert_ne!(order.get(0), order.get(1));
//! ```

use crate::StableRandom;

/// The step between the states of [`StableRandom`].
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// A seed from which any number of unrelated seeds derive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The key for a user's seed.
    pub fn new(seed: u64) -> Self {
        Self(StableRandom::new(seed).word())
    }

    /// Derives the key for one epoch, sample or purpose.
    #[inline]
    #[must_use]
    pub fn with(self, label: u64) -> Self {
        Self(StableRandom::new(self.0.wrapping_add(label.wrapping_mul(STEP))).word())
    }

    /// The stream of draws for this key. Use a key either for draws or to derive others.
    #[inline]
    pub fn random(self) -> StableRandom {
        StableRandom::new(self.0)
    }

    /// The key as a number, to identify what was built from it.
    pub fn bits(self) -> u64 {
        self.0
    }
}

/// A random order of `0..len`.
///
/// It is a Feistel network over the next power of two, applied again until the value is in range.
/// Its rounds use addition, because the usual XOR would give only even permutations.
#[derive(Clone, Copy, Debug)]
pub struct Permutation {
    len: u64,
    key: Key,
    low_bits: u32,
    high_bits: u32,
    num_double_rounds: u64,
}

impl Permutation {
    /// The permutation that `key` selects.
    #[inline]
    pub fn new(len: u64, key: Key) -> Self {
        let bits = (u64::BITS - len.saturating_sub(1).leading_zeros()).max(4);
        // A round mixes in only as many bits as a half has, so narrow networks need more.
        let num_double_rounds = match bits {
            ..10 => 12,
            10..20 => 6,
            _ => 3,
        };
        Self { len, key, low_bits: bits / 2, high_bits: bits - bits / 2, num_double_rounds }
    }

    /// The item at position `place`.
    ///
    /// # Panics
    /// If `place` is not below the length.
    #[inline]
    pub fn get(&self, place: u64) -> u64 {
        assert!(place < self.len, "place {place} is outside a permutation of {}", self.len);
        let mut item = self.scramble(place);
        while item >= self.len {
            item = self.scramble(item);
        }
        item
    }

    #[inline]
    fn scramble(&self, value: u64) -> u64 {
        let (low_mask, high_mask) = ((1 << self.low_bits) - 1, (1 << self.high_bits) - 1);
        let (mut low, mut high) = (value & low_mask, value >> self.low_bits);
        for round in 0..self.num_double_rounds {
            high = high.wrapping_add(self.key.with((2 * round) << 32 | low).0) & high_mask;
            low = low.wrapping_add(self.key.with((2 * round + 1) << 32 | high).0) & low_mask;
        }
        high << self.low_bits | low
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::hash::Hash;

    use super::*;

    fn order(len: u64, seed: u64) -> Vec<u64> {
        let permutation = Permutation::new(len, Key::new(seed));
        (0..len).map(|place| permutation.get(place)).collect()
    }

    /// Asserts that chi-squared is within five standard deviations of its mean.
    fn assert_uniform<T: Hash + Eq>(num_cells: usize, outcomes: impl Iterator<Item = T>) {
        let mut counts = HashMap::new();
        outcomes.for_each(|outcome| *counts.entry(outcome).or_insert(0.0) += 1.0);
        assert_eq!(counts.len(), num_cells);
        let expected = counts.values().sum::<f64>() / num_cells as f64;
        let score: f64 = counts.values().map(|count| (count - expected).powi(2) / expected).sum();
        let freedom = (num_cells - 1) as f64;
        assert!(score < freedom + 5.0 * (2.0 * freedom).sqrt(), "{score} for {num_cells} cells");
    }

    #[test]
    fn every_item_comes_once() {
        for len in (0..300).chain([511, 512, 513, 4097, (1 << 19) + 1]) {
            let mut items = order(len, len);
            items.sort_unstable();
            assert!(items.into_iter().eq(0..len));
        }
    }

    #[test]
    fn any_length_works() {
        for len in (1..64).flat_map(|bits| [(1 << bits) + 1, u64::MAX >> (bits - 1)]) {
            let permutation = Permutation::new(len, Key::new(len));
            let [first, last] = [0, len - 1].map(|place| permutation.get(place));
            assert!(first < len && last < len && first != last);
        }
    }

    #[test]
    fn every_order_of_a_few_items_is_equally_likely() {
        for (len, num_orders) in [(2, 2), (3, 6), (4, 24), (5, 120)] {
            assert_uniform(num_orders, (0..24_000).map(|seed| order(len, seed)));
        }
    }

    #[test]
    fn an_item_says_nothing_of_its_neighbour() {
        for len in [640, 3200, 1 << 20, 32 << 35] {
            let permutation = Permutation::new(len, Key::new(0));
            let pair = |order: Permutation, at| [at, at + 1].map(|place| order.get(place));
            let across_keys =
                (0..30_000).map(|seed| pair(Permutation::new(len, Key::new(seed)), 0));
            assert_uniform(256, across_keys.map(|items| items.map(|item| item / (len / 16))));
            if len > 100_000 {
                let along = (0..30_000).map(|place| pair(permutation, 2 * place));
                assert_uniform(256, along.map(|items| items.map(|item| item % 16)));
            }
        }
    }

    #[test]
    fn the_orders_are_frozen() {
        assert_eq!(order(10, 1234), [1, 8, 7, 0, 9, 3, 5, 4, 6, 2]);
        let item = |len| Permutation::new(len, Key::new(1234).with(5)).get(999);
        assert_eq!([1000, 100_000, u64::MAX].map(item), [346, 56607, 3632223410192159605]);
    }
}
