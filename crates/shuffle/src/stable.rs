//! trainio's own generator. A seed must always give the same files, so no draw may ever change.

/// SplitMix64 with unbiased bounded draws: the same stream on every platform and in every version.
#[derive(Clone, Debug)]
pub struct StableRandom(u64);

impl StableRandom {
    /// The generator for `seed`. Neighbouring seeds give unrelated streams.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The next 64 bits.
    #[inline]
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number below `end`, each equally likely, by Lemire's method. An `end` of 0 gives 0.
    #[inline]
    pub fn below(&mut self, end: u64) -> u64 {
        loop {
            let product = u128::from(self.word()) * u128::from(end);
            let fraction = product as u64;
            if fraction >= end || fraction >= end.wrapping_neg() % end {
                return (product >> 64) as u64;
            }
        }
    }

    /// Puts `items` in random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_those_of_splitmix64() {
        let mut random = StableRandom::new(0);
        assert_eq!([random.word(), random.word()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn bounded_draws_never_change() {
        let mut random = StableRandom::new(42);
        assert_eq!([1, 10, 1000].map(|end| random.below(end)), [0, 1, 278]);
        // About half of the draws for this range are rejected.
        let draws = [(1 << 63) + 1; 3].map(|end| random.below(end));
        assert_eq!(draws, [8007990562831494531, 2014432356388812462, 7384525663493887954]);
        assert_eq!(random.below(0), 0);
    }

    #[test]
    fn shuffles_never_change() {
        let mut items = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
        StableRandom::new(42).shuffle(&mut items);
        assert_eq!(items, [8, 3, 6, 5, 4, 0, 9, 2, 1, 7]);
    }
}
