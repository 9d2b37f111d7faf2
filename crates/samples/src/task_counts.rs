//! The counts that only preference pairs, labelled replies and prompts have.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use trainio_core::display::counted;

/// What was found in preference pairs and labelled replies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PairCounts {
    /// Pairs that were dropped because their sides have the same tokens.
    pub num_equal_pairs: u64,
    /// Pairs whose sides repeat the prompt. It is used once.
    pub num_repeated_prompts: u64,
    /// Pairs of whole chats that first differ in a message that is not a reply.
    pub num_different_prompts: u64,
    /// Sides with an earlier reply that the template prints differently when it ends the chat.
    pub num_sides_printed_differently: u64,
    /// Pairs that were packed as plain text, although the tokenizer has a chat template.
    #[serde(rename = "num_pairs_without_chat_template")]
    pub num_plain_texts: u64,
}

/// What was found in prompts for RL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptCounts {
    /// Chats whose final reply is not part of the prompt.
    pub num_removed_replies: u64,
    /// Prompts that have tools or template variables of their own.
    #[serde(rename = "num_prompts_with_own_variables")]
    pub num_with_own_variables: u64,
}

/// A sentence for each count that is not zero. `{}` stands for the count with its noun.
fn notes<const N: usize>(counts: [(u64, &str, &str); N]) -> impl Iterator<Item = String> {
    let found = counts.into_iter().filter(|(count, ..)| *count > 0);
    found.map(|(count, noun, note)| note.replace("{}", &counted(count, noun)))
}

impl PairCounts {
    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        notes([
            (self.num_equal_pairs, "pair", "dropped {} whose two sides are equal"),
            (
                self.num_repeated_prompts,
                "pair",
                "the sides of {} repeat the prompt, which is used once",
            ),
            (
                self.num_different_prompts,
                "pair",
                "in {}, the sides differ in a message that is not a reply, so the replies that are \
                 compared have different prompts",
            ),
            (
                self.num_sides_printed_differently,
                "side",
                "in {}, an earlier reply is scored as the template prints it in the whole chat, \
                 and not as it would end the chat",
            ),
            (
                self.num_plain_texts,
                "pair",
                "packed {} as plain text, without the tokenizer's chat template; to train a chat \
                 model, give the sides as messages, or name a column of prompts, as in `--columns \
                 user=prompt`",
            ),
        ])
    }
}

impl PromptCounts {
    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        notes([
            (
                self.num_removed_replies,
                "chat",
                "the final reply of {} is not in the prompt; the whole chat is kept in its column",
            ),
            (
                self.num_with_own_variables,
                "prompt",
                "the tools or template variables of {} are in `prompt_ids`, but TRL and verl take \
                 those from their own settings and not from the rows",
            ),
        ])
    }
}

impl AddAssign for PairCounts {
    fn add_assign(&mut self, other: Self) {
        self.num_equal_pairs += other.num_equal_pairs;
        self.num_repeated_prompts += other.num_repeated_prompts;
        self.num_different_prompts += other.num_different_prompts;
        self.num_sides_printed_differently += other.num_sides_printed_differently;
        self.num_plain_texts += other.num_plain_texts;
    }
}

impl AddAssign for PromptCounts {
    fn add_assign(&mut self, other: Self) {
        self.num_removed_replies += other.num_removed_replies;
        self.num_with_own_variables += other.num_with_own_variables;
    }
}
