//! Tests for text that is empty or only white space, as Python defines white space.

use serde_json::Value as Json;
use trainio_jinja::is_space;

pub(crate) fn is_blank(text: &str) -> bool {
    text.chars().all(is_space)
}

/// Whether `json` has any text that should show up in the rendered chat.
pub(crate) fn has_text(json: &Json) -> bool {
    match json {
        Json::String(text) => !is_blank(text),
        Json::Array(items) => items.iter().any(has_text),
        Json::Object(fields) => !fields.is_empty(),
        _ => false,
    }
}
