//! The target length of each BERT or T5 row, as Megatron draws it.

use trainio_shuffle::Mt19937;

use crate::order::RowShape;

const BLOCK_WORDS: usize = 1024;

/// Random words are drawn in blocks, so that skipping one needs no branch.
pub(super) struct Targets {
    random: Mt19937,
    words: [u32; BLOCK_WORDS],
    num_taken: usize,
    max_tokens: u32,
    /// One row in `period` is short. This is 2^64 / `period` rounded up, or `None` if no row is.
    reciprocal: Option<u64>,
}

impl Targets {
    pub(super) fn new(shape: RowShape, seed: u32) -> Self {
        let probability = shape.short_probability;
        let period = if probability > 0.0 { (1.0 / probability).round() as u32 } else { 0 };
        Self {
            random: Mt19937::new(seed),
            words: [0; BLOCK_WORDS],
            num_taken: BLOCK_WORDS,
            max_tokens: shape.max_tokens,
            reciprocal: u64::MAX.checked_div(period.into()).map(|it| it.wrapping_add(1)),
        }
    }

    #[inline(always)]
    pub(super) fn draw(&mut self) -> u32 {
        if self.num_taken >= BLOCK_WORDS {
            self.refill();
        }
        let word = self.words[self.num_taken];
        self.num_taken += 1;
        // Lemire's test for a multiple of the period, which needs no division.
        match self.reciprocal {
            Some(it) if it.wrapping_mul(word.into()) <= it.wrapping_sub(1) => {
                2 + word % (self.max_tokens - 1)
            }
            _ => self.max_tokens,
        }
    }

    /// Megatron draws once more after a document's last row, and drops that target.
    #[inline]
    pub(super) fn skip_if(&mut self, ends_document: bool) {
        self.num_taken += usize::from(ends_document);
    }

    #[inline(never)]
    fn refill(&mut self) {
        self.words.fill_with(|| self.random.next_u32());
        self.num_taken -= BLOCK_WORDS;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_those_of_a_division() {
        for period in [1, 2, 3, 10, 64, 1000] {
            let shape = RowShape {
                max_tokens: 509,
                min_sentences: 1,
                short_probability: 1.0 / f64::from(period),
            };
            let (mut targets, mut random) = (Targets::new(shape, 7), Mt19937::new(7));
            for number in 0..20_000 {
                let word = random.next_u32();
                assert_eq!(targets.draw(), if word % period == 0 { 2 + word % 508 } else { 509 });
                targets.skip_if(number % 7 < 3);
                (number % 7 < 3).then(|| random.next_u32());
            }
        }
    }
}
