//! One thread's work: a batch of rows in, documents in their stored form out.

use trainio_core::Result;
use trainio_corpus::indexed::Documents;
use trainio_rows::{Batch, RawRow, SkippedRows, TextBuffer};

use super::plan::Recipe;
use super::sentences::Splitter;
use super::vocabulary::TextEncoder;
use super::{Plan, Tally, Vocabulary};
use crate::pool::Lent;

/// The result of a batch.
pub(super) struct Encoded {
    /// One entry for each key.
    pub outputs: Vec<(Documents, Tally)>,
    pub skipped: SkippedRows,
    /// The rows that this stands for, skipped ones included.
    pub num_rows: u64,
}

pub(super) struct RowEncoder<'a> {
    recipe: &'a Recipe,
    encoder: Lent<'a, TextEncoder>,
    splitter: Option<Splitter>,
    text: TextBuffer,
    ids: Vec<u32>,
}

impl<'a> RowEncoder<'a> {
    pub fn new(plan: &'a Plan, vocabulary: &Vocabulary) -> Self {
        let recipe = &plan.recipe;
        let splitter = recipe.sentences.as_ref().map(|rules| Splitter::new(&rules.lang));
        let encoder = plan.encoders.lend(|| vocabulary.encoder());
        Self { recipe, encoder, splitter, text: TextBuffer::default(), ids: Vec::new() }
    }

    /// Encodes the rows of `batch` from `first_row` on. A row is in the files of all keys or of
    /// none, so document N is the same row in each.
    pub fn encode_batch(&mut self, batch: &Batch, first_row: usize) -> Result<Encoded> {
        /// Enough for a usual batch at two bytes of text to a token.
        const USUAL_NUM_TOKENS: usize = 128 << 10;
        let recipe = self.recipe;
        let empty =
            |_| (Documents::with_capacity(recipe.dtype, USUAL_NUM_TOKENS), Tally::default());
        let mut outputs: Vec<_> = recipe.json_keys.iter().map(empty).collect();
        let (mut skipped, mut num_rows) = (SkippedRows::default(), 0);
        let mut before = Vec::new();
        for row in batch.rows().skip(first_row) {
            num_rows += 1;
            before.clear();
            let mut keys = recipe.json_keys.iter().zip(&mut outputs);
            let encoded = keys.try_for_each(|(key, (documents, tally))| {
                before.push((documents.extent(), *tally));
                self.encode_document(&row, key, documents).map(|found| tally.add(found))
            });
            if let Err(error) = encoded {
                self.encoder.take_tally();
                for ((documents, tally), &(extent, earlier)) in outputs.iter_mut().zip(&before) {
                    documents.truncate(extent);
                    *tally = earlier;
                }
                skipped.handle(recipe.on_bad_row, &row, error)?;
            }
        }
        for (documents, tally) in &mut outputs {
            tally.num_empty_documents = documents.num_empty_documents();
        }
        Ok(Encoded { outputs, skipped, num_rows })
    }

    /// As in Megatron, a sequence with no tokens vanishes, and an empty document gets no EOD.
    fn encode_document(
        &mut self,
        row: &RawRow<'_>,
        key: &str,
        documents: &mut Documents,
    ) -> Result<Tally> {
        let Self { recipe, encoder, splitter, text, ids } = self;
        let [opening, closing] = &recipe.special_tokens;
        ids.clear();
        // The latest sequence waits in `ids`, because EOD joins it if it turns out to be the last.
        let mut add_sequence = |sequence: &str| {
            let num_waiting = ids.len();
            ids.extend(opening);
            encoder.encode(sequence, ids)?;
            ids.extend(closing);
            if 0 < num_waiting && num_waiting < ids.len() {
                documents.push_ids(&ids[..num_waiting])?;
                ids.drain(..num_waiting);
            }
            Ok(())
        };
        row.visit_texts(key, text, |text| match splitter {
            Some(splitter) => splitter.split(text, &mut add_sequence),
            None => add_sequence(text),
        })?;
        if !ids.is_empty() {
            ids.extend(recipe.eod_id);
            documents.push_ids(ids)?;
        }
        documents.end_document();
        Ok(encoder.take_tally())
    }
}
