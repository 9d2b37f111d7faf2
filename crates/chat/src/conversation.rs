//! A chat whose messages have been checked.

use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value as Json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Chat;
use crate::omissions::{has_text, is_blank};

/// The keys that reasoning comes under, in the order that transformers prefers them.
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
    pub fn texts(self) -> impl Iterator<Item = &'a str> {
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
    /// The bytes of its text that are not trained.
    pub untrained: Vec<Range<usize>>,
}

pub(crate) struct Conversation<'a> {
    pub chat: Chat<'a>,
    pub messages: Vec<Message<'a>>,
    /// About the length of the chat's JSON.
    pub num_bytes: usize,
}

impl<'a> Conversation<'a> {
    pub fn check(chat: &Chat<'a>) -> Result<Self> {
        if chat.messages.is_empty() {
            return Err(Error::bad_row("the chat has no messages"));
        }
        let tools = chat.tools.unwrap_or_default();
        if let Some(i) = tools.iter().position(|tool| !tool.is_object()) {
            return Err(is_not(&format!("tool {}", i + 1), "an object", &tools[i]));
        }
        let check = |(i, json)| Message::check(json).map_err(|e| e.at(place_of_message(i)));
        let messages = chat.messages.iter().enumerate().map(check).collect::<Result<_>>()?;
        let variables = chat.template_kwargs.into_iter().flat_map(Map::values);
        let num_bytes = chat.messages.iter().chain(tools).chain(variables).map(size).sum();
        Ok(Self { chat: *chat, messages, num_bytes })
    }

    pub fn variable(&self, name: &str) -> Option<&'a Json> {
        self.chat.template_kwargs?.get(name).filter(|value| !value.is_null())
    }

    pub fn has_untrained_ranges(&self) -> bool {
        self.messages.iter().any(|message| !message.untrained.is_empty())
    }

    /// Whether the user and the assistant take turns with nothing but text, perhaps after a system
    /// message.
    pub fn is_plain(&self) -> bool {
        let has_system = self.messages[0].role == Role::System;
        let turns = self.messages[usize::from(has_system)..].iter();
        self.chat.tools.is_none()
            && self.variable("documents").is_none()
            && turns.zip([Role::User, Role::Assistant].iter().cycle()).all(|(message, &role)| {
                let has_no_thinking = |text| split_thinking(text).0.is_empty();
                message.role == role
                    && message.calls.is_empty()
                    && message.reasoning.is_none()
                    && message.has_text()
                    && message.content.texts().all(has_no_thinking)
            })
    }

    pub fn role_before(&self, message: usize) -> Option<Role> {
        message.checked_sub(1).map(|before| self.messages[before].role)
    }

    pub fn last_reply(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == Role::Assistant)
    }
}

pub(crate) fn place_of_message(index: usize) -> String {
    format!("message {}", index + 1)
}

impl<'a> Message<'a> {
    fn check(json: &'a Json) -> Result<Self> {
        let fields = json.as_object().ok_or_else(|| is_not("it", "an object", json))?;
        // One walk over a message's few keys is faster than hashing each name.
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
        if let Some(call) = calls.iter().find(|call| !function_of(call)["name"].is_string()) {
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
        Ok(Self { fields, role, content, reasoning, calls, has_weight, untrained })
    }

    /// Whether it has text besides its reasoning.
    pub fn has_text(&self) -> bool {
        let is_reply = self.role == Role::Assistant;
        let mut texts = self.content.texts();
        texts.any(|text| !is_blank(if is_reply { split_thinking(text).1 } else { text }))
    }

    /// Whether it has reasoning, in a field or in a think block.
    pub fn has_reasoning(&self) -> bool {
        self.reasoning.is_some_and(has_text)
            || self.content.texts().any(|text| has_thought(split_thinking(text).0))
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

/// The object with a call's name and arguments, be it wrapped as OpenAI wraps it or not.
pub(crate) fn function_of(call: &Json) -> &Json {
    call.get("function").filter(|function| function.is_object()).unwrap_or(call)
}

/// Splits a reply after its inline think block. The first half is empty if there is none.
pub(crate) fn split_thinking(text: &str) -> (&str, &str) {
    const CLOSE: &str = "</think>";
    let mut candidates = memchr::memchr_iter(b'<', text.as_bytes());
    let found = candidates.find(|&at| text[at..].starts_with(CLOSE));
    text.split_at(found.map_or(0, |at| at + CLOSE.len()))
}

/// Whether there is more in a think block than its tags.
pub(crate) fn has_thought(block: &str) -> bool {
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
