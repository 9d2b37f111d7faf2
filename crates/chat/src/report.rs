//! What a caller gets besides tokens: counts per chat, and facts about the template.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident => $note:literal,)*) => {
        /// What was left out, added or changed on the way from chats to tokens.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct ChatCounts {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl AddAssign for ChatCounts {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }

        impl ChatCounts {
            /// One sentence for each count that is not zero.
            pub fn notes(&self) -> Vec<String> {
                [$((self.$name, $note),)*]
                    .into_iter()
                    .filter(|&(count, _)| count > 0)
                    .map(|(count, note)| {
                        let plural = if count == 1 { "" } else { "s" };
                        note.replace("{n}", &count.to_string()).replace("{s}", plural)
                    })
                    .collect()
            }
        }
    };
}

counts! {
    /// Tool calls whose name or arguments the template does not print.
    num_omitted_tool_calls => "the chat template left out {n} tool call{s}",
    /// Tool definitions that the template does not print.
    num_omitted_tool_definitions => "the chat template left out {n} tool definition{s}",
    /// Tool results that the template does not print.
    num_omitted_tool_results => "the chat template left out {n} tool result{s}",
    /// System and developer messages that the template does not print.
    num_omitted_system_messages => "the chat template left out {n} system message{s}",
    /// Other messages whose text the template does not print.
    num_omitted_texts => "the chat template left out the text of {n} message{s}",
    /// Replies whose reasoning is lost, other than by the design of a reasoning template.
    num_omitted_reasoning => "the chat template left out the reasoning of {n} message{s}",
    /// Documents that the template does not print.
    num_omitted_documents => "the chat template left out {n} document{s}",
    /// Chats that set `enable_thinking`, which the template does not read.
    num_omitted_thinking_switches => "the chat template ignored `enable_thinking` in {n} chat{s}",
    /// Chats with another variable of their own that the template does not read.
    num_with_unread_variables =>
        "the `chat_template_kwargs` of {n} chat{s} hold a variable that the template never reads",
    /// Replies that are not trained, because the template left out all that they say or do.
    num_emptied_replies =>
        "the chat template left nothing to train on in {n} assistant message{s}",
    /// Messages whose text the template prints only in part.
    num_shortened_texts => "the chat template cut part of the text of {n} message{s}",
    /// Earlier replies whose reasoning is in no sample, because the template hides it.
    num_hidden_earlier_reasoning =>
        "the chat template hid the reasoning of {n} earlier message{s}, as it does at inference",
    /// Chats that gave more than one sample.
    num_separated_chats =>
        "{n} chat{s} gave several samples, so that each reply is trained as the model must \
         write it",
    /// Chats whose final reply is trained but has no stop token.
    num_without_stop_token =>
        "no stop token follows the final reply of {n} chat{s}, so the model may not learn to \
         stop; pass `--append-stop-token` to add one",
    /// Chats to which a stop token was added, because the template prints none at the end.
    num_appended_stop_tokens => "a stop token was appended to {n} chat{s}",
    /// Chats in which generation tags did not start and end where a reply does.
    num_corrected_tags =>
        "the template's generation tags were corrected in {n} chat{s}: they did not run from \
         the end of the generation prompt through the stop token",
    /// Replies that the template's generation tags leave out, in whole or in part.
    num_untagged_replies =>
        "the template's generation tags leave all or part of {n} assistant message{s} untrained",
    /// Replies with no text, call or reasoning.
    num_empty_replies => "{n} empty answer{s} will teach the model to stop at once",
    /// User messages with no text.
    num_empty_prompts => "found {n} empty prompt{s}; check that the right column is read",
    /// Trained replies that open with a think block and have no reasoning.
    num_empty_think_blocks => "{n} empty think block{s} will teach the model to skip its reasoning",
    /// Special tokens that are written in a chat's text, and were encoded as those tokens.
    num_special_tokens_in_text =>
        "the text of the chats holds {n} special token{s}; `--special-tokens-in-text text` encodes \
         such tokens as ordinary text",
    /// Messages whose role is none of the usual ones.
    num_unknown_roles => "{n} message{s} with an unusual role will be context, and not trained",
    /// Chats whose content or tool calls were put in the form that the template can print.
    num_reshaped =>
        "the content or tool calls of {n} chat{s} were put in the form that the template reads",
}

/// Where masks come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskMethod {
    /// As `Tracked`, but what the template's `{% generation %}` tags leave out is not trained.
    GenerationTags,
    /// The mask is built from the position of each message in the rendered text.
    Tracked,
}

/// Facts about a chat template, for reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChatInfo {
    /// Where masks come from.
    pub mask_method: MaskMethod,
    /// The tokens that end a reply.
    pub stop_tokens: Vec<String>,
    /// Template variables, as JSON, with which earlier replies would keep their reasoning.
    #[serde(default)]
    pub keeps_reasoning_with: Option<String>,
    /// Whether the template asks for today's date.
    pub prints_date: bool,
    /// What a user should know before training with this template.
    pub warnings: Vec<String>,
}
