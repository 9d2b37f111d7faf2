//! What a dataset says about itself: how much of each source it reads, and where a sample is from.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainio_token_files::packed::RowOrigin;

/// What a range of samples takes from one source.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SourceSummary {
    /// The source as the user named it.
    pub path: String,
    /// The samples in the range that come from it.
    pub num_samples: u64,
    /// The tokens in those samples. For BERT and T5, it is estimated from the mean row.
    pub num_tokens: u64,
    /// How many passes over the source's usable tokens that amounts to.
    pub num_epochs: f64,
    /// The whole samples in one epoch.
    pub num_samples_per_epoch: u64,
    /// The documents in this split of the source.
    pub num_documents: u64,
    /// The tokens in this split of the source.
    pub num_stored_tokens: u64,
    /// The stored text that no sample of an epoch includes.
    pub left_out: Vec<LeftOut>,
}

/// Text that is stored and not served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftOut {
    /// What is left out, as a noun phrase such as "empty documents".
    pub cause: String,
    /// The documents that are left out whole.
    pub num_documents: u64,
    /// The tokens that are left out.
    pub num_tokens: u64,
}

impl LeftOut {
    pub(crate) fn new(cause: &str) -> Self {
        Self { cause: cause.to_owned(), num_documents: 0, num_tokens: 0 }
    }

    pub(crate) fn add_document(&mut self, num_tokens: u64) {
        self.num_documents += 1;
        self.num_tokens += num_tokens;
    }

    pub(crate) fn is_something(&self) -> bool {
        self.num_documents + self.num_tokens > 0
    }
}

/// Where a sample comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Provenance {
    /// The source's number, which is the sample's `dataset_id`.
    pub source: usize,
    /// The source as the user named it.
    pub path: String,
    /// How many samples the source has given before this one.
    pub sample_in_source: u64,
    /// The source's epoch, from 0. Megatron's order shuffles its epochs together, so it has none.
    pub epoch: Option<u64>,
    /// The stored text, before any swapping, trimming or masking.
    pub spans: Vec<DocumentSpan>,
}

/// A part of one document, or one sample of a pack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DocumentSpan {
    /// The prefix of the token file, or `pack N`.
    pub prefix: String,
    /// The document's number in that file.
    pub document: u64,
    /// The range of tokens within the document.
    pub tokens: Range<u64>,
    /// The ids of those tokens.
    pub ids: Vec<u32>,
    /// The row that a packed sample was made from, if its file records that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row: Option<RowOrigin>,
}
