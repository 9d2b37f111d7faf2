//! What both sample orders share: the mapping from a sample number to ranges of stored tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainio_core::display::counted;
use trainio_core::{Error, Result};

use crate::LeftOut;
use crate::corpus::{Corpus, EMPTY_DOCUMENTS};
use crate::split::Share;

/// How GPT cuts joined documents.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct WindowShape {
    pub seq_length: u64,
    /// The tokens that a window shares with the next, for its last label: 1 or 0.
    pub overlap: u64,
    pub keeps_partial: bool,
}

impl WindowShape {
    /// The number of full windows in `num_tokens` tokens.
    pub(crate) fn num_full(&self, num_tokens: u64) -> u64 {
        num_tokens.saturating_sub(self.overlap) / self.seq_length
    }

    /// The tokens after the last of `num_windows` windows.
    pub(crate) fn num_left(&self, num_tokens: u64, num_windows: u64) -> u64 {
        let overlap = if num_windows > 0 { self.overlap } else { 0 };
        num_tokens.saturating_sub(num_windows * self.seq_length + overlap)
    }
}

/// How BERT and T5 cut a document.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct RowShape {
    pub max_tokens: u32,
    pub min_sentences: u32,
    pub short_probability: f64,
}

impl RowShape {
    /// Counters for the documents that neither order uses: empty ones and too short ones.
    pub(crate) fn unusable_documents() -> [LeftOut; 2] {
        [EMPTY_DOCUMENTS, "documents of one sentence"].map(LeftOut::new)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    Windows(WindowShape),
    Rows(RowShape),
}

/// The part of a corpus that a split reads.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Extent {
    pub documents: Range<u64>,
    pub sequences: Range<u64>,
    pub tokens: Range<u64>,
}

/// The unit in which the boundaries of a split are computed.
#[derive(Clone, Copy)]
pub(crate) enum Edges {
    Documents,
    Sequences,
    /// Sequences, moved back to the start of a document so that none is in two splits.
    SequencesInWholeDocuments,
}

impl Extent {
    pub(crate) fn new(corpus: &Corpus, share: Share, edges: Edges) -> Result<Self> {
        let cut = share.of(corpus.num_sequences());
        let document = |sequence| if sequence == 0 { Ok(0) } else { corpus.document_of(sequence) };
        let documents = match edges {
            Edges::Documents => share.of(corpus.num_documents()),
            _ => document(cut.start)?..document(cut.end)?,
        };
        let sequences = match edges {
            Edges::Sequences => cut,
            _ => corpus.first_sequence(documents.start)?..corpus.first_sequence(documents.end)?,
        };
        let tokens = corpus.tokens_of(&sequences)?;
        if tokens.is_empty() {
            let total = counted(corpus.num_documents(), "document");
            let error = Error::bad_input(format!("it is empty: it gets no token of {total}"));
            return Err(match share == Share::WHOLE {
                true => error,
                false => error.with_hint("give it a larger share in `split`, or a share of 0"),
            });
        }
        Ok(Self { documents, sequences, tokens })
    }

    pub(crate) fn num_documents(&self) -> u64 {
        self.documents.end.saturating_sub(self.documents.start)
    }

    pub(crate) fn num_tokens(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }
}

/// What one epoch of a source holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub num_samples: u64,
    /// The tokens that are not left out.
    pub num_tokens: u64,
    pub left_out: Vec<LeftOut>,
}

impl Epoch {
    /// The epoch of a source with `num_rows` rows. It fails if there are none.
    pub(crate) fn of_rows(num_rows: u64, extent: &Extent, left_out: &[LeftOut]) -> Result<Self> {
        let left_out: Vec<_> = left_out.iter().filter(|l| l.is_something()).cloned().collect();
        if num_rows == 0 {
            let causes = left_out.iter().map(|l| format!("{}: {}", l.cause, l.num_documents));
            let causes = causes.collect::<Vec<_>>().join("; ");
            return Err(Error::bad_input(format!("no document is usable ({causes})")).with_hint(
                "tokenize with `--split-sentences`; or, in the stable order, any text does for \
                 T5 and for BERT without `classification_head`",
            ));
        }
        let num_left_out: u64 = left_out.iter().map(|left_out| left_out.num_tokens).sum();
        let num_tokens = extent.num_tokens().saturating_sub(num_left_out);
        Ok(Self { num_samples: num_rows, num_tokens, left_out })
    }
}

/// Where the tokens of one sample are.
#[derive(Default)]
pub(crate) struct Located {
    /// Parts of documents for a window; adjacent sentences for a row.
    pub runs: Vec<Range<u64>>,
    /// The most tokens that a row may keep.
    pub target: u32,
}

/// An order of the samples of one source.
pub(crate) trait Samples: Send + Sync {
    fn epoch(&self) -> &Epoch;

    /// Appends the token ranges of a sample to `located`.
    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()>;

    /// The epoch that a sample belongs to, or `None` if epochs are shuffled together.
    fn epoch_of(&self, _sample: u64) -> Option<u64> {
        None
    }

    /// How many samples there are, or `u64::MAX` if the order is endless.
    fn num_samples(&self) -> u64 {
        u64::MAX
    }

    /// The tokens left after the last full window, if the dataset ends there, at `num_samples`.
    fn num_tail_tokens(&self, _num_samples: u64) -> u64 {
        0
    }
}
