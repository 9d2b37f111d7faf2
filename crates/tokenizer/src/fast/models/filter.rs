//! A Bloom filter: a small set of numbers with false positives but no false negatives.

pub(super) struct Filter {
    words: Box<[u64]>,
}

impl Filter {
    /// An empty filter, with at least `bits_per_key` for each of `num_keys`.
    pub(super) fn new(num_keys: usize, bits_per_key: usize) -> Self {
        Self { words: vec![0; (num_keys * bits_per_key / 64).next_power_of_two()].into() }
    }

    /// A key has two bits in one word, so a test reads memory once.
    #[inline(always)]
    fn locate(&self, key: u64) -> (usize, u64) {
        let hash = scramble(key);
        ((hash >> 32) as usize & (self.words.len() - 1), 1 << (hash >> 58) | 1 << (hash >> 52 & 63))
    }

    pub(super) fn insert(&mut self, key: u64) {
        let (index, bits) = self.locate(key);
        self.words[index] |= bits;
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, key: u64) {
        trainio_cpu::prefetch(self.words.as_ptr().wrapping_add(self.locate(key).0));
    }

    #[inline(always)]
    pub(super) fn may_contain(&self, key: u64) -> bool {
        let (index, bits) = self.locate(key);
        self.words[index] & bits == bits
    }
}

/// A hash whose upper half is well mixed.
#[inline(always)]
pub(super) fn scramble(key: u64) -> u64 {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
