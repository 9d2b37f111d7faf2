//! NumPy's legacy generator, whose stream NumPy has frozen.

use crate::{Mt19937, double_word};

/// `np.random.RandomState(seed)`, which is also the global generator after `np.random.seed(seed)`.
#[derive(Clone, Debug)]
pub struct NumpyRandom(Mt19937);

impl NumpyRandom {
    /// The generator for an integer seed. NumPy accepts none beyond 32 bits.
    pub fn new(seed: u32) -> Self {
        Self(Mt19937::new(seed))
    }

    /// The next 32 bits.
    #[inline]
    pub fn word(&mut self) -> u32 {
        self.0.next_u32()
    }

    /// `random()`: a number in `[0, 1)`.
    #[inline]
    pub fn unit(&mut self) -> f64 {
        let (high, low) = (self.word() >> 5, self.word() >> 6);
        (u64::from(high) << 26 | u64::from(low)) as f64 / (1u64 << 53) as f64
    }

    /// `randint(0, max + 1)`. A `max` of 0 draws nothing.
    #[inline]
    pub fn upto(&mut self, max: u64) -> u64 {
        if max == 0 {
            return 0;
        }
        let mask = u64::MAX >> max.leading_zeros();
        loop {
            let bits = if max >> 32 == 0 { self.word().into() } else { double_word(&mut self.0) };
            if bits & mask <= max {
                return bits & mask;
            }
        }
    }

    /// `shuffle(items)`.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.upto(last as u64) as usize);
        }
    }

    /// `permutation(len)`.
    pub fn permutation(&mut self, len: u32) -> Vec<u32> {
        let mut order: Vec<u32> = (0..len).collect();
        self.shuffle(&mut order);
        order
    }

    /// `choice(len(p), p=p)`, for probabilities that NumPy accepts. Even one choice costs a draw.
    pub fn pick(&mut self, probabilities: &[f64]) -> usize {
        let unit = self.unit();
        let total: f64 = probabilities.iter().sum();
        let mut sum = 0.0;
        let is_passed = |probability: &&f64| {
            sum += **probability;
            sum / total <= unit
        };
        probabilities.iter().take_while(is_passed).count()
    }

    /// `geometric(p)`, for `p` in `(0, 1]`: the number of trials up to the first success.
    ///
    /// Below 1/3 this uses logarithms, whose last bit depends on the platform, as in NumPy.
    pub fn geometric(&mut self, p: f64) -> u64 {
        let unit = self.unit();
        if p < 1.0 / 3.0 {
            return ((1.0 - unit).ln() / (1.0 - p).ln()).ceil() as u64;
        }
        let (mut num_trials, mut term, mut sum) = (1, p, p);
        // Rounding can leave the sum of the whole series just short of the draw.
        while unit > sum && sum + term > sum {
            term *= 1.0 - p;
            sum += term;
            num_trials += 1;
        }
        num_trials
    }
}

/// Every expected value was printed by NumPy 2.4.
#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    #[test]
    fn permutations_follow_each_other_and_one_item_draws_nothing() {
        let mut random = NumpyRandom::new(0);
        assert_eq!(random.permutation(10), [2, 8, 4, 9, 1, 6, 7, 3, 0, 5]);
        assert_eq!(random.permutation(1), [0]);
        assert_eq!(random.permutation(5), [1, 0, 2, 3, 4]);
    }

    #[test]
    fn units_have_all_53_bits() {
        let mut random = NumpyRandom::new(1234);
        assert_eq!([random.unit(), random.unit()], [0.1915194503788923, 0.6221087710398319]);
    }

    #[test]
    fn bounded_draws_take_no_word_or_one_or_two() {
        let mut random = NumpyRandom::new(1234);
        let narrow = [0, 1, 5, 0, 1000, u32::MAX.into()].map(|max| random.upto(max));
        assert_eq!(narrow, [0, 1, 3, 0, 294, 3512589365]);
        let wide = [1 << 32, (1 << 40) + 7, u64::MAX, 9].map(|max| random.upto(max));
        assert_eq!(wide, [2629000564, 656147994617, 14388014065883863729, 7]);
    }

    #[test]
    fn a_pick_takes_one_unit_even_without_a_choice() {
        let mut random = NumpyRandom::new(7);
        let picks = from_fn(|_| random.pick(&[0.48, 0.24, 0.16, 0.12]));
        assert_eq!(picks, [0, 2, 0, 2, 3, 1, 1, 0, 0, 1, 1, 2]);
        assert_eq!((random.pick(&[1.0]), random.unit()), (0, 0.06593634690590511));
    }

    #[test]
    fn geometric_draws_match_by_both_methods() {
        let draws = |p| {
            let mut random = NumpyRandom::new(7);
            from_fn(|_| random.geometric(p))
        };
        assert_eq!(draws(0.2), [1, 7, 3, 6, 18, 4, 4, 1, 2, 4, 6, 8]);
        assert_eq!(draws(0.5), [1, 3, 1, 2, 6, 2, 2, 1, 1, 1, 2, 3]);
    }
}
