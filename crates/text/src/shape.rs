//! The kinds of row, and how their columns tell them apart.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, Result};

use crate::column_names::ColumnNames;
use crate::columns::Columns;
use crate::messages::{is_sharegpt, role_name};
use crate::other_tasks;

pub(crate) const CHAT_COLUMNS: &[&str] = &["messages", "conversations", "conversation"];
pub(crate) const COMPLETION_COLUMNS: &[&str] = &["completion", "response"];
pub(crate) const ALPACA_OUTPUT_COLUMNS: &[&str] = &["output", "response"];
pub(crate) const QUESTION_COLUMNS: &[&str] = &["question", "query", "problem", "prompt"];
/// Beside a `response` or `solution`, an `answer` is only the final result, so it comes last.
const ANSWER_COLUMNS: &[&str] = &["response", "solution", "completion", "answer"];

/// What a row holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// `input_ids`, with `labels` or a mask.
    Tokenized,
    /// A list of messages, each with a `role`, or of prompts with their replies.
    Messages,
    /// A list of `from` and `value` turns.
    Sharegpt,
    /// `instruction`, `input` and `output`, as one exchange of a chat.
    Alpaca,
    /// `prompt` and `completion`: two texts that are joined, or two lists of messages.
    PromptCompletion,
    /// A question and its answer, such as `problem` and `solution`, as one exchange of a chat.
    QuestionAnswer,
    /// `input` and `output` as lists of items of OpenAI's Responses API.
    Responses,
    /// Any columns, placed by a prompt template. The default one reads `input` and `output`.
    PromptTemplate,
    /// `text`, all of it trained.
    Text,
    /// Turns in NeMo's own chat format. It is never detected, only asked for.
    NemoChat,
}

impl Shape {
    pub(crate) fn detect(
        columns: &Columns,
        names: &ColumnNames,
        has_template: bool,
    ) -> Result<Self> {
        let has_any = |names: &[&'static str]| columns.first_of(names).is_some();
        let has_messages = |name| columns.find(name).is_some_and(holds_messages);
        // Half of a pair is a bad row of that shape, and must not pass for another.
        let is_null = |name| columns.find(name).is_some_and(|value| value.is_null());
        let is_named = names.assistant.is_some() || names.messages.is_some();
        let is_exchange = || {
            let has_reply = ["response", "solution"].iter().any(|it| columns.find(it).is_some());
            let is_pair = has_any(QUESTION_COLUMNS) && has_reply && !has_messages("prompt")
                || columns.has("query") && columns.has("answer");
            // A base model has no template, but can be trained on a `prompt` or `text` as it is.
            is_pair && (has_template || !has_any(&["prompt", "text"]))
                || columns.has("question") && columns.has("answer")
        };
        if names.user.is_some() {
            Ok(Self::QuestionAnswer)
        } else if columns.has("input_ids") && !is_named {
            Ok(Self::Tokenized)
        } else if let Some(name) = chat_column(columns, names) {
            Ok(if is_sharegpt(&columns.list(name)?) { Self::Sharegpt } else { Self::Messages })
        } else if columns.has("instruction") || is_null("instruction") && columns.has("output") {
            Ok(Self::Alpaca)
        } else if is_named {
            Ok(if has_messages("input") { Self::Responses } else { Self::QuestionAnswer })
        } else if columns.has("prompt") && columns.has("completion") {
            Ok(Self::PromptCompletion)
        } else if is_exchange() {
            Ok(Self::QuestionAnswer)
        } else if columns.has("prompt") && (columns.has("response") || is_null("completion")) {
            Ok(Self::PromptCompletion)
        } else if has_messages("input") || columns.has("input") && has_messages("output") {
            Ok(Self::Responses)
        } else if columns.has("input") && columns.has("output") {
            Ok(Self::PromptTemplate)
        } else if columns.has("text") && !has_messages("prompt") {
            Ok(Self::Text)
        } else if has_any(QUESTION_COLUMNS) {
            Err(other_tasks::no_reply(columns))
        } else {
            let message = format!("no known columns hold a value; found {}", columns.names());
            Err(Error::bad_row(message).with_hint(
                "expected `messages`, `conversations`, `instruction` and `output`, `prompt` and \
                 `completion`, `question` and `answer`, `input` and `output`, `text` or \
                 `input_ids`; name any others, as in `--columns user=title,assistant=body`",
            ))
        }
    }
}

trainio_core::choice!(Shape);

/// The columns that can hold the reply to a question, best first.
pub(crate) fn answer_columns(columns: &Columns) -> &'static [&'static str] {
    // The `answer` to a `problem` is what a reward is computed from, and never a whole reply.
    match columns.first_of(&["question", "query"]) {
        Some(_) => ANSWER_COLUMNS,
        None => &ANSWER_COLUMNS[..ANSWER_COLUMNS.len() - 1],
    }
}

/// The column with the whole list of messages.
pub(crate) fn chat_column<'n>(columns: &Columns, names: &'n ColumnNames) -> Option<&'n str> {
    // Vertex has its messages under `contents`, where other files have plain text.
    let vertex = || columns.find("contents").is_some_and(holds_messages).then_some("contents");
    names.messages.as_deref().or_else(|| columns.first_of(CHAT_COLUMNS)).or_else(vertex)
}

/// Whether a value is a list of messages, or the JSON text of one.
pub(crate) fn holds_messages(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.first().is_some_and(Value::is_object),
        Value::String(text) if text.starts_with('[') => {
            let items = serde_json::from_str::<Vec<Value>>(text).unwrap_or_default();
            // A reply can be JSON too, so here each item must have a usual role.
            let is_message = |it| {
                matches!(role_name(it), "system" | "developer" | "user" | "assistant" | "tool")
            };
            !items.is_empty() && items.iter().all(is_message)
        }
        _ => false,
    }
}

/// Whether an unused column holds a reply, or the right answer that a reward is computed from.
pub(crate) fn has_answer(columns: &Columns) -> bool {
    let others = ["output", "ground_truth", "reward_model"];
    columns.unused().any(|(name, _)| ANSWER_COLUMNS.contains(&name) || others.contains(&name))
}
