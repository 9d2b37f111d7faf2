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
    /// Below 1/3 this takes logarithms, whose last bit is the platform's, as it is for NumPy.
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
