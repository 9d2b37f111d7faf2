//! What fine-tuning data is for.

use serde::{Deserialize, Serialize};

/// The column with the messages or the text, in a file of prompts.
pub const PROMPT: &str = "prompt";
/// The column with their token ids.
pub const PROMPT_IDS: &str = "prompt_ids";

/// The kind of training that rows are prepared for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Supervised fine-tuning on chats or texts.
    #[default]
    Sft,
    /// DPO or a reward model, on pairs of a chosen and a rejected reply.
    Preference,
    /// KTO, on replies that are labelled as good or bad.
    Feedback,
    /// Reinforcement learning, on prompts with no reply.
    Prompts,
}

crate::choice!(Task);

impl Task {
    /// What reports call one sample of this task.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Sft | Self::Feedback => "sample",
            Self::Preference => "pair",
            Self::Prompts => "prompt",
        }
    }

    /// How many sequences a sample has.
    pub fn num_sequences(self) -> usize {
        if self == Self::Preference { 2 } else { 1 }
    }
}
