//! A chat whose messages have been checked.

use serde_json::{Map, Value as Json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Chat;

/// The keys that reasoning comes under, in the order that transformers prefers them.
pub(crate) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The keys with which trainers say whether a message is trained, and the value that means yes.
const TRAINING_FLAGS: [(&str, bool); 5] =
    [("weight", true), ("train", true), ("training", true), ("loss", true), ("masked", false)];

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

    /// Refuses what renders without complaint, but would not train what its author meant.
    pub fn check_meaning(&self) -> Result<()> {
        let mut messages = self.messages.iter().enumerate();
        messages.try_for_each(|(i, it)| it.check_meaning().map_err(|e| e.at(place_of_message(i))))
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
        let mut has_weight = true;
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let flag = TRAINING_FLAGS.iter().find(|(name, _)| key.eq_ignore_ascii_case(name));
            let Some(&(_, trains_if)) = flag else { continue };
            let is_set = match value {
                Json::Bool(flag) => *flag,
                _ if value.as_f64() == Some(0.0) => false,
                _ if value.as_f64() == Some(1.0) => true,
                _ => return Err(is_not(&format!("`{key}`"), "0 or 1", value)),
            };
            has_weight &= is_set == trains_if;
        }
        let mut reasonings = REASONING_KEYS.into_iter().filter_map(field);
        let reasoning = reasonings.clone().find(|it| **it != "").or_else(|| reasonings.next());
        let content = check_content(field("content"), role)?;
        let is_empty =
            matches!(content, Content::Absent) && calls.is_empty() && reasoning.is_none();
        if is_empty && !fields.contains_key("content") {
            let keys = names(fields.keys());
            return Err(Error::bad_row(format!("it has no `content`; its keys are {keys}")));
        }
        Ok(Self { fields, role, content, reasoning, calls, has_weight })
    }

    fn check_meaning(&self) -> Result<()> {
        if self.role == Role::Other {
            let role = self.fields["role"].as_str().unwrap_or_default();
            let usual = match role.trim().to_lowercase().as_str() {
                "system" | "developer" => Some("`system`"),
                "user" | "human" => Some("`user`"),
                "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" => Some("`assistant`"),
                "tool" | "tool_response" | "function_response" => Some("`tool`"),
                "tool_call" | "function_call" => Some("`assistant`, with `tool_calls`"),
                _ => None,
            };
            if let Some(usual) = usual {
                return Err(Error::bad_row(format!("templates do not know the role `{role}`"))
                    .with_hint(format!("write it as {usual}")));
            }
        }
        let is_unread = |(key, value): &(&String, &Json)| {
            matches!(key.as_str(), "refusal" | "tool_call") && !value.is_null() && **value != ""
        };
        if let Some((key, _)) = self.fields.iter().find(is_unread) {
            return Err(Error::bad_row(format!("it has a `{key}`, which templates do not read"))
                .with_hint("put text in `content`, and calls in `tool_calls`"));
        }
        for function in self.calls.iter().map(function_of).filter(|it| it["arguments"].is_null()) {
            let others = ["parameters", "args", "input"];
            if let Some(key) = others.iter().find(|key| !function[key].is_null()) {
                return Err(Error::bad_row(format!("a tool call has `{key}` and no `arguments`"))
                    .with_hint("rename it: templates read only `arguments`"));
            }
        }
        match self.content {
            Content::Absent if self.calls.is_empty() && self.reasoning.is_none() => {
                Err(Error::bad_row("its `content` is null"))
            }
            _ => Ok(()),
        }
    }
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
