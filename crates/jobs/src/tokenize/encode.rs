//! One thread's work: a batch of rows in, documents in their stored form out.

use trainio_core::Result;
use trainio_rows::{BatchPosition, RawRow, RowBatch, SkippedRows, TextBuffer};
use trainio_store::Fingerprint;
use trainio_token_files::indexed::Documents;

use super::record::{Recipe, Tally};
use super::sentences::Splitter;
use super::vocabulary::TextEncoder;
use crate::account::Reject;
use crate::account::ledger::{Entry, Rows};
use crate::leaks::Searcher;
use crate::pool::Lent;

/// The result of a batch.
pub(crate) struct Encoded {
    /// One entry for each key.
    pub outputs: Vec<(Documents, Tally)>,
    pub skipped: SkippedRows,
    /// The block of the ledger, if the job keeps one.
    pub rows: Option<(Rows, BatchPosition)>,
}

pub(crate) struct RowEncoder<'a> {
    recipe: &'a Recipe,
    encoder: Lent<'a, TextEncoder>,
    splitter: Option<Splitter>,
    text: TextBuffer,
    ids: Vec<u32>,
    searcher: Option<Searcher<'a>>,
    /// The hash of the present row's texts, if duplicates are dropped.
    hash: Option<Fingerprint>,
}

impl<'a> RowEncoder<'a> {
    pub(super) fn new(
        recipe: &'a Recipe,
        encoder: Lent<'a, TextEncoder>,
        searcher: Option<Searcher<'a>>,
    ) -> Self {
        let splitter = recipe.sentences.as_ref().map(|rules| Splitter::new(&rules.lang));
        Self {
            recipe,
            encoder,
            splitter,
            text: TextBuffer::default(),
            ids: Vec::new(),
            searcher,
            hash: None,
        }
    }

    /// A row is in the files of all keys or of none, so document N is the same row in each.
    /// `logged` is the batch of the rows, if the job keeps a ledger.
    pub(super) fn encode_rows<'b>(
        &mut self,
        rows: impl Iterator<Item = RawRow<'b>>,
        logged: Option<&'b RowBatch>,
    ) -> Result<Encoded> {
        /// Enough for a usual batch at two bytes of text to a token.
        const USUAL_NUM_TOKENS: usize = 128 << 10;
        let recipe = self.recipe;
        let empty =
            |_| (Documents::with_capacity(recipe.dtype, USUAL_NUM_TOKENS), Tally::default());
        let mut outputs: Vec<_> = recipe.json_keys.iter().map(empty).collect();
        let (mut skipped, mut before) = (SkippedRows::default(), Vec::new());
        let mut log = logged.map(|batch| (Rows::default(), batch.line_counter()));
        for row in rows {
            before.clear();
            self.hash = recipe.dedup.then_some(Fingerprint(0));
            self.searcher.iter_mut().for_each(Searcher::start_row);
            let mut keys = recipe.json_keys.iter().zip(&mut outputs);
            let encoded = keys.try_for_each(|(key, (documents, tally))| {
                before.push((documents.extent(), *tally));
                self.encode_document(&row, key, documents).map(|found| tally.add(found))
            });
            let reject = match &encoded {
                Ok(()) => self.searcher.as_mut().and_then(Searcher::find).map(Reject::contaminated),
                Err(error) => Some(Reject::bad_row(error)),
            };
            let mut is_empty = true;
            for ((documents, tally), &(extent, earlier)) in outputs.iter_mut().zip(&before) {
                if reject.is_some() {
                    documents.truncate(extent);
                    *tally = earlier;
                }
                is_empty &= log.is_some() && !documents.has_tokens_after(extent);
            }
            if let Some((rows, lines)) = &mut log {
                // Empty documents stay, so that the count of them holds for the merged shards too.
                let (hash, line) = (self.hash.filter(|_| !is_empty), lines.line_of(&row));
                let num_samples = reject.is_none().into();
                rows.push(Entry { hash, line, num_samples, is_valid: false }, reject);
            }
            if let Err(error) = encoded {
                self.encoder.take_tally();
                skipped.handle(recipe.on_bad_row, &row, error)?;
            }
        }
        for (documents, tally) in &mut outputs {
            tally.num_empty_documents = documents.num_empty_documents();
        }
        Ok(Encoded { outputs, skipped, rows: log.map(|(rows, lines)| (rows, lines.finish())) })
    }

    /// As in Megatron, a sequence with no tokens vanishes, and an empty document gets no EOD.
    fn encode_document(
        &mut self,
        row: &RawRow<'_>,
        key: &str,
        documents: &mut Documents,
    ) -> Result<Tally> {
        let Self { recipe, encoder, splitter, text, ids, searcher, hash } = self;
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
        row.visit_texts(key, text, |text| {
            *hash = hash.map(|so_far| so_far.followed_by(text.as_bytes()));
            searcher.iter_mut().for_each(|searcher| searcher.add(text));
            match splitter {
                Some(splitter) => splitter.split(text, &mut add_sequence),
                None => add_sequence(text),
            }
        })?;
        *hash = hash.map(|so_far| Fingerprint::of(&so_far.0.to_le_bytes()));
        if !ids.is_empty() {
            ids.extend(recipe.eod_id);
            documents.push_ids(ids)?;
        }
        documents.end_document();
        Ok(encoder.take_tally())
    }
}
