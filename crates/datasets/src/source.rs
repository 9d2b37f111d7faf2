//! One split of one source, in one order: from a sample number to runs of stored tokens.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Result};
use trainio_shuffle::keyed::Key;

use crate::LeftOut;
use crate::corpus::Corpus;
use crate::split::Share;

/// How GPT cuts joined documents.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct WindowShape {
    pub seq_length: u64,
    /// The tokens that a window shares with the next, for its last label: 1 or 0.
    pub overlap: u64,
    pub keeps_partial: bool,
}

impl WindowShape {
    /// The number of full windows in so many tokens.
    pub fn num_full(&self, num_tokens: u64) -> u64 {
        num_tokens.saturating_sub(self.overlap) / self.seq_length
    }

    /// The tokens after the last of `num_windows` windows.
    pub fn num_left(&self, num_tokens: u64, num_windows: u64) -> u64 {
        let overlap = if num_windows > 0 { self.overlap } else { 0 };
        num_tokens.saturating_sub(num_windows * self.seq_length + overlap)
    }
}

/// How BERT and T5 cut a document.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RowShape {
    pub max_tokens: u32,
    pub min_sentences: u32,
    pub short_probability: f64,
}

impl RowShape {
    /// The counters for documents that no order uses: the empty ones, and the too short.
    pub fn unusable_documents() -> [LeftOut; 2] {
        [EMPTY_DOCUMENTS, "documents of one sentence"].map(LeftOut::new)
    }
}

pub const EMPTY_DOCUMENTS: &str = "empty documents";

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Windows(WindowShape),
    Rows(RowShape),
}

/// The stretch of a corpus that a split reads.
#[derive(Clone, Debug, Serialize)]
pub struct Extent {
    pub documents: Range<u64>,
    pub sequences: Range<u64>,
    pub tokens: Range<u64>,
}

/// What the edges of a split are counted in.
#[derive(Clone, Copy)]
pub enum Edges {
    Documents,
    Sequences,
    /// Sequences, moved back to the start of a document so that none is in two splits.
    SequencesInWholeDocuments,
}

impl Extent {
    pub fn new(corpus: &Corpus, share: Share, edges: Edges) -> Result<Self> {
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

    pub fn num_documents(&self) -> u64 {
        self.documents.end.saturating_sub(self.documents.start)
    }

    pub fn num_tokens(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }
}

/// What one epoch of a source holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Epoch {
    pub num_samples: u64,
    /// The tokens that are not left out.
    pub num_tokens: u64,
    pub left_out: Vec<LeftOut>,
}

impl Epoch {
    /// The epoch of a source whose rows leave out `left_out`. There must be a row.
    pub fn of_rows(num_rows: u64, extent: &Extent, left_out: &[LeftOut]) -> Result<Self> {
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
pub struct Located {
    /// Parts of documents for a window; adjacent sentences for a row.
    pub runs: Vec<Range<u64>>,
    /// The most tokens that a row may keep.
    pub target: u32,
}

/// An order of the samples of one source.
pub trait Samples: Send + Sync {
    fn epoch(&self) -> &Epoch;

    /// Appends the runs of a sample.
    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()>;

    /// The epoch that a sample belongs to, if epochs follow one another.
    fn epoch_of(&self, _sample: u64) -> Option<u64> {
        None
    }

    /// How many samples there are, if the order has an end.
    fn num_samples(&self) -> u64 {
        u64::MAX
    }

    /// The tokens that just miss being read when the dataset ends after `num_samples` of these.
    fn num_tail_tokens(&self, _num_samples: u64) -> u64 {
        0
    }
}

pub struct Source {
    /// As the user named it.
    pub path: String,
    /// The hash of its content, with `#2` and so on if a blend lists that content again.
    pub id: String,
    pub corpus: Arc<Corpus>,
    pub extent: Extent,
    /// What the stable order's draws for this source derive from.
    pub key: Key,
    pub samples: Box<dyn Samples>,
}

impl Source {
    /// Refuses to list the documents of a window that holds very many.
    pub fn check_listable(&self, shape: WindowShape) -> Result<()> {
        const MAX_SEQUENCES: u64 = 1 << 18;
        let num_sequences = self.extent.sequences.end - self.extent.sequences.start;
        let scaled = u128::from(shape.seq_length) * u128::from(num_sequences);
        match (scaled / u128::from(self.extent.num_tokens())) as u64 {
            ..=MAX_SEQUENCES => Ok(()),
            count => Err(Error::unsupported(format!(
                "a sample of `{}` holds about {}, and {} at most are listed",
                self.path,
                counted(count, "sequence"),
                grouped(MAX_SEQUENCES)
            ))
            .with_hint("check `seq_length`")),
        }
    }

    /// Says in `located` where a sample is.
    pub fn locate(&self, sample: u64, located: &mut Located) -> Result<()> {
        located.runs.clear();
        self.samples.locate(&self.corpus, sample, located)
    }
}
