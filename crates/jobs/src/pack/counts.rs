//! What became of the rows: every sample and token that is not packed whole is counted here.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use trainio_chat::ChatInfo;
use trainio_core::display::{counted, grouped};
use trainio_rows::SkippedRows;
use trainio_samples::SampleCounts;
use trainio_store::Mark;
use trainio_token_files::packed::NemoMetadata;

use crate::Findings;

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
    /// Duplicates, and rows that hold a test question.
    #[serde(flatten)]
    pub findings: Findings,
    /// Shapes, and what templates and the tokenizer left out.
    #[serde(flatten)]
    pub samples: SampleCounts,
}

impl Counts {
    /// One sentence for each thing that the user should know.
    pub(super) fn notes(&self, dedup: bool) -> Vec<String> {
        let mut notes = Vec::from_iter(self.skipped.note());
        notes.extend(self.findings.notes(dedup));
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
        self.findings.add(later.findings);
        self.samples += later.samples;
    }
}

/// What a run has learnt from its rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(super) counts: Counts,
    /// The samples that are kept for training, and those for validation.
    pub(super) kept: [Kept; 2],
    /// Where the longest sample is, if it is too long and that is an error.
    pub(super) longest_place: Option<String>,
    /// For each source of a mix, or else for all input, the columns that `--columns` names and that
    /// no row has had so far.
    pub(super) absent_columns: Vec<(usize, Vec<String>)>,
    /// Known once a row has been a chat.
    pub(super) chat: Option<ChatFacts>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Kept {
    pub num_samples: u64,
    pub num_tokens: u64,
    pub num_trained_tokens: u64,
}

impl Kept {
    pub(super) fn add(&mut self, num_tokens: u64, num_trained_tokens: u64) {
        self.num_samples += 1;
        self.num_tokens += num_tokens;
        self.num_trained_tokens += num_trained_tokens;
    }
}

/// What a report says about the chat template.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ChatFacts {
    pub info: ChatInfo,
    /// The text and id of the token that ends a reply.
    pub stop: Option<(String, u32)>,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, later: Self) {
        for (kept, more) in self.kept.iter_mut().zip(later.kept) {
            kept.num_samples += more.num_samples;
            kept.num_tokens += more.num_tokens;
            kept.num_trained_tokens += more.num_trained_tokens;
        }
        if later.counts.longest_sample > self.counts.longest_sample {
            self.longest_place = later.longest_place;
        }
        for (source, absent) in later.absent_columns {
            match self.absent_columns.last_mut().filter(|(last, _)| *last == source) {
                Some((_, so_far)) => so_far.retain(|name| absent.contains(name)),
                None => self.absent_columns.push((source, absent)),
            }
        }
        self.chat = self.chat.take().or(later.chat);
        self.counts += later.counts;
    }
}

/// The counts of a job, which its files also record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// The training file.
    #[serde(flatten)]
    pub train: FileTotals,
    /// The validation file.
    pub valid: Option<FileTotals>,
    /// What became of the rows of both.
    #[serde(flatten)]
    pub counts: Counts,
    /// What became of the rows of each source. A shard has none, and neither has a file of 0.1.0.
    #[serde(default)]
    pub sources: Vec<SourceTotals>,
    /// The size and hash of the list of rejects, if one was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejects_checksum: Option<Mark>,
}

/// What became of the rows of one source. Each of `num_rows` is dropped, for validation, drawn or
/// undrawn. Samples and tokens are those in the training file, with every copy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceTotals {
    /// Its name in the mix, or else the input as the user gave it.
    pub name: String,
    /// Rows that were read and not skipped.
    pub num_rows: u64,
    /// Bad rows that were skipped.
    pub num_skipped_rows: u64,
    /// Rows that were dropped whole, for any reason.
    pub num_dropped: u64,
    /// Rows that equal an earlier row. They are dropped only with `dedup`.
    pub num_duplicates: u64,
    /// Rows that were dropped because they hold a test question.
    pub num_contaminated: u64,
    /// Rows in the validation file.
    pub num_valid_rows: u64,
    /// Rows in the training file, each counted once.
    pub num_drawn_rows: u64,
    /// Rows that the mix did not need.
    pub num_undrawn_rows: u64,
    /// Samples.
    pub num_samples: u64,
    /// Tokens, without padding.
    pub num_tokens: u64,
    /// Tokens that the model learns to predict.
    pub num_trained_tokens: u64,
    /// How many times a drawn or undrawn row is used, on average.
    pub epochs: f64,
}

/// What one packed file holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileTotals {
    /// Samples. A preference pair counts once, and each fragment of a split sample counts.
    pub num_samples: u64,
    /// Labelled replies that are good ones.
    #[serde(default)]
    pub num_desirable: u64,
    /// Packs.
    pub num_packs: u64,
    /// A number of packs that no plan for these samples can go below.
    pub lower_bound: u64,
    /// Tokens, without padding.
    pub num_tokens: u64,
    /// Tokens that the model learns to predict.
    pub num_trained_tokens: u64,
    /// Tokens added to reach the pad multiple.
    pub num_padding_tokens: u64,
    /// The share of all positions that hold a real token, from 0 to 1.
    pub fill: f64,
    /// The columns of a file of prompts that have Arrow's JSON type in them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub json_columns: Vec<String>,
    /// This file's entry in NeMo's metadata.
    pub nemo_metadata: NemoMetadata,
}

impl Totals {
    /// The totals as a file records them, without the paths of skipped rows.
    pub(super) fn without_paths(&self) -> Self {
        let mut totals = self.clone();
        totals.counts.skipped.first.clear();
        totals
    }
}
