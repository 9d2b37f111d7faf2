//! Converts messages of every layout to the one form that chat templates are given.
//!
//! That form is OpenAI's: `role`, `content` as text or text parts, reasoning under
//! `reasoning_content`, and `tool_calls`. Every training flag becomes `weight` or
//! `untrained_ranges`. A message that has this form already is neither copied nor changed, so its
//! ids equal those of transformers.

mod calls;
mod draft;
mod pairs;
mod parts;
mod read;
mod roles;

use std::borrow::Cow;

use serde_json::{Value, json};
use trainio_core::{Error, Result};

pub(crate) use self::pairs::expand_pairs;
pub(crate) use self::roles::{is_reply, is_system, role_name};
use crate::columns::{field, is_among};
use crate::flags::{Flag, looks_like_flag};
use crate::media::holds_media;
use crate::other_tasks::{is_preference_side, is_quality_label};

/// The keys that reasoning comes under, in the order that transformers prefers them.
pub(crate) const REASONING_KEYS: &[&str] = &["reasoning_content", "thinking", "reasoning"];

/// The options that decide how messages are read.
#[derive(Clone, Copy)]
pub(crate) struct Rules<'a> {
    /// Keys and types of content parts to leave out.
    pub ignored: &'a [String],
    /// Whether prompts are trained too.
    pub trains_all: bool,
}

impl Rules<'_> {
    fn ignores(&self, key: &str) -> bool {
        is_among(key, self.ignored)
    }

    /// Marks a message as untrained before it is normalised.
    pub(crate) fn switch_off(&self, message: &mut Value) {
        let (key, value) = if self.ignores("weight") { ("no_loss", 1) } else { ("weight", 0) };
        if let Some(fields) = message.as_object_mut() {
            fields.insert(key.into(), value.into());
        }
    }

    /// Whether a key of a message, part or call can go to the template unconverted and unchecked.
    fn passes_through(&self, key: &str, value: &Value) -> bool {
        value.is_null()
            || !(self.ignores(key)
                || read::is_converted(key)
                || Flag::named(key).is_some()
                || looks_like_flag(key, value)
                || is_quality_label(key, value)
                || is_preference_side(key, value)
                || read::misplaced(key, value).is_some()
                || holds_media(key, value))
    }
}

pub(crate) fn normalise<'a>(messages: Cow<'a, [Value]>, rules: Rules) -> Result<Cow<'a, [Value]>> {
    if messages.is_empty() {
        return Err(Error::bad_row("the chat has no messages"));
    }
    if messages.iter().all(|message| is_canonical(message, rules)) {
        return Ok(messages);
    }
    let mut drafts = Vec::with_capacity(messages.len());
    for (index, message) in messages.iter().enumerate() {
        let noun = if field(message, "from").is_some() { "turn" } else { "message" };
        read::read_message(message, index, rules, &mut drafts)
            .map_err(|error| error.at(format_args!("{noun} {}", index + 1)))?;
    }
    calls::link_results(&mut drafts);
    drafts.into_iter().map(draft::Draft::finish).collect::<Result<Vec<_>>>().map(Cow::Owned)
}

fn is_canonical(message: &Value, rules: Rules) -> bool {
    let Some(fields) = message.as_object() else { return false };
    let Some(role) = field(message, "role").and_then(Value::as_str) else { return false };
    let mut says_something = false;
    let is_fine = |(key, value): (&String, &Value)| match key.as_str() {
        _ if value.is_null() => true,
        key if rules.ignores(key) => false,
        "role" => roles::is_canonical(role),
        "content" => {
            says_something = true;
            parts::is_canonical(value, roles::is_tool(role), rules)
        }
        "tool_calls" => value.as_array().is_some_and(|calls| {
            says_something |= !calls.is_empty();
            calls.iter().all(|call| calls::is_canonical(call, rules))
        }),
        "weight" => value == 0 || value == 1,
        "name" | "tool_call_id" => true,
        key if REASONING_KEYS.contains(&key) => {
            says_something = true;
            value.is_string()
        }
        key => rules.passes_through(key, value),
    };
    fields.iter().all(is_fine) && says_something
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The text of a normalised message, with its parts joined.
pub(crate) fn text_of(message: &Value) -> Cow<'_, str> {
    match field(message, "content") {
        Some(Value::String(text)) => Cow::Borrowed(text),
        Some(Value::Array(parts)) => parts.iter().filter_map(|it| it["text"].as_str()).collect(),
        _ => Cow::Borrowed(""),
    }
}

pub(crate) fn is_sharegpt(messages: &[Value]) -> bool {
    messages.first().is_some_and(|it| field(it, "role").is_none() && field(it, "from").is_some())
}
