//! BERT and T5 rows in Megatron's order.
//!
//! The index has one `u64` per row: its first sentence within the split (32 bits), its number of
//! sentences (16 bits) and its target length (16 bits).

use bytes::Bytes;
use serde_json::json;
use trainio_core::{Progress, Result};
use trainio_shuffle::Mt19937_64;

use super::targets::Targets;
use super::{shuffle, table_for, too_many};
use crate::LeftOut;
use crate::cache::{Cache, Index, u64_at};
use crate::corpus::{Corpus, Document, STEPS_PER_CHECK};
use crate::order::{Epoch, Extent, Located, RowShape, Samples};

/// Megatron drops a document with a longer sentence, whatever the length of a sample.
const MAX_SENTENCE_TOKENS: u32 = 512;

pub(crate) struct Rows {
    first_sequence: u64,
    table: Bytes,
    epoch: Epoch,
}

impl Rows {
    pub(crate) fn new(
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
                corpus.check(&extent.sequences, cache.progress)?;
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
    targets: Targets,
    rows: Vec<u64>,
}

/// A row of an epoch that has no short rows. Sentence indices are relative to the split.
#[derive(Clone, Copy)]
struct FullRow {
    first: u32,
    end: u32,
    end_of_document: u32,
}

impl Cutter {
    fn new(extent: &Extent, shape: RowShape, seed: u32, request: u64) -> Result<Self> {
        let num_sequences = extent.sequences.end - extent.sequences.start;
        u32::try_from(num_sequences).map_err(|_| too_many(num_sequences, "sentences"))?;
        let max_tokens = shape.max_tokens.into();
        u16::try_from(max_tokens).map_err(|_| too_many(max_tokens, "tokens in a row"))?;
        // The last epoch overshoots the request by fewer rows than there are sentences.
        let rows = table_for(request + num_sequences, "rows")?;
        Ok(Self { shape, targets: Targets::new(shape, seed), rows })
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
        corpus.for_each_document(&extent.documents, progress, |document| {
            match document.lengths().len() {
                _ if self.is_usable(&document) => {
                    let target = self.targets.draw();
                    trimmed.num_tokens += self.cut(&document, extent.sequences.start, target)?;
                }
                0 => empty.add_document(0),
                1 => too_short.add_document(document.num_tokens()),
                _ => too_long.add_document(document.num_tokens()),
            }
            Ok(())
        })?;
        Epoch::of_rows(self.rows.len() as u64, extent, &[empty, too_short, too_long, trimmed])
    }

    /// Adds epochs until there are `request` rows. Most rows target the full length, so those are
    /// cut once and reused. Only after a short row is the rest of its document cut again.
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
        let (base, full_rows) = (extent.sequences.start, self.full_rows(corpus, extent, progress)?);
        while (self.rows.len() as u64) < request {
            // Full rows that start before this sentence were cut again after a short row.
            let mut done = 0;
            for block in full_rows.chunks(STEPS_PER_CHECK as usize) {
                for &FullRow { first, end, end_of_document } in block {
                    corpus.warm_lengths_after(base + u64::from(first));
                    if first < done {
                        continue;
                    }
                    let target = self.targets.draw();
                    if target == self.shape.max_tokens {
                        self.push_row(first.into(), (end - first) as usize, target)?;
                        self.targets.skip_if(end == end_of_document);
                    } else {
                        let rest = base + u64::from(first)..base + u64::from(end_of_document);
                        self.cut(&corpus.part_of_document(rest), base, target)?;
                        done = end_of_document;
                    }
                }
                progress.advance(0)?;
            }
        }
        Ok(())
    }

    fn full_rows(
        &self,
        corpus: &Corpus,
        extent: &Extent,
        progress: &dyn Progress,
    ) -> Result<Vec<FullRow>> {
        let mut rows = Vec::new();
        corpus.for_each_document(&extent.documents, progress, |document| {
            if self.is_usable(&document) {
                let mut lengths = document.lengths();
                let mut first = (document.first_sequence - extent.sequences.start) as u32;
                let end_of_document = first + lengths.len() as u32;
                while lengths.len() > 0 {
                    let end =
                        first + take_row(&mut lengths, self.shape, self.shape.max_tokens).0 as u32;
                    rows.push(FullRow { first, end, end_of_document });
                    first = end;
                }
            }
            Ok(())
        })?;
        Ok(rows)
    }

    #[inline]
    fn is_usable(&self, document: &Document) -> bool {
        match document.lengths().len() {
            0 => false,
            1 => self.shape.min_sentences <= 1,
            _ => document.lengths().fold(0, u32::max) <= MAX_SENTENCE_TOKENS,
        }
    }

    /// Appends the rows of a document, or of its remainder, and returns by how many tokens they
    /// exceed their targets. `target` is the target length of the first row.
    #[inline]
    fn cut(&mut self, document: &Document, first_sequence: u64, mut target: u32) -> Result<u64> {
        let mut lengths = document.lengths();
        let (mut first, mut num_trimmed) = (document.first_sequence - first_sequence, 0);
        while lengths.len() > 0 {
            let (count, num_tokens) = take_row(&mut lengths, self.shape, target);
            self.push_row(first, count, target)?;
            num_trimmed += u64::from(num_tokens.saturating_sub(target));
            (first, target) = (first + count as u64, self.targets.draw());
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
}

/// Takes a row from the rest of a document, and returns its sentence and token counts.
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
