//! The kinds of row, and how their columns tell them apart.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, Result};

use crate::column_names::ColumnNames;
use crate::columns::{Columns, first_field, is_blank, is_one_of};
use crate::messages::{is_reply, is_sharegpt, role_name};
use crate::other_tasks;

pub(crate) const CHAT_COLUMNS: &[&str] = &["messages", "conversations", "conversation"];
pub(crate) const COMPLETION_COLUMNS: &[&str] = &["completion", "response", "output"];
pub(crate) const ALPACA_OUTPUT_COLUMNS: &[&str] = &["output", "response"];
pub(crate) const QUESTION_COLUMNS: &[&str] = &["question", "query", "problem", "prompt"];
/// Beside a `response` or `solution`, an `answer` is only the final result, so it comes later.
const ANSWER_COLUMNS: &[&str] = &["response", "solution", "completion", "answer", "output"];
/// This omits `answer`, which beside a `problem` is the reward's target and never a whole reply.
const SOLUTION_COLUMNS: &[&str] = &["response", "solution", "completion", "output"];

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
        // In a CSV file that mixes shapes, the columns of the other shapes are empty cells.
        let is_filled = |names: &[&'static str]| columns.first_filled(names).is_some();
        Self::detect_among(columns, names, has_template, &is_filled)
            .or_else(|_| Self::detect_among(columns, names, has_template, &|_| true))
    }

    /// The shape of a row with this list of messages.
    pub(crate) fn of_messages(messages: &[Value]) -> Self {
        if is_sharegpt(messages) { Self::Sharegpt } else { Self::Messages }
    }

    /// Whether the row has its own message list, which was often built from its other columns.
    pub(crate) fn has_message_list(self) -> bool {
        matches!(self, Self::Messages | Self::Sharegpt | Self::Responses)
    }

    /// The first shape whose columns the row has, counting only columns that pass `is_filled`.
    fn detect_among(
        columns: &Columns,
        names: &ColumnNames,
        has_template: bool,
        is_filled: &dyn Fn(&[&'static str]) -> bool,
    ) -> Result<Self> {
        let has_any = |names: &[&'static str]| columns.first_of(names).is_some();
        let has_messages = |name| columns.find(name).is_some_and(holds_messages);
        // A pair with one null column is a bad row of that shape, not a row of another shape.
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
        let is_alpaca = || {
            (columns.has("instruction") || is_null("instruction") && columns.has("output"))
                && (is_filled(&["instruction"])
                    || is_filled(&["input", "context", "output"]) && !is_filled(QUESTION_COLUMNS))
        };
        let has_other_reply =
            || columns.best_of(&["completion", "response", "solution"]) != Some("completion");
        if names.user.is_some() {
            Ok(Self::QuestionAnswer)
        } else if columns.has("input_ids") && !is_named && is_filled(&["input_ids"]) {
            Ok(Self::Tokenized)
        } else if let Some(name) = chat_column(columns, names)
            && (names.messages.is_some() || is_filled(CHAT_COLUMNS) || name == "contents")
        {
            Ok(Self::of_messages(&columns.list(name)?))
        } else if is_alpaca() {
            Ok(Self::Alpaca)
        } else if is_named {
            Ok(if has_messages("input") { Self::Responses } else { Self::QuestionAnswer })
        } else if columns.has("prompt")
            && columns.has("completion")
            && is_filled(&["prompt", "completion"])
            && !has_other_reply()
        {
            Ok(Self::PromptCompletion)
        } else if is_exchange()
            && (is_filled(QUESTION_COLUMNS) || is_filled(&["response", "solution", "answer"]))
        {
            Ok(Self::QuestionAnswer)
        } else if columns.has("prompt")
            && (columns.has("response") || is_null("completion"))
            && is_filled(&["prompt", "response"])
        {
            Ok(Self::PromptCompletion)
        } else if has_messages("input") || columns.has("input") && has_messages("output") {
            Ok(Self::Responses)
        } else if columns.has("input") && columns.has("output") && is_filled(&["input", "output"]) {
            Ok(Self::PromptTemplate)
        } else if columns.has("text") && !has_messages("prompt") && is_filled(&["text"]) {
            Ok(Self::Text)
        } else if has_any(QUESTION_COLUMNS) && columns.has("output") {
            let is_text = !has_template && columns.has("prompt");
            Ok(if is_text { Self::PromptCompletion } else { Self::QuestionAnswer })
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
    match columns.first_of(&["question", "query"]) {
        Some(_) => ANSWER_COLUMNS,
        None => SOLUTION_COLUMNS,
    }
}

/// The question column that contains the others, such as a `prompt` built from `question`. A column
/// that ends with the text of the column `reply` is not a prompt.
pub(crate) fn fullest_question(columns: &Columns, reply: &str) -> Option<&'static str> {
    let text = |name: &str| columns.find(name).filter(|it| !is_blank(it))?.as_str().map(str::trim);
    let first = columns.best_of(QUESTION_COLUMNS)?;
    let others = QUESTION_COLUMNS.iter().filter_map(|name| Some((*name, text(name)?)));
    let fullest = others.fold((first, text(first)?), |best, (name, other)| {
        let is_fuller = other.len() > best.1.len()
            && other.contains(best.1)
            && !text(reply).is_some_and(|reply| other.ends_with(reply));
        if is_fuller { (name, other) } else { best }
    });
    Some(fullest.0)
}

/// Whether `text` is the whole row as one string: it has every used column and ends in the reply.
pub(crate) fn is_whole_row(text: &str, columns: &Columns) -> bool {
    let reply = columns
        .used_texts()
        .filter(|(name, it)| is_one_of(name, ANSWER_COLUMNS) && !it.trim().is_empty())
        .last();
    reply.is_some_and(|(_, reply)| text.trim_end().ends_with(reply.trim()))
        && columns.used_texts().all(|(_, used)| text.contains(used.trim()))
}

/// The column with the whole list of messages.
pub(crate) fn chat_column<'n>(columns: &Columns, names: &'n ColumnNames) -> Option<&'n str> {
    // Vertex has its messages under `contents`, where other files have plain text.
    let vertex = || columns.find("contents").is_some_and(holds_messages).then_some("contents");
    let filled = names.messages.as_deref().or_else(|| columns.first_filled(CHAT_COLUMNS));
    filled.or_else(vertex).or_else(|| columns.first_of(CHAT_COLUMNS))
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

/// The message that a value is the JSON text of, as LLaMA-Factory's sides are in a CSV file.
pub(crate) fn message_in_text(value: &Value) -> Option<Value> {
    let text = value.as_str().filter(|text| text.starts_with('{'))?;
    let message: Value = trainio_chat::parse_json(text).ok()?;
    // A reply can be JSON too, so here it must have the role of a reply and something to say.
    let has_role = first_field(&message, &["role", "from"]).is_some() && is_reply(&message);
    let has_content = first_field(&message, &["content", "value", "tool_calls"]).is_some();
    (has_role && has_content).then_some(message)
}

/// Whether a value is plain text, as opposed to a list of messages. A missing one counts as text.
pub(crate) fn is_plain_text(value: Option<&Value>) -> bool {
    value.is_none_or(|it| !it.is_array() && !it.is_object() && !holds_messages(it))
}

/// Like [`is_plain_text`], for the side of a pair, which may also be one message as JSON text.
pub(crate) fn is_plain_side(value: Option<&Value>) -> bool {
    is_plain_text(value) && value.and_then(message_in_text).is_none()
}

/// Whether an unused column holds a reply, or the right answer that a reward is computed from.
pub(crate) fn has_answer(columns: &Columns) -> bool {
    let others = ["ground_truth", "reward_model"];
    columns.unused().any(|(name, _)| ANSWER_COLUMNS.contains(&name) || others.contains(&name))
}
