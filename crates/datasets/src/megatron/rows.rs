//! BERT and T5 rows in Megatron's order.
//!
//! The index has one `u64` per row: its first sentence within the split (32 bits), its number of
//! sentences (16 bits) and its target length (16 bits).

use bytes::Bytes;
use serde_json::json;
use trainio_core::{Progress, Result};
use trainio_shuffle::{Mt19937, Mt19937_64};

use super::{shuffle, table_for, too_many};
use crate::LeftOut;
use crate::cache::{Cache, Index, u64_at};
use crate::corpus::{Corpus, Document};
use crate::source::{Epoch, Extent, Located, RowShape, Samples};

/// Megatron drops a document with a longer sentence, whatever the length of a sample.
const MAX_SENTENCE_TOKENS: u32 = 512;

pub struct Rows {
    first_sequence: u64,
    table: Bytes,
    epoch: Epoch,
}

impl Rows {
    pub fn new(
        corpus: &Corpus,
        extent: &Extent,
        shape: RowShape,
        seed: u32,
        request: Option<u64>,
        cache: Cache,
    ) -> Result<Self> {
        let inputs = json!([corpus.fingerprint(), extent, shape, seed, request]);
        let Index { tables: table, facts: epoch } =
            cache.index("megatron-rows", inputs, |tables| {
                corpus.check(extent, cache.progress)?;
                let request = request.unwrap_or(1);
                let mut cutter = Cutter::new(extent, shape, seed, request)?;
                let epoch = cutter.cut_epoch(corpus, extent, cache.progress)?;
                cutter.cut_later_epochs(corpus, extent, request, cache.progress)?;
                let mut random = Mt19937_64::new(u64::from(seed) + 1);
                shuffle(&mut cutter.rows, cache.progress, |last, partners| {
                    for (partner, place) in partners.iter_mut().zip((0..=last as u64).rev()) {
                        *partner = (random.next_u64() % (place + 1)) as usize;
                    }
                })?;
                tables.append(&cutter.rows, u64::to_le_bytes)?;
                Ok(epoch)
            })?;
        Ok(Self { first_sequence: extent.sequences.start, table, epoch })
    }
}

struct Cutter {
    shape: RowShape,
    /// One row in so many is short; 0 for none.
    short_period: u32,
    random: Mt19937,
    rows: Vec<u64>,
}

impl Cutter {
    fn new(extent: &Extent, shape: RowShape, seed: u32, request: u64) -> Result<Self> {
        let num_sequences = extent.sequences.end - extent.sequences.start;
        u32::try_from(num_sequences).map_err(|_| too_many(num_sequences, "sentences"))?;
        let max_tokens = shape.max_tokens.into();
        u16::try_from(max_tokens).map_err(|_| too_many(max_tokens, "tokens in a row"))?;
        let probability = shape.short_probability;
        Ok(Self {
            shape,
            short_period: if probability > 0.0 { (1.0 / probability).round() as u32 } else { 0 },
            random: Mt19937::new(seed),
            // The last epoch overshoots the request by fewer rows than there are sentences.
            rows: table_for(request + num_sequences, "rows")?,
        })
    }

    fn cut_epoch(
        &mut self,
        corpus: &Corpus,
        extent: &Extent,
        progress: &dyn Progress,
    ) -> Result<Epoch> {
        let [mut empty, mut too_short] = RowShape::unusable_documents();
        let mut too_long = LeftOut::new("documents with a sentence of over 512 tokens");
        let mut trimmed = LeftOut::new("tokens trimmed from rows that overshoot their length");
        let num_before = self.rows.len();
        corpus.for_each_document(&extent.documents, progress, |document| {
            match document.lengths().len() {
                0 => empty.add_document(0),
                1 if self.shape.min_sentences > 1 => too_short.add_document(document.num_tokens()),
                2.. if document.lengths().fold(0, u32::max) > MAX_SENTENCE_TOKENS => {
                    too_long.add_document(document.num_tokens());
                }
                _ => trimmed.num_tokens += self.cut_document(&document, extent.sequences.start)?,
            }
            Ok(())
        })?;
        let num_rows = (self.rows.len() - num_before) as u64;
        Epoch::of_rows(num_rows, extent, &[empty, too_short, too_long, trimmed])
    }

    /// Goes on to `request` rows. Most rows aim for the full length, so where such a row ends is
    /// worked out once for each sentence, instead of in every epoch.
    fn cut_later_epochs(
        &mut self,
        corpus: &Corpus,
        extent: &Extent,
        request: u64,
        progress: &dyn Progress,
    ) -> Result<()> {
        if self.rows.len() as u64 >= request {
            return Ok(());
        }
        let (shape, base) = (self.shape, extent.sequences.start);
        // Zero for the sentences of documents that are left out.
        let mut full_rows = vec![0_u16; (extent.sequences.end - base) as usize];
        let mut lengths = Vec::new();
        corpus.for_each_document(&extent.documents, progress, |document| {
            lengths.clear();
            lengths.extend(document.lengths());
            let is_too_long =
                lengths.len() > 1 && lengths.iter().any(|&it| it > MAX_SENTENCE_TOKENS);
            if is_too_long || lengths.len() == 1 && shape.min_sentences > 1 {
                return Ok(());
            }
            let slots = &mut full_rows[(document.first_sequence - base) as usize..];
            let (mut end, mut num_tokens) = (0, 0);
            for (first, slot) in slots[..lengths.len()].iter_mut().enumerate() {
                let min_end = first + shape.min_sentences.max(1) as usize;
                while end < lengths.len() && (num_tokens < shape.max_tokens || end < min_end) {
                    (end, num_tokens) = (end + 1, num_tokens + lengths[end]);
                }
                let count =
                    if lengths.len() - end > 1 { end - first } else { lengths.len() - first };
                *slot = count.min(u16::MAX.into()) as u16;
                num_tokens -= lengths[first];
            }
            Ok(())
        })?;

        while (self.rows.len() as u64) < request {
            corpus.for_each_document(&extent.documents, progress, |document| {
                let (start, num_sentences) =
                    (document.first_sequence - base, document.lengths().len());
                if num_sentences == 0 || full_rows[start as usize] == 0 {
                    return Ok(());
                }
                let (mut done, mut target) = (0, self.draw_target());
                while done < num_sentences {
                    let first = start + done as u64;
                    let count = match full_rows[first as usize] {
                        count if count < u16::MAX && target == shape.max_tokens => count.into(),
                        _ => take_row(document.lengths().skip(done), shape, target).0,
                    };
                    self.push_row(first, count, target)?;
                    (done, target) = (done + count, self.draw_target());
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Appends the rows of a document, and returns by how many tokens they overshoot.
    #[inline]
    fn cut_document(&mut self, document: &Document, first_sequence: u64) -> Result<u64> {
        let mut lengths = document.lengths();
        let mut first = document.first_sequence - first_sequence;
        let (mut num_trimmed, mut target) = (0, self.draw_target());
        while lengths.len() > 0 {
            let (count, num_tokens) = take_row(&mut lengths, self.shape, target);
            self.push_row(first, count, target)?;
            num_trimmed += u64::from(num_tokens.saturating_sub(target));
            (first, target) = (first + count as u64, self.draw_target());
        }
        Ok(num_trimmed)
    }

    #[inline]
    fn push_row(&mut self, first: u64, num_sentences: usize, target: u32) -> Result<()> {
        let count = num_sentences as u64;
        u16::try_from(count).map_err(|_| too_many(count, "sentences in a row"))?;
        self.rows.push(first << 32 | count << 16 | u64::from(target));
        Ok(())
    }

    #[inline]
    fn draw_target(&mut self) -> u32 {
        if self.short_period == 0 {
            return self.shape.max_tokens;
        }
        match self.random.next_u32() {
            word if word % self.short_period == 0 => 2 + word % (self.shape.max_tokens - 1),
            _ => self.shape.max_tokens,
        }
    }
}

/// Takes a row from the rest of a document, and gives its numbers of sentences and of tokens.
#[inline]
fn take_row(
    mut lengths: impl ExactSizeIterator<Item = u32>,
    shape: RowShape,
    target: u32,
) -> (usize, u32) {
    let (mut num_tokens, mut num_sentences) = (0, 0);
    while let Some(length) = lengths.next() {
        (num_tokens, num_sentences) = (num_tokens + length, num_sentences + 1);
        if num_tokens >= target && num_sentences >= shape.min_sentences && lengths.len() > 1 {
            break;
        }
    }
    (num_sentences as usize, num_tokens)
}

impl Samples for Rows {
    fn epoch(&self) -> &Epoch {
        &self.epoch
    }

    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()> {
        let row = u64_at(&self.table, sample);
        let first = self.first_sequence + (row >> 32);
        located.target = u32::from(row as u16);
        for sentence in first..first + u64::from((row >> 16) as u16) {
            located.runs.push(corpus.sequence_tokens(sentence)?);
        }
        Ok(())
    }

    fn num_samples(&self) -> u64 {
        self.table.len() as u64 / 8
    }
}
