//! Counts of what happened to rows while they were encoded.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use trainio_chat::ChatCounts;
use trainio_core::display::{counted, grouped, names};

use trainio_tokenizer::Losses;

use crate::columns::Columns;
use crate::{PairCounts, PromptCounts, Shape};

/// Rows may have any number of distinct keys, so only the alphabetically first are kept.
const MAX_UNUSED_NAMES: usize = 100;

/// Totals over rows. The sums do not depend on how the rows are batched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SampleCounts {
    /// The number of rows of each shape.
    pub shapes: BTreeMap<Shape, u64>,
    /// Columns that held a value and did not reach the sample.
    pub unused_columns: BTreeSet<String>,
    /// Message keys that held a value and that the chat template does not read.
    pub unused_message_keys: BTreeSet<String>,
    /// For each optional column that `--columns` names, the number of rows that lack it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub missing_columns: BTreeMap<String, u64>,
    /// Rows that were packed as plain text, although the tokenizer has a chat template.
    pub num_rows_without_chat_template: u64,
    /// Rows of plain text whose prompt is empty.
    pub num_empty_prompts: u64,
    /// Special tokens that are written in plain text, and were encoded as those tokens.
    pub num_special_tokens_in_text: u64,
    /// Rows with NaN, an integer beyond 64 bits, binary data or a timestamp inside a used column.
    pub num_inexact_rows: u64,
    /// Rows that went through a chat template.
    pub num_chats: u64,
    /// What chat templates left out.
    pub chats: ChatCounts,
    /// What was found in preference pairs.
    #[serde(flatten)]
    pub pairs: PairCounts,
    /// What was found in prompts for RL.
    #[serde(flatten)]
    pub prompts: PromptCounts,
    /// Characters that the tokenizer has no token for and leaves out.
    pub num_dropped_chars: u64,
    /// Tokens that stand for text that the tokenizer does not know.
    pub num_unknown_tokens: u64,
    /// Tokens of already tokenized rows that their `attention_mask` marks as padding.
    pub num_removed_padding_tokens: u64,
    /// Under NeMo compatibility, chats trained in full because the template has no generation tags.
    pub num_unmasked_chats: u64,
    /// Under NeMo compatibility, rows without their label column.
    pub num_missing_labels: u64,
}

impl SampleCounts {
    pub(crate) fn add_row(&mut self, shape: Shape, columns: &Columns, losses: Losses) {
        *self.shapes.entry(shape).or_default() += 1;
        columns.unused().for_each(|(name, _)| add_name(&mut self.unused_columns, name));
        self.num_inexact_rows += u64::from(columns.is_any_used_inexact());
        self.add_losses(losses);
    }

    /// These counts without the warnings about what a reply teaches, since the model is taught to
    /// avoid this one.
    pub(crate) fn of_bad_reply(mut self) -> Self {
        (self.chats.num_empty_replies, self.chats.num_empty_think_blocks) = (0, 0);
        self
    }

    /// These counts of a rejected side, without what the chosen side has counted for the row.
    pub(crate) fn of_second_side(mut self) -> Self {
        (self.num_chats, self.num_rows_without_chat_template) = (0, 0);
        (self.num_empty_prompts, self.chats.num_empty_prompts) = (0, 0);
        self.of_bad_reply()
    }

    pub(crate) fn add_losses(&mut self, losses: Losses) {
        self.num_dropped_chars += losses.num_dropped_chars;
        self.num_unknown_tokens += losses.num_unknown_tokens;
    }

    pub(crate) fn add_unused_message_key(&mut self, key: &str) {
        add_name(&mut self.unused_message_keys, key);
    }

    /// The shapes found: `messages`, or `messages (9 rows), text (1 row)`.
    pub fn describe_shapes(&self) -> String {
        let describe = |(shape, count): (&Shape, &u64)| match self.shapes.len() {
            1 => shape.to_string(),
            _ => format!("{shape} ({})", counted(*count, "row")),
        };
        self.shapes.iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// One sentence for each thing that the user should know.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.chats.notes();
        notes.extend(self.pairs.notes().chain(self.prompts.notes()));
        let unused =
            [("columns", &self.unused_columns), ("message keys", &self.unused_message_keys)];
        let unused = unused.iter().filter(|(_, found)| !found.is_empty());
        let unused: Vec<_> =
            unused.map(|(what, found)| format!("{what} not used: {}", names(*found))).collect();
        if !unused.is_empty() {
            notes.push(unused.join("; "));
        }
        if self.num_rows_without_chat_template > 0 {
            notes.push(format!(
                "packed {} as plain text, without the tokenizer's chat template; to train a chat \
                 model, name the parts, as in `--columns user=prompt,assistant=completion`",
                counted(self.num_rows_without_chat_template, "row")
            ));
        }
        if self.num_special_tokens_in_text > 0 {
            notes.push(format!(
                "the plain text holds {}; `--special-tokens-in-text text` encodes them as ordinary \
                 characters",
                counted(self.num_special_tokens_in_text, "special token")
            ));
        }
        let counts = [
            (
                self.num_inexact_rows,
                "rows with NaN, a huge integer, binary data or a timestamp, not kept as written",
            ),
            (self.num_empty_prompts, "rows of plain text with an empty prompt"),
            (self.num_dropped_chars, "characters that the tokenizer drops"),
            (self.num_unknown_tokens, "unknown tokens"),
            (self.num_removed_padding_tokens, "padding tokens removed by `attention_mask`"),
            (self.num_unmasked_chats, "chats trained on whole, prompts included, as in NeMo"),
            (self.num_missing_labels, "rows given an empty answer for a missing label, as in NeMo"),
        ];
        let found = counts.into_iter().filter(|(count, _)| *count > 0);
        notes.extend(found.map(|(count, what)| format!("{what}: {}", grouped(count))));
        notes
    }
}

fn add_name(names: &mut BTreeSet<String>, name: &str) {
    if !names.contains(name) {
        names.insert(name.to_owned());
        if names.len() > MAX_UNUSED_NAMES {
            names.pop_last();
        }
    }
}

impl AddAssign for SampleCounts {
    fn add_assign(&mut self, other: Self) {
        for (shape, count) in other.shapes {
            *self.shapes.entry(shape).or_default() += count;
        }
        other.unused_columns.iter().for_each(|name| add_name(&mut self.unused_columns, name));
        other.unused_message_keys.iter().for_each(|key| self.add_unused_message_key(key));
        for (name, count) in other.missing_columns {
            *self.missing_columns.entry(name).or_default() += count;
        }
        self.num_rows_without_chat_template += other.num_rows_without_chat_template;
        self.num_empty_prompts += other.num_empty_prompts;
        self.num_special_tokens_in_text += other.num_special_tokens_in_text;
        self.num_inexact_rows += other.num_inexact_rows;
        self.num_chats += other.num_chats;
        self.chats += other.chats;
        self.pairs += other.pairs;
        self.prompts += other.prompts;
        self.num_dropped_chars += other.num_dropped_chars;
        self.num_unknown_tokens += other.num_unknown_tokens;
        self.num_removed_padding_tokens += other.num_removed_padding_tokens;
        self.num_unmasked_chats += other.num_unmasked_chats;
        self.num_missing_labels += other.num_missing_labels;
    }
}
