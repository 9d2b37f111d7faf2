//! What a caller gives: the options of a job, and one chat.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use trainio_core::display::excerpt;
use trainio_core::options::{defaults, json_object};
use trainio_core::{Error, Result};

/// The date that templates print unless [`ChatOptions::date`] says otherwise.
pub const DEFAULT_DATE: &str = "2025-01-01";
/// The template variables that come from the chat itself, and that a caller cannot set.
pub(crate) const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Which tokens of a chat are targets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrainOn {
    /// Every reply whose `weight` is not 0.
    #[default]
    Assistant,
    /// The last reply, unless its `weight` is 0.
    Last,
    /// Every token, except those of messages whose `weight` is 0.
    All,
}

trainio_core::choice!(TrainOn);

/// How many samples a chat with several replies gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Turns {
    /// A reply gets its own sample only if the template prints it differently when more messages
    /// follow.
    #[default]
    Auto,
    /// Every trained reply gets its own sample.
    Separate,
    /// The chat is one sample, even if the template then hides the reasoning of earlier replies.
    Together,
}

trainio_core::choice!(Turns);

/// What a special token means when it is written in the text of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpecialTokensInText {
    /// The template's own turn and stop tokens are refused. Others are kept and counted.
    #[default]
    Error,
    /// It is that token, as in transformers.
    Keep,
    /// It is ordinary text, and is encoded as its characters.
    Text,
}

trainio_core::choice!(SpecialTokensInText);

/// How chats become tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct ChatOptions {
    /// Variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    #[arg(default_value = "{}", hide_default_value = true)]
    pub template_kwargs: Map<String, Value>,

    /// Today's date, for templates that print it
    #[arg(long, value_name = "YYYY-MM-DD", default_value = DEFAULT_DATE)]
    pub date: String,

    /// Train every reply, the last reply, or every token
    #[arg(long, default_value_t)]
    pub train_on: TrainOn,

    /// Go on if the template leaves out part of a chat, such as tool calls or reasoning
    #[arg(long)]
    pub accept_omissions: bool,

    /// Add the tokenizer's EOS after the final reply if the template has no stop token
    #[arg(long)]
    pub append_stop_token: bool,

    /// How many samples a chat gives. With auto, a reply gets its own sample if the template prints
    /// it differently once the chat goes on, for example without its reasoning
    #[arg(long, default_value_t)]
    pub turns: Turns,

    /// What to do when a message holds one of the template's own tokens, such as <|im_end|>: stop
    /// with an error, keep it as that token, or encode it as ordinary text
    #[arg(long, default_value_t)]
    pub special_tokens_in_text: SpecialTokensInText,
}

impl Default for ChatOptions {
    fn default() -> Self {
        defaults()
    }
}

impl ChatOptions {
    /// Refuses options that no template could take.
    pub fn check(&self) -> Result<()> {
        self.today()?;
        reserved_variable(&self.template_kwargs).map_or(Ok(()), |why| Err(Error::usage(why)))
    }

    pub(crate) fn today(&self) -> Result<Date> {
        let date = Date::strptime("%Y-%m-%d", &self.date).ok().filter(|date| date.year() >= 1000);
        date.ok_or_else(|| {
            Error::usage(format!("the date must be YYYY-MM-DD, found `{}`", excerpt(&self.date)))
        })
    }
}

/// An error message for the first reserved name in `variables`, if there is one.
pub(crate) fn reserved_variable(variables: &Map<String, Value>) -> Option<String> {
    let name = RESERVED.into_iter().find(|&name| variables.contains_key(name))?;
    Some(format!("`{name}` cannot be set among the template's variables"))
}

/// One conversation, in OpenAI's layout. `trainio_samples::Conversation` reads other layouts into
/// it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chat<'a> {
    /// Objects with `role` and `content`, and perhaps `tool_calls` and `reasoning_content`.
    /// A `weight` of 0 switches a message's training off. `untrained_ranges`, as in `[[0, 9]]`,
    /// switches it off for those bytes of the message's text.
    pub messages: &'a [Value],
    /// The definitions of the tools that the assistant may call.
    pub tools: Option<&'a [Value]>,
    /// Variables for this chat alone. They win over [`ChatOptions::template_kwargs`].
    pub template_kwargs: Option<&'a Map<String, Value>>,
}
