//! The kinds of row, and how their columns tell them apart.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

use crate::columns::Columns;

pub(crate) const CHAT_COLUMNS: &[&str] = &["messages", "conversations", "conversation"];
pub(crate) const COMPLETION_COLUMNS: &[&str] = &["completion", "response"];
pub(crate) const ALPACA_OUTPUT_COLUMNS: &[&str] = &["output", "response"];

/// What a row holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// `input_ids`, with `labels` or a mask.
    Tokenized,
    /// A list of `role` and `content` messages.
    Messages,
    /// A list of `from` and `value` turns.
    Sharegpt,
    /// `instruction`, `input` and `output`, as one exchange of a chat.
    Alpaca,
    /// `prompt` and `completion`: two texts that are joined, or two lists of messages.
    PromptCompletion,
    /// `question` and `answer`, as one exchange of a chat.
    QuestionAnswer,
    /// Any columns, placed by a prompt template. The default one reads `input` and `output`.
    PromptTemplate,
    /// `text`, all of it trained.
    Text,
    /// Turns in NeMo's own chat format. Never detected, only asked for.
    NemoChat,
}

impl Shape {
    pub(crate) fn detect(columns: &Columns) -> Result<Self> {
        let has_any = |names| columns.first_of(names).is_some();
        // Half of a pair is a bad row of that shape, and must not pass for another.
        let is_null = |name| columns.find(name).is_some_and(|value| value.is_null());
        if columns.has("input_ids") {
            Ok(Self::Tokenized)
        } else if let Some(name) = columns.first_of(CHAT_COLUMNS) {
            let turns = columns.list(name)?;
            let is_sharegpt = turns.first().is_some_and(|turn| turn.get("from").is_some());
            Ok(if is_sharegpt { Self::Sharegpt } else { Self::Messages })
        } else if columns.has("instruction") || is_null("instruction") && columns.has("output") {
            Ok(Self::Alpaca)
        } else if columns.has("prompt") && (has_any(COMPLETION_COLUMNS) || is_null("completion")) {
            Ok(Self::PromptCompletion)
        } else if columns.has("question") && columns.has("answer") {
            Ok(Self::QuestionAnswer)
        } else if columns.has("input") && columns.has("output") {
            Ok(Self::PromptTemplate)
        } else if columns.has("text") {
            Ok(Self::Text)
        } else {
            let message = format!("no known columns hold a value; found {}", columns.names());
            Err(Error::bad_row(message).with_hint(
                "expected `messages`, `conversations`, `instruction` and `output`, `prompt` and \
                 `completion`, `question` and `answer`, `input` and `output`, `text` or \
                 `input_ids`; name any others in a template, as in \
                 --prompt-template '{context} {reply}'",
            ))
        }
    }
}

trainio_core::choice!(Shape);
