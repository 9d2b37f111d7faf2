//! Detects columns that only repeat text that is already in the sample.

use serde_json::Value;

use crate::Conversation;
use crate::columns::field;
use crate::messages::{REASONING_KEYS, text_of};

/// A test of whether a text contains a substring: [`mentions`] or [`repeats`].
pub(crate) type TextMatcher = fn(&str, &str) -> bool;

/// Whether `text` has `part` as whole words. `42` does not mention `4`.
pub(crate) fn mentions(text: &str, part: &str) -> bool {
    let part = part.trim();
    let is_word = |it: char| it.is_ascii_alphanumeric();
    surroundings(text, part).any(|(before, after)| {
        !(before.ends_with(is_word) && part.starts_with(is_word)
            || part.ends_with(is_word) && after.starts_with(is_word))
    })
}

/// Whether `text` contains `part` other than by chance. A short `part` must be on its own lines or
/// between tags.
pub(crate) fn repeats(text: &str, part: &str) -> bool {
    const MIN_UNIQUE_BYTES: usize = 24;
    let part = part.trim();
    surroundings(text, part).any(|(before, after)| {
        let (before, after) = (before.trim_end_matches(' '), after.trim_start_matches(' '));
        part.len() >= MIN_UNIQUE_BYTES
            || (before.is_empty() || before.ends_with(['\n', '>']))
                && (after.is_empty() || after.starts_with(['\r', '\n', '<']))
    })
}

/// The text before and after each occurrence of `part` in `text`.
fn surroundings<'a>(text: &'a str, part: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    text.match_indices(part).map(|(at, found)| (&text[..at], &text[at + found.len()..]))
}

/// Whether the messages selected by `is_wanted` contain `value`, as content or as reasoning.
pub(crate) fn is_in_chat(
    value: &Value,
    chat: &Conversation,
    is_wanted: fn(&Value) -> bool,
    test: TextMatcher,
) -> bool {
    is_within(value, &|part| {
        chat.messages.iter().filter(|it| is_wanted(it)).any(|message| {
            let mut reasoning =
                REASONING_KEYS.iter().filter_map(|key| field(message, key)?.as_str());
            test(&text_of(message), part) || reasoning.any(|it| test(it, part))
        })
    })
}

/// Whether `holds` is true of every text in `value`, which may be the JSON text of a list.
pub(crate) fn is_within(value: &Value, holds: &dyn Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => {
            let items = || serde_json::from_str::<Vec<Value>>(text).ok();
            text.trim().is_empty()
                || holds(text)
                || items().is_some_and(|items| is_within(&items.into(), holds))
        }
        Value::Array(items) => items.iter().all(|item| is_within(item, holds)),
        Value::Object(fields) => fields.iter().all(|(key, value)| {
            matches!(key.as_str(), "role" | "from" | "type") || is_within(value, holds)
        }),
        Value::Number(number) => holds(&number.to_string()),
        Value::Bool(_) | Value::Null => true,
    }
}
