//! What became of the rows: every sample and token that is not packed whole is counted here.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, grouped};
use trainio_rows::SkippedRows;
use trainio_text::SampleCounts;

/// Totals over all rows, for the training and the validation file together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// Rows that were read and not skipped.
    pub num_rows: u64,
    /// Samples beyond the first of each row, from chats that give one sample for each reply.
    pub num_extra_samples: u64,
    /// The length of the longest sample before any cut.
    pub longest_sample: u64,
    /// Samples longer than allowed, whatever became of them.
    pub num_too_long: u64,
    /// Samples that lost tokens to a length limit.
    pub num_truncated: u64,
    /// Samples that were cut into several.
    pub num_split: u64,
    /// Samples and fragments left out, as too long or as having nothing to train on.
    pub num_dropped: u64,
    /// Samples and fragments with no trained token. They are dropped, except to match NeMo.
    pub num_untrained: u64,
    /// Tokens that were cut off or dropped.
    pub num_lost_tokens: u64,
    /// Targets that were cut off or dropped, or that now open a fragment.
    pub num_lost_trained_tokens: u64,
    /// Whether any packed sample has the tokenizer's EOS as a target.
    pub trains_eos: bool,
    /// Rows that could not be used.
    pub skipped: SkippedRows,
    /// Shapes, and what templates and the tokenizer left out.
    #[serde(flatten)]
    pub samples: SampleCounts,
}

impl Counts {
    /// One sentence for each thing that the user should know.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.skipped.note());
        if self.num_untrained > 0 {
            notes.push(format!(
                "{} had no token to train on",
                counted(self.num_untrained, "sample")
            ));
        }
        if self.num_split > 0 {
            notes
                .push("the later parts of a split sample are trained without its start".to_owned());
        }
        if self.num_lost_tokens + self.num_lost_trained_tokens > 0 {
            let (num_tokens, num_targets) = (self.num_lost_tokens, self.num_lost_trained_tokens);
            notes.push(format!(
                "lost by cutting and dropping: {}, {} trained",
                counted(num_tokens, "token"),
                grouped(num_targets)
            ));
        }
        notes.extend(self.samples.notes());
        notes
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, later: Self) {
        self.num_rows += later.num_rows;
        self.num_extra_samples += later.num_extra_samples;
        self.longest_sample = self.longest_sample.max(later.longest_sample);
        self.num_too_long += later.num_too_long;
        self.num_truncated += later.num_truncated;
        self.num_split += later.num_split;
        self.num_dropped += later.num_dropped;
        self.num_untrained += later.num_untrained;
        self.num_lost_tokens += later.num_lost_tokens;
        self.num_lost_trained_tokens += later.num_lost_trained_tokens;
        self.trains_eos |= later.trains_eos;
        self.skipped.merge(later.skipped);
        self.samples += later.samples;
    }
}
