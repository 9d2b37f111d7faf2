//! A chat whose messages have been checked.

use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value as Json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Chat;
use crate::blank::{has_text, is_blank};

/// The keys under which a message may hold its reasoning, in transformers' order of preference.
pub(crate) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The key of a message that lists the byte ranges of its text that are not trained.
pub(crate) const UNTRAINED_RANGES: &str = "untrained_ranges";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
    Tool,
    Other,
}

#[derive(Clone, Copy)]
pub(crate) enum Content<'a> {
    Absent,
    Text(&'a str),
    /// Content parts, all of them text.
    Parts(&'a [Json]),
    /// A tool's result that is not text.
    Data(&'a Json),
}

impl<'a> Content<'a> {
    /// The text, part by part.
    pub(crate) fn texts(self) -> impl Iterator<Item = &'a str> {
        let (one, parts) = match self {
            Self::Text(text) => (Some(text), [].as_slice()),
            Self::Parts(parts) => (None, parts),
            Self::Absent | Self::Data(_) => (None, [].as_slice()),
        };
        one.into_iter().chain(parts.iter().filter_map(text_of_part))
    }
}

pub(crate) struct Message<'a> {
    pub fields: &'a Map<String, Json>,
    pub role: Role,
    pub content: Content<'a>,
    pub reasoning: Option<&'a Json>,
    pub calls: &'a [Json],
    /// False if its `weight` is 0.
    pub has_weight: bool,
    /// Whether any part of its text has an inline `<think>` block.
    pub has_think_block: bool,
    /// The bytes of its text that are not trained.
    pub untrained: Vec<Range<usize>>,
}

pub(crate) struct Conversation<'a> {
    pub chat: Chat<'a>,
    pub messages: Vec<Message<'a>>,
    /// The approximate length of the chat as JSON.
    pub num_bytes: usize,
    /// Whether any tool call has its arguments as a JSON string.
    pub has_text_arguments: bool,
    pub has_object_arguments: bool,
    /// Whether any tool or call lacks the wrapper `{"type": "function", "function": ...}`.
    pub has_bare_functions: bool,
}

impl<'a> Conversation<'a> {
    pub(crate) fn check(chat: &Chat<'a>) -> Result<Self> {
        if chat.messages.is_empty() {
            return Err(Error::bad_row("the chat has no messages"));
        }
        let tools = chat.tools.unwrap_or_default();
        if let Some(i) = tools.iter().position(|tool| !tool.is_object()) {
            return Err(is_not(&format!("tool {}", i + 1), "an object", &tools[i]));
        }
        let check = |(i, json)| Message::check(json).map_err(|e| e.at(message_label(i)));
        let messages: Vec<_> =
            chat.messages.iter().enumerate().map(check).collect::<Result<_>>()?;
        let variables = chat.template_kwargs.into_iter().flat_map(Map::values);
        let num_bytes = chat.messages.iter().chain(tools).chain(variables).map(size).sum();
        let calls = || messages.iter().flat_map(|message| message.calls);
        let arguments = || calls().map(|call| function_field(call, "arguments"));
        let is_bare = |json| get(json, "function").and(get(json, "type")).is_none();
        Ok(Self {
            chat: *chat,
            num_bytes,
            has_text_arguments: arguments().any(Json::is_string),
            has_object_arguments: arguments().any(Json::is_object),
            has_bare_functions: tools.iter().chain(calls()).any(is_bare),
            messages,
        })
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&'a Json> {
        self.chat.template_kwargs?.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn has_untrained_ranges(&self) -> bool {
        self.messages.iter().any(|message| !message.untrained.is_empty())
    }

    /// Whether the user and the assistant take turns with nothing but text, perhaps after a system
    /// message.
    pub(crate) fn is_plain(&self) -> bool {
        let has_system = self.messages[0].role == Role::System;
        let turns = self.messages[usize::from(has_system)..].iter();
        self.chat.tools.is_none()
            && self.variable("documents").is_none()
            && turns.zip([Role::User, Role::Assistant].iter().cycle()).all(|(message, &role)| {
                message.role == role
                    && message.calls.is_empty()
                    && message.reasoning.is_none()
                    && message.has_text()
                    && !message.has_think_block
            })
    }

    pub(crate) fn role_before(&self, message: usize) -> Option<Role> {
        message.checked_sub(1).map(|before| self.messages[before].role)
    }

    pub(crate) fn last_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == Role::Assistant)
    }
}

pub(crate) fn message_label(index: usize) -> String {
    format!("message {}", index + 1)
}

impl<'a> Message<'a> {
    fn check(json: &'a Json) -> Result<Self> {
        let fields = json.as_object().ok_or_else(|| is_not("it", "an object", json))?;
        // A message has few keys, so a linear search is faster than hashing each name.
        let field = |name: &str| {
            fields.iter().find(|(key, value)| *key == name && !value.is_null()).map(|(_, x)| x)
        };
        let role = match field("role") {
            Some(Json::String(role)) => match role.as_str() {
                "system" | "developer" => Role::System,
                "user" => Role::User,
                "assistant" => Role::Assistant,
                "tool" | "function" | "ipython" | "observation" | "environment" => Role::Tool,
                _ => Role::Other,
            },
            Some(other) => return Err(is_not("`role`", "text", other)),
            None => {
                let keys = names(fields.keys());
                return Err(Error::bad_row(format!("it has no `role`; its keys are {keys}")));
            }
        };
        let calls = match field("tool_calls") {
            Some(Json::Array(calls)) => calls.as_slice(),
            Some(other) => return Err(is_not("`tool_calls`", "a list", other)),
            None => &[],
        };
        if let Some(call) = calls.iter().find(|call| !function_field(call, "name").is_string()) {
            return Err(is_not("a tool call", "an object that names a function", call));
        }
        if calls.len() > usize::from(u16::MAX) {
            return Err(Error::bad_row("it has more than 65,535 tool calls"));
        }
        if field("function_call").is_some() && calls.is_empty() {
            return Err(Error::bad_row("it has a `function_call`, which templates do not read")
                .with_hint(r#"write it as `"tool_calls": [{"function": {...}}]`"#));
        }
        let has_weight = match field("weight") {
            None => true,
            Some(Json::Bool(flag)) => *flag,
            Some(weight) if let Some(weight @ (0.0 | 1.0)) = weight.as_f64() => weight == 1.0,
            Some(other) => return Err(is_not("`weight`", "0 or 1", other)),
        };
        let mut reasonings = REASONING_KEYS.into_iter().filter_map(field);
        let reasoning = reasonings.clone().find(|it| **it != "").or_else(|| reasonings.next());
        let content = check_content(field("content"), role)?;
        let is_empty =
            matches!(content, Content::Absent) && calls.is_empty() && reasoning.is_none();
        if is_empty && !fields.contains_key("content") {
            let keys = names(fields.keys());
            return Err(Error::bad_row(format!("it has no `content`; its keys are {keys}")));
        }
        let untrained = field(UNTRAINED_RANGES).map_or(Ok(Vec::new()), |it| ranges(it, content))?;
        let has_think_block = content.texts().any(|text| !split_thinking(text).0.is_empty());
        Ok(Self { fields, role, content, reasoning, calls, has_weight, has_think_block, untrained })
    }

    /// Whether it has text besides its reasoning.
    pub(crate) fn has_text(&self) -> bool {
        self.content.texts().any(|text| !is_blank(self.split_reply(text).1))
    }

    /// Splits one of the message's texts into its `<think>` block and the rest. The first half is
    /// empty unless this is an assistant message with such a block.
    pub(crate) fn split_reply<'t>(&self, text: &'t str) -> (&'t str, &'t str) {
        let may_split = self.has_think_block && self.role == Role::Assistant;
        if may_split { split_thinking(text) } else { ("", text) }
    }

    /// Whether it has reasoning, in a field or in a think block.
    pub(crate) fn has_reasoning(&self) -> bool {
        self.reasoning.is_some_and(has_text)
            || self.has_think_block
                && self.content.texts().any(|text| has_reasoning_text(split_thinking(text).0))
    }
}

/// Reads `untrained_ranges`.
fn ranges(json: &Json, content: Content) -> Result<Vec<Range<usize>>> {
    let text: String = content.texts().collect();
    let bounds = Vec::<[usize; 2]>::deserialize(json).ok().filter(|bounds| {
        let all = bounds.as_flattened();
        all.is_sorted() && all.iter().all(|&bound| text.is_char_boundary(bound))
    });
    let expected = "sorted byte ranges of the message's text";
    let bounds = bounds.ok_or_else(|| is_not("`untrained_ranges`", expected, json))?;
    Ok(bounds.into_iter().map(|[start, end]| start..end).collect())
}

fn check_content(content: Option<&Json>, role: Role) -> Result<Content<'_>> {
    const MEDIA: [&str; 5] = ["image", "audio", "video", "file", "input_"];
    let is_media = |kind: &str| MEDIA.iter().any(|media| kind.starts_with(media));
    match content {
        None => Ok(Content::Absent),
        Some(Json::String(text)) => Ok(Content::Text(text)),
        Some(data @ Json::Array(parts)) => {
            let is_tool = role == Role::Tool;
            let is_text =
                |p: &Json| text_of_part(p).is_some() && (!is_tool || p["type"].is_string());
            let mut others = parts.iter().filter(|part| !is_text(part));
            let refused = others.find(|p| !is_tool || p["type"].as_str().is_some_and(is_media));
            match refused {
                Some(part) if let Some(kind) = part["type"].as_str().filter(|&k| k != "text") => {
                    let kind = excerpt(kind);
                    Err(Error::bad_row(format!("it has a content part of type `{kind}`"))
                        .with_hint("only text is tokenized; reasoning goes in `reasoning_content`"))
                }
                Some(part) => Err(is_not("a content part", "an object with `text`", part)),
                None if is_tool && (parts.is_empty() || !parts.iter().all(is_text)) => {
                    Ok(Content::Data(data))
                }
                None => Ok(Content::Parts(parts)),
            }
        }
        Some(data) if role == Role::Tool => Ok(Content::Data(data)),
        Some(other) => Err(is_not("`content`", "text or a list of parts", other)),
    }
}

fn text_of_part(part: &Json) -> Option<&str> {
    match part["type"].as_str() {
        None | Some("text" | "input_text" | "output_text") => {
            part["text"].as_str().or(part.as_str())
        }
        Some(_) => None,
    }
}

/// The object with a call's name and arguments, with or without OpenAI's `function` wrapper.
pub(crate) fn function_of(call: &Json) -> &Json {
    get(call, "function").filter(|function| function.is_object()).unwrap_or(call)
}

/// The `name` or the `arguments` of a call, or else null.
pub(crate) fn function_field<'a>(call: &'a Json, key: &str) -> &'a Json {
    get(function_of(call), key).unwrap_or(&Json::Null)
}

/// Looks `key` up by a linear search, which is faster than hashing for an object with few keys.
#[inline]
fn get<'a>(object: &'a Json, key: &str) -> Option<&'a Json> {
    object.as_object()?.iter().find(|(known, _)| *known == key).map(|(_, value)| value)
}

/// Splits a reply after its inline think block. The first half is empty if there is none.
pub(crate) fn split_thinking(text: &str) -> (&str, &str) {
    const CLOSE: &str = "</think>";
    let mut candidates = memchr::memchr_iter(b'<', text.as_bytes());
    let found = candidates.find(|&at| text[at..].starts_with(CLOSE));
    text.split_at(found.map_or(0, |at| at + CLOSE.len()))
}

/// Whether there is more in a think block than its tags.
pub(crate) fn has_reasoning_text(block: &str) -> bool {
    let block = block.trim_start();
    let inside = block.strip_prefix("<think>").unwrap_or(block);
    !is_blank(inside.strip_suffix("</think>").unwrap_or(inside))
}

fn is_not(what: &str, expected: &str, found: &Json) -> Error {
    Error::bad_row(format!("{what} must be {expected}, found `{}`", excerpt(&found.to_string())))
}

pub(crate) fn size(json: &Json) -> usize {
    match json {
        Json::String(text) => text.len() + 2,
        Json::Array(items) => 2 + items.iter().map(size).sum::<usize>(),
        Json::Object(fields) => fields.iter().map(|(key, x)| key.len() + 4 + size(x)).sum(),
        _ => 4,
    }
}
