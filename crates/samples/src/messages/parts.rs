//! Content parts: OpenAI's, Anthropic's blocks, and the untyped ones of Bedrock and Vertex.

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::Serializer;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};
use trainio_json::PythonSpacing;

use super::Rules;
use crate::column_names::ignore_option;
use crate::columns::{field, first_field, is_empty, snake_case};
use crate::flags::as_bool;

const TEXT_KEYS: &[&str] = &["text", "value", "content"];
const REASONING_TEXT_KEYS: &[&str] =
    &["thinking", "reasoning", "think", "reasoningText", "text", "value", "content", "summary"];
const ENCRYPTED_KEYS: &[&str] = &["encrypted_content", "redactedContent", "data"];

pub(super) enum Part<'a> {
    Text(String),
    Reasoning(String),
    /// Reasoning that only its provider can read, with the key or type that holds it.
    Encrypted(&'a str),
    Calls(&'a Value),
    Result(&'a Value),
    /// A part that holds nothing to train on, or that the user asked to leave out.
    Nothing,
}

/// Whether `content` can reach the template as it is.
pub(super) fn is_canonical(content: &Value, is_tool: bool, rules: Rules) -> bool {
    let is_text = |part: &Value| {
        let mut fields = part.as_object().into_iter().flatten();
        field(part, "type").is_some_and(|it| it == "text")
            && field(part, "text").is_some_and(Value::is_string)
            && fields.all(|(key, value)| {
                key == "type" || key == "text" || rules.passes_through(key, value)
            })
    };
    match content {
        Value::String(_) => true,
        Value::Array(parts) => parts.iter().all(is_text) || is_tool && !parts.iter().any(is_part),
        _ => is_tool,
    }
}

/// Whether an item is a content part rather than a tool's own data, which may have any `type`.
fn is_part(item: &Value) -> bool {
    let is_typed = field(item, "type").is_some();
    match kind(item).map(|(kind, body)| (snake_case(kind), body)) {
        Some((kind, _)) if kind == "text" => is_typed && first_field(item, TEXT_KEYS).is_some(),
        Some((kind, _)) => {
            is_result(&kind)
                || matches!(&*kind, "input_text" | "output_text" | "inline_data" | "file_data")
                || is_typed && is_media(&kind)
        }
        None => false,
    }
}

fn is_result(kind: &str) -> bool {
    matches!(kind, "tool_result" | "tool_response" | "function_response" | "function_call_output")
}

fn is_media(kind: &str) -> bool {
    let kind = kind.strip_prefix("input_").or(kind.strip_prefix("output_")).unwrap_or(kind);
    ["image", "audio", "video", "file", "inline_data"].iter().any(|it| kind.starts_with(it))
}

/// A part's type, and the object with its fields. Bedrock and Vertex use the type as a key.
fn kind(part: &Value) -> Option<(&str, &Value)> {
    const KINDS: &[&str] = &[
        "toolUse",
        "toolResult",
        "functionCall",
        "function_call",
        "functionResponse",
        "function_response",
        "reasoningContent",
        "inlineData",
        "inline_data",
        "fileData",
        "file_data",
        "image",
        "audio",
        "video",
        "document",
        "cachePoint",
    ];
    match field(part, "type") {
        Some(kind) => Some((kind.as_str()?, part)),
        None => first_field(part, KINDS).or(first_field(part, TEXT_KEYS).map(|_| ("text", part))),
    }
}

pub(super) fn read_part<'a>(part: &'a Value, rules: Rules) -> Result<Part<'a>> {
    if let Value::String(text) = part {
        return Ok(Part::Text(text.clone()));
    }
    let Some((kind, body)) = kind(part) else { return Err(not_text(part)) };
    // Ignoring a column named `text` must not empty the messages.
    if kind != "text" && rules.ignores(kind) {
        return Ok(Part::Nothing);
    }
    let text = |keys| {
        let text = first_field(body, keys).and_then(|(_, text)| nested_text(text, ""));
        text.ok_or_else(|| not_text(part))
    };
    match &*snake_case(kind) {
        "text" if as_bool(&part["thought"]) == Some(true) => match rules.ignores("thought") {
            true => Ok(Part::Nothing),
            false => text(TEXT_KEYS).map(Part::Reasoning),
        },
        "text" | "input_text" | "output_text" => text(TEXT_KEYS).map(Part::Text),
        "refusal" => text(&["refusal", "text"]).map(Part::Text),
        "thinking" | "think" | "reasoning" | "reasoning_content" | "reasoning_text"
        | "reasoning_summary" => read_reasoning(body, rules),
        "redacted_thinking" | "reasoning_encrypted" => Ok(Part::Encrypted(kind)),
        "tool_use" | "tool_call" | "function_call" | "function" => {
            Ok(Part::Calls(first_field(body, &["value", "tool_call"]).map_or(body, |it| it.1)))
        }
        "cache_point" => Ok(Part::Nothing),
        name if is_result(name) => Ok(Part::Result(body)),
        _ => {
            let (ignore, kind) = (ignore_option(&[kind]), excerpt(kind));
            Err(Error::bad_row(format!("it has a content part of type `{kind}`")).with_hint(
                format!(
                    "only text, reasoning and tool use can be packed; leave out such rows with \
                 `--on-bad-row skip`, or such parts with {ignore}"
                ),
            ))
        }
    }
}

fn read_reasoning<'a>(body: &'a Value, rules: Rules) -> Result<Part<'a>> {
    let filled = |key: &&'static str| Some((*key, field(body, key).filter(|it| !is_empty(it))?));
    if let Some((key, value)) = REASONING_TEXT_KEYS.iter().find_map(filled) {
        let separator = if key == "summary" { "\n\n" } else { "" };
        return nested_text(value, separator).map(Part::Reasoning).ok_or_else(|| not_text(value));
    }
    let encrypted = ENCRYPTED_KEYS.iter().filter(|key| !rules.ignores(key)).find_map(filled);
    Ok(encrypted.map_or(Part::Nothing, |(key, _)| Part::Encrypted(key)))
}

/// Reads text that may be wrapped in an object, or split over a list of objects.
fn nested_text(value: &Value, separator: &str) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => {
            let texts = items.iter().map(|item| nested_text(item, separator));
            Some(texts.collect::<Option<Vec<_>>>()?.join(separator))
        }
        _ => nested_text(first_field(value, TEXT_KEYS)?.1, separator),
    }
}

fn not_text(part: &Value) -> Error {
    Error::bad_row(match part.as_object() {
        Some(fields) => {
            format!("a content part has no text; its keys are {}", names(fields.keys()))
        }
        None => format!(
            "a content part must be an object with `text`, found `{}`",
            excerpt(&part.to_string())
        ),
    })
}

/// The texts of a result part. Data becomes JSON text, which is what a server gives the template.
pub(super) fn result_texts(result: &Value, rules: Rules) -> Result<Vec<String>> {
    let Some((key, content)) =
        first_field(result, &["content", "output", "response", "result", "value"])
    else {
        return Ok(vec![String::new()]);
    };
    let items = match content {
        Value::String(text) => return Ok(vec![text.clone()]),
        Value::Array(items) if key == "content" || items.iter().any(is_part) => items,
        data => return Ok(vec![json_text(data)]),
    };
    let mut texts = Vec::new();
    for item in items {
        if kind(item).is_none() && !item.is_string() {
            texts.push(json_text(field(item, "json").unwrap_or(item)));
            continue;
        }
        match read_part(item, rules)? {
            Part::Text(text) => texts.push(text),
            Part::Nothing => {}
            _ => return Err(not_text(item)),
        }
    }
    Ok(texts)
}

/// JSON with a space after each comma and colon, as templates and Python print it.
fn json_text(data: &Value) -> String {
    let mut bytes = Vec::new();
    data.serialize(&mut Serializer::with_formatter(&mut bytes, PythonSpacing))
        .expect("a JSON value can be written to memory");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}
