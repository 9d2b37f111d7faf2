//! Choosing the spans of words that BERT and T5 must predict.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::draws::{Draws, SpanLengths};
use crate::megatron::normalize;
use crate::order::RowShape;
use crate::stable::fixed_point;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Masking {
    pub masking_probability: f64,
    pub short_sequence_probability: f64,
    pub masking_max_ngram: u16,
    pub masking_do_full_word: bool,
    pub masking_do_permutation: bool,
    pub masking_use_longer_ngrams: bool,
    pub masking_use_geometric_distribution: bool,
    /// The CLS and SEP tokens are never masked.
    pub cls: Option<u32>,
    pub sep: Option<u32>,
}

impl Masking {
    pub(crate) fn row_shape(&self, max_tokens: u32, min_sentences: u32) -> RowShape {
        RowShape { max_tokens, min_sentences, short_probability: self.short_sequence_probability }
    }

    /// How many of `num_tokens` tokens the stable order masks.
    pub(crate) fn stable_budget(&self, num_tokens: usize) -> usize {
        let scaled = num_tokens as u64 * fixed_point(self.masking_probability);
        (((scaled + (1 << 31)) >> 32) as usize).max(1)
    }

    /// How many tokens Megatron masks. Its budget is a real number, which is rounded down.
    fn megatron_budget(&self, num_tokens: usize, target: u32) -> usize {
        let of_tokens = (num_tokens as f64 * self.masking_probability).round_ties_even().max(1.0);
        (self.masking_probability * f64::from(target)).min(of_tokens) as usize
    }
}

impl SpanLengths {
    pub(crate) fn new(masking: &Masking) -> Self {
        const ONE: u64 = 1 << 48;
        let max_words = u64::from(masking.masking_max_ngram);
        let mut chances = normalize(&Vec::from_iter((1..=max_words).map(|n| 1.0 / n as f64)));
        let mut weights = Vec::from_iter((1..=max_words).map(|n| ONE / n));
        if masking.masking_use_geometric_distribution {
            let mut rest = ONE;
            for (weight, n) in weights.iter_mut().zip(1..) {
                *weight = if n == max_words { rest } else { rest / 5 };
                rest -= *weight;
            }
        } else if masking.masking_use_longer_ngrams {
            chances.reverse();
            weights.reverse();
        }
        let mut numpy_sums = running_sums(normalize(&chances));
        let total = numpy_sums[numpy_sums.len() - 1];
        numpy_sums.iter_mut().for_each(|sum| *sum /= total);
        let is_geometric = masking.masking_use_geometric_distribution;
        Self { is_geometric, numpy_sums, weight_sums: running_sums(weights) }
    }

    pub(crate) fn mean_words(&self) -> f64 {
        let total = self.weight_sums[self.weight_sums.len() - 1] as f64;
        1.0 + self.weight_sums.iter().map(|&sum| 1.0 - sum as f64 / total).sum::<f64>()
    }
}

fn running_sums<T: Copy + std::ops::Add<Output = T>>(mut values: Vec<T>) -> Vec<T> {
    (1..values.len()).for_each(|at| values[at] = values[at - 1] + values[at]);
    values
}

/// Chooses spans in one sample after another.
pub(super) struct Masker<'a> {
    masking: &'a Masking,
    vocabulary: &'a Vocabulary,
    lengths: SpanLengths,
    /// The positions that may be masked. Words and spans are ranges of these.
    maskable: Vec<u32>,
    /// Where each word starts, then the end of the last.
    word_starts: Vec<u32>,
    candidates: Vec<u32>,
    is_taken: Vec<bool>,
    /// The most tokens that one call of `choose` takes.
    pub budget: usize,
}

impl<'a> Masker<'a> {
    pub(super) fn new(masking: &'a Masking, vocabulary: &'a Vocabulary) -> Self {
        Self {
            masking,
            vocabulary,
            lengths: SpanLengths::new(masking),
            maskable: Vec::new(),
            word_starts: Vec::new(),
            candidates: Vec::new(),
            is_taken: Vec::new(),
            budget: 0,
        }
    }

    /// Finds the words of a sample.
    pub(super) fn start(&mut self, ids: &[i64], target: u32, draws: &Draws) {
        let [cls, sep] = [self.masking.cls, self.masking.sep].map(|id| id.map_or(-1, i64::from));
        let (is_megatron, whole_words) = (draws.is_megatron(), self.masking.masking_do_full_word);
        self.maskable.resize(ids.len(), 0);
        self.word_starts.resize(ids.len() + 1, 0);
        let (mut num_maskable, mut num_words, mut is_word_open) = (0, 0, false);
        for (&id, position) in ids.iter().zip(0..) {
            if id == cls || id == sep {
                // In Megatron a word continues across a separator.
                is_word_open &= is_megatron;
                continue;
            }
            // Write always and advance conditionally, since a branch would be mispredicted.
            self.word_starts[num_words] = num_maskable as u32;
            num_words += usize::from(!(is_word_open & self.vocabulary.continues_word[id as usize]));
            self.maskable[num_maskable] = position;
            (num_maskable, is_word_open) = (num_maskable + 1, whole_words);
        }
        self.word_starts[num_words] = num_maskable as u32;
        self.word_starts.truncate(num_words + 1);
        self.maskable.truncate(num_maskable);
        self.is_taken.clear();
        self.is_taken.resize(num_maskable, false);
        self.budget = match is_megatron {
            true => self.masking.megatron_budget(ids.len(), target),
            false => self.masking.stable_budget(num_maskable),
        };
    }

    /// Chooses up to `max_spans` unused spans, and calls `each` with the positions of each.
    pub(super) fn choose(
        &mut self,
        draws: &mut Draws,
        max_spans: usize,
        mut each: impl FnMut(&[u32], &mut Draws),
    ) {
        let num_words = self.word_starts.len() - 1;
        self.candidates.clear();
        self.candidates.extend(0..num_words as u32);
        let (mut num_left, mut num_spans) = (self.budget, 0);
        for place in 0..num_words {
            if num_left == 0 || num_spans == max_spans {
                break;
            }
            let first = draws.shuffled(&mut self.candidates, place) as usize;
            let end = (first + draws.span_words(&self.lengths)).min(num_words);
            let may_cross = draws.is_megatron();
            let Some(span) = self.longest_span(first..end, num_left, may_cross) else { continue };
            if !self.is_taken[span.clone()].contains(&true) {
                self.is_taken[span.clone()].fill(true);
                (num_left, num_spans) = (num_left - span.len(), num_spans + 1);
                each(&self.maskable[span], draws);
            }
        }
        // If no word fits the budget, mask one token, so that the sample still has a loss.
        if !draws.is_megatron() && !self.maskable.is_empty() && !self.is_taken.contains(&true) {
            let piece = draws.below(self.maskable.len());
            self.is_taken[piece] = true;
            each(&self.maskable[piece..=piece], draws);
        }
    }

    /// The longest prefix of `words` that fits in `max_tokens`.
    #[inline]
    fn longest_span(
        &self,
        words: Range<usize>,
        max_tokens: usize,
        may_cross: bool,
    ) -> Option<Range<usize>> {
        let start = self.word_starts[words.start] as usize;
        let ends = self.word_starts[words.start + 1..=words.end].iter().rev();
        ends.map(|&end| start..end as usize).find(|span| {
            let width = (self.maskable[span.end - 1] - self.maskable[start]) as usize + 1;
            span.len() <= max_tokens && (may_cross || width == span.len())
        })
    }

    /// With `masking_do_permutation`, chooses more spans and shuffles their tokens. `each` gets
    /// every position in them, and its original id.
    pub(super) fn permute(
        &mut self,
        ids: &mut [i64],
        draws: Draws,
        mut each: impl FnMut(usize, i64),
    ) {
        if !self.masking.masking_do_permutation {
            return;
        }
        let (mut draws, mut positions) = (draws.into_stable(), Vec::new());
        self.choose(&mut draws, usize::MAX, |span, _| {
            positions.extend(span.iter().map(|&position| position as usize));
        });
        positions.iter().for_each(|&position| each(position, ids[position]));
        for last in (1..positions.len()).rev() {
            ids.swap(positions[last], positions[draws.below(last + 1)]);
        }
    }
}
