//! BERT and T5 rows in the stable order.
//!
//! Each document is cut into rows once, and every epoch serves all rows in a keyed order of its
//! own. A row holds whole sentences and is never trimmed. Only a sentence that no row could hold
//! is cut, because a cut sentence would reveal the order of the two segments.
//!
//! The index has two `u64` per row: its first sentence, then its offset in that sentence (low
//! half) and its length (high half).

use bytes::Bytes;
use serde_json::json;
use trainio_core::Result;
use trainio_shuffle::EpochOrder;
use trainio_shuffle::keyed::Key;

use super::{Purpose, fixed_point};
use crate::LeftOut;
use crate::cache::{Cache, Index, Tables, u64_at};
use crate::corpus::Corpus;
use crate::order::{Epoch, Extent, Located, RowShape, Samples};

const ROWS_PER_WRITE: usize = 1 << 14;

pub(crate) struct Rows {
    order: EpochOrder,
    table: Bytes,
    epoch: Epoch,
}

impl Rows {
    pub(crate) fn new(
        corpus: &Corpus,
        extent: &Extent,
        shape: RowShape,
        key: Key,
        cache: Cache,
    ) -> Result<Self> {
        let inputs = json!([super::VERSION, corpus.fingerprint(), extent, shape, key.bits()]);
        let Index { tables: table, facts: epoch } = cache.index("rows", inputs, |tables| {
            corpus.check(&extent.sequences, cache.progress)?;
            write_index(corpus, extent, shape, key, tables, cache)
        })?;
        let order = EpochOrder::Keyed(epoch.num_samples, Purpose::SampleOrder.under(key));
        Ok(Self { order, table, epoch })
    }
}

fn write_index(
    corpus: &Corpus,
    extent: &Extent,
    shape: RowShape,
    key: Key,
    tables: &mut Tables,
    cache: Cache,
) -> Result<Epoch> {
    let mut random = Purpose::Targets.under(key).random();
    let mut draw_target = || match random.word() >> 32 < fixed_point(shape.short_probability) {
        true => 2 + random.below(u64::from(shape.max_tokens) - 1) as u32,
        false => shape.max_tokens,
    };
    let [mut empty, mut too_short] = RowShape::unusable_documents();
    let mut lone_tokens = LeftOut::new("rows of one token, which cannot make two segments");
    let (mut lengths, mut entries, mut num_rows) = (Vec::new(), Vec::new(), 0);

    corpus.for_each_document(&extent.documents, cache.progress, |document| {
        match document.lengths().filter(|&length| length > 0).count() {
            0 => empty.add_document(0),
            count if count < shape.min_sentences as usize => {
                too_short.add_document(document.num_tokens());
            }
            _ => {
                lengths.clear();
                lengths.extend(document.lengths());
                let mut cutter = Cutter { lengths: &lengths, shape, sentence: 0, offset: 0 };
                while cutter.sentence < lengths.len() {
                    let (sentence, offset) = (cutter.sentence as u64, u64::from(cutter.offset));
                    let num_tokens = u64::from(cutter.take_row(draw_target()));
                    if num_tokens < u64::from(shape.min_sentences) {
                        lone_tokens.num_tokens += num_tokens;
                        continue;
                    }
                    entries.extend([document.first_sequence + sentence, num_tokens << 32 | offset]);
                    num_rows += 1;
                }
            }
        }
        if entries.len() >= 2 * ROWS_PER_WRITE {
            tables.append(&entries, u64::to_le_bytes)?;
            entries.clear();
        }
        Ok(())
    })?;
    tables.append(&entries, u64::to_le_bytes)?;
    Epoch::of_rows(num_rows, extent, &[empty, too_short, lone_tokens])
}

/// A cursor in a document, which advances row by row.
struct Cutter<'a> {
    lengths: &'a [u32],
    shape: RowShape,
    sentence: usize,
    offset: u32,
}

impl Cutter<'_> {
    /// Moves past the next row and returns its length. A row exceeds `target` only to reach
    /// `min_sentences`, or to keep the next row from having fewer.
    fn take_row(&mut self, target: u32) -> u32 {
        let RowShape { max_tokens, min_sentences, .. } = self.shape;
        let (mut num_tokens, mut num_sentences) = (0, 0);
        while let Some(&length) = self.lengths.get(self.sentence) {
            let rest = length - self.offset;
            let num_sentences_left = self.lengths.len() - self.sentence;
            let would_strand = num_sentences_left < min_sentences as usize;
            let limit =
                if num_sentences < min_sentences || would_strand { max_tokens } else { target };
            if num_tokens + rest <= limit {
                (num_tokens, num_sentences) =
                    (num_tokens + rest, num_sentences + u32::from(rest > 0));
                (self.sentence, self.offset) = (self.sentence + 1, 0);
                continue;
            }
            if rest > max_tokens {
                // Leave two tokens, so that the remainder can form a row.
                let num_taken = target.saturating_sub(num_tokens).min(rest - 2);
                self.offset += num_taken;
                num_tokens += num_taken;
            } else if would_strand && num_sentences > min_sentences {
                let previous = self.lengths[self.sentence - 1];
                if previous + rest <= max_tokens {
                    self.sentence -= 1;
                    num_tokens -= previous;
                }
            }
            break;
        }
        num_tokens
    }
}

impl Samples for Rows {
    fn epoch(&self) -> &Epoch {
        &self.epoch
    }

    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()> {
        let row = self.order.get(sample);
        let [mut sentence, packed] = [0, 1].map(|field| u64_at(&self.table, 2 * row + field));
        let (mut offset, mut num_left) = (packed & u64::from(u32::MAX), packed >> 32);
        located.target = num_left as u32;
        while num_left > 0 {
            let tokens = corpus.sequence_tokens(sentence)?;
            let start = tokens.start + offset;
            let num_taken = tokens.end.saturating_sub(start).min(num_left);
            if num_taken > 0 {
                located.runs.push(start..start + num_taken);
            }
            (sentence, offset, num_left) = (sentence + 1, 0, num_left - num_taken);
        }
        Ok(())
    }

    fn epoch_of(&self, sample: u64) -> Option<u64> {
        Some(sample / self.epoch.num_samples)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn rows(lengths: &[u32], max_tokens: u32, min_sentences: u32, targets: &[u32]) -> Vec<u32> {
        let shape = RowShape { max_tokens, min_sentences, short_probability: 0.0 };
        let mut cutter = Cutter { lengths, shape, sentence: 0, offset: 0 };
        let mut targets = targets.iter().cycle();
        let next = || {
            let target = *targets.next()?;
            (cutter.sentence < lengths.len()).then(|| cutter.take_row(target.min(max_tokens)))
        };
        std::iter::from_fn(next).take(10_000).collect()
    }

    proptest! {
        #[test]
        fn rows_fit_and_hold_every_token(
            lengths in vec(prop_oneof![0..8u32, 0..90u32], 1..30),
            max_tokens in 3..40u32,
            min_sentences in 1..=2u32,
            targets in vec(2..60u32, 1..9),
        ) {
            let rows = rows(&lengths, max_tokens, min_sentences, &targets);
            prop_assert!(rows.len() < 10_000 && rows.iter().all(|&row| row <= max_tokens));
            prop_assert_eq!(rows.iter().sum::<u32>(), lengths.iter().sum::<u32>());
        }
    }

    #[test]
    fn only_a_sentence_longer_than_a_row_is_cut() {
        assert_eq!(rows(&[4, 4, 9, 1], 10, 1, &[10]), [8, 10]);
        assert_eq!(rows(&[4, 27], 10, 1, &[10]), [10, 10, 9, 2]);
    }

    #[test]
    fn the_last_sentence_gets_company() {
        assert_eq!(rows(&[3, 3, 3, 3], 10, 2, &[10]), [6, 6]);
        assert_eq!(rows(&[3, 3, 3], 10, 2, &[2]), [9]);
    }
}
