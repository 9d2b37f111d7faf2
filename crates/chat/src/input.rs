//! Converts a chat to a template's values, and labels each string with its origin in the chat.

use std::ops::Range;

use serde_json::{Map, Value as Json};
use trainio_core::display::excerpt;
use trainio_jinja::origin::{ChatPlace, Part, Text, Tracked};
use trainio_jinja::{Budget, Fault, JsonStyle, Outcome, Value, to_json};

use crate::conversation::{Content, Message, REASONING_KEYS, Role, UNTRAINED_RANGES, function_of};

/// The value of [`ChatPlace::call`] for reasoning in an inline `<think>` block. Reasoning from a
/// field has 0.
pub(crate) const INLINE: u16 = 1;

/// One way to lay out a chat for a template. The default is the layout that transformers passes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Form {
    pub content: ContentForm,
    pub arguments: ArgumentsForm,
    pub reasoning: ReasoningForm,
    /// Whether to wrap tools and calls in `{"type": "function", "function": ...}` if they are bare.
    pub wraps_functions: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ContentForm {
    #[default]
    AsWritten,
    /// One string, empty if there is no content.
    Text,
    /// That string as a list of one text part.
    Parts,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ArgumentsForm {
    #[default]
    AsWritten,
    Object,
    Text,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ReasoningForm {
    /// The reasoning is under `reasoning_content` and `thinking`, as transformers passes it.
    #[default]
    Usual,
    /// The reasoning is also under this key of the message.
    Key(&'static str),
    /// The reasoning is also the first content part, with this name as its type and as its key:
    /// `{"type": "thinking", "thinking": ...}`.
    Part(&'static str),
}

type Entries<'a> = Vec<(Value<'a>, Value<'a>)>;

/// Builds the values of one chat in one form.
pub(crate) struct Input<'b> {
    pub form: Form,
    pub budget: &'b Budget,
}

impl Input<'_> {
    /// Like transformers, drops null fields and gives reasoning under both of its usual names.
    pub(crate) fn message<'a>(&self, index: usize, message: &Message<'a>) -> Outcome<Value<'a>> {
        let marks = if message.role == Role::Assistant { ChatPlace::REPLY } else { 0 };
        let source = ChatPlace { index: index as u32, call: 0, part: Part::Field, marks };
        let reasoning = source.with_part(Part::Reasoning);
        let mut entries = Vec::with_capacity(message.fields.len());
        for (key, json) in message.fields.iter().filter(|(_, json)| !json.is_null()) {
            let value = match key.as_str() {
                "content" => self.content(message, source)?,
                UNTRAINED_RANGES => continue,
                "tool_calls" => {
                    let call = |(i, call)| self.call(call, ChatPlace { call: i as u16, ..source });
                    Value::list(
                        message.calls.iter().enumerate().map(call).collect::<Outcome<_>>()?,
                    )?
                }
                "tool_responses" => Value::from_json(json, source.with_part(Part::Context))?,
                key if REASONING_KEYS.contains(&key) => Value::from_json(json, reasoning)?,
                _ => Value::from_json(json, source)?,
            };
            // An empty `tool_calls` is dropped, because templates that test only for the key would
            // mistake it for a call. The default form keeps it.
            if key != "tool_calls" || !message.calls.is_empty() || self.form == Form::default() {
                entries.push((key.as_str().into(), value));
            }
        }
        let needs_content =
            self.form.content != ContentForm::AsWritten || self.reasoning_part(message).is_some();
        if matches!(message.content, Content::Absent) && needs_content {
            entries.push(("content".into(), self.content(message, source)?));
        }
        if let Some(json) = message.reasoning {
            let value = Value::from_json(json, reasoning)?;
            let position = |entries: &Entries, name| {
                entries.iter().position(|(key, _)| key.as_str() == Some(name))
            };
            let thinking = position(&entries, "thinking").map(|i| entries.remove(i));
            entries.insert(0, thinking.unwrap_or(("thinking".into(), value.clone())));
            let own_key = match self.form.reasoning {
                ReasoningForm::Key(key) => Some(key),
                _ => None,
            };
            for key in ["reasoning_content"].into_iter().chain(own_key) {
                if position(&entries, key).is_none() {
                    entries.push((key.into(), value.clone()));
                }
            }
        }
        Value::dict(entries, Some(source))
    }

    /// The name of the content part that holds the message's reasoning, and that reasoning.
    fn reasoning_part<'a>(&self, message: &Message<'a>) -> Option<(&'static str, &'a Json)> {
        let ReasoningForm::Part(name) = self.form.reasoning else { return None };
        Some((name, message.reasoning.filter(|reasoning| **reasoning != "")?))
    }

    fn content<'a>(&self, message: &Message<'a>, at: ChatPlace) -> Outcome<Value<'a>> {
        let (source, reasoning) = (at.with_part(Part::Content), self.reasoning_part(message));
        let mut offset = 0;
        let mut texts = message.content.texts().enumerate().map(|(i, text)| {
            offset += text.len();
            without_ranges(
                labelled(message.split_reply(text), i, source),
                offset - text.len(),
                &message.untrained,
            )
        });
        let text = match (message.content, self.form.content) {
            (Content::Parts(parts), ContentForm::AsWritten) if reasoning.is_none() => {
                let parts = parts.iter().zip(texts).map(|(part, text)| match part {
                    Json::Object(fields) => text_part(fields, text, at),
                    _ => Ok(text.into()),
                });
                return Value::list(parts.collect::<Outcome<_>>()?);
            }
            (Content::Data(json), ContentForm::AsWritten) => return Value::from_json(json, source),
            (Content::Data(json), _) => self.json_text(json, source)?,
            _ => {
                let first = texts.next().unwrap_or(Text::Borrowed("", source));
                texts.fold(first, |all, text| all.joined(&text))
            }
        };
        if self.form.content != ContentForm::Parts && reasoning.is_none() {
            return Ok(text.into());
        }
        let part = |name: &'a str, value| {
            Value::dict(vec![("type".into(), name.into()), (part_key(name, at), value)], None)
        };
        let reasoning = reasoning
            .map(|(name, json)| part(name, Value::from_json(json, at.with_part(Part::Reasoning))?));
        Value::list(
            reasoning.into_iter().chain([part("text", text.into())]).collect::<Outcome<_>>()?,
        )
    }

    /// Formats `json` as text, all of which has the origin `source`, even its punctuation.
    fn json_text<'a>(&self, json: &Json, source: ChatPlace) -> Outcome<Text<'a>> {
        let text = to_json(&Value::from_json(json, source)?, &JsonStyle::default(), self.budget)?;
        Ok(Text::owned(text.as_str(), source))
    }

    fn call<'a>(&self, call: &'a Json, source: ChatPlace) -> Outcome<Value<'a>> {
        let is_wrapped = !std::ptr::eq(function_of(call), call);
        let mut entries = self.call_entries(call, source)?;
        if self.form.wraps_functions {
            if !is_wrapped {
                let is_outer = |key: &Value| matches!(key.as_str(), Some("id" | "type"));
                let function = entries.extract_if(.., |(key, _)| !is_outer(key)).collect();
                entries.push(("function".into(), Value::dict(function, None)?));
            }
            if call.get("type").is_none() {
                entries.insert(0, ("type".into(), "function".into()));
            }
        }
        Value::dict(entries, None)
    }

    fn call_entries<'a>(&self, object: &'a Json, source: ChatPlace) -> Outcome<Entries<'a>> {
        let mut entries = Vec::new();
        for (key, json) in object.as_object().into_iter().flatten() {
            let value = match key.as_str() {
                "function" if json.is_object() => {
                    Value::dict(self.call_entries(json, source)?, None)
                }
                "name" => Value::from_json(json, source.with_part(Part::CallName)),
                "arguments" => self.arguments(json, source.with_part(Part::CallArguments)),
                _ => Value::from_json(json, source),
            };
            entries.push((key.as_str().into(), value?));
        }
        Ok(entries)
    }

    fn arguments<'a>(&self, json: &'a Json, source: ChatPlace) -> Outcome<Value<'a>> {
        match (json, self.form.arguments) {
            (Json::String(text), ArgumentsForm::Object) if text.trim().is_empty() => {
                Value::dict(Vec::new(), None)
            }
            (Json::String(text), ArgumentsForm::Object) => match crate::parse_json(text) {
                Ok(object @ Json::Object(_)) => Value::copy_of_json(&object, source),
                Err(cause) if cause.is_data() => Err(Fault::failed(cause.to_string())),
                _ => Err(Fault::failed(format!(
                    "it needs a tool call's arguments as a JSON object, found `{}`",
                    excerpt(text)
                ))),
            },
            (Json::Object(_), ArgumentsForm::Text) => self.json_text(json, source).map(Value::from),
            _ => Value::from_json(json, source),
        }
    }

    pub(crate) fn documents<'a>(&self, documents: &'a Json) -> Outcome<Value<'a>> {
        let document = |(i, json): (usize, &'a Json)| {
            let source =
                ChatPlace { index: i as u32, part: Part::Document, ..ChatPlace::default() };
            Value::from_json(json, source)
        };
        match documents {
            Json::Array(all) => {
                Value::list(all.iter().enumerate().map(document).collect::<Outcome<_>>()?)
            }
            one => document((0, one)),
        }
    }

    pub(crate) fn tools<'a>(&self, tools: &'a [Json]) -> Outcome<Value<'a>> {
        let tool = |(i, json): (usize, &'a Json)| {
            let source =
                ChatPlace { index: i as u32, part: Part::ToolDefinition, ..ChatPlace::default() };
            let value = Value::from_json(json, source)?;
            if !self.form.wraps_functions || json.get("function").is_some() {
                return Ok(value);
            }
            Value::dict(vec![("type".into(), "function".into()), ("function".into(), value)], None)
        };
        Value::list(tools.iter().enumerate().map(tool).collect::<Outcome<_>>()?)
    }
}

/// The text of one content part. In a reply, an inline think block counts as reasoning.
fn labelled<'a>((thinking, rest): (&'a str, &'a str), part: usize, source: ChatPlace) -> Text<'a> {
    let source = ChatPlace { call: part as u16, ..source };
    if thinking.is_empty() {
        return Text::Borrowed(rest, source);
    }
    let inline = ChatPlace { call: INLINE, part: Part::Reasoning, ..source };
    Text::Borrowed(thinking, inline).joined(&Text::Borrowed(rest, source))
}

/// `text`, which starts at `offset` in its message, with the bytes in `ranges` marked as untrained.
fn without_ranges<'a>(text: Text<'a>, mut offset: usize, ranges: &[Range<usize>]) -> Text<'a> {
    if ranges.is_empty() {
        return text;
    }
    let mut marked = Tracked::default();
    text.visit(|piece, origin| {
        let mut untrained = origin;
        untrained.source.marks |= ChatPlace::UNTRAINED;
        let (first, mut done) = (ranges.partition_point(|range| range.end <= offset), 0);
        for range in ranges[first..].iter().take_while(|range| range.start < offset + piece.len()) {
            let start = range.start.saturating_sub(offset);
            let end = piece.len().min(range.end - offset);
            marked.push(&piece[done..start], origin);
            marked.push(&piece[start..end], untrained);
            done = end;
        }
        marked.push(&piece[done..], origin);
        offset += piece.len();
    });
    marked.into()
}

fn part_key(key: &str, message: ChatPlace) -> Value<'_> {
    Text::Borrowed(key, message.with_part(Part::Wrapper)).into()
}

fn text_part<'a>(
    fields: &'a Map<String, Json>,
    text: Text<'a>,
    at: ChatPlace,
) -> Outcome<Value<'a>> {
    let entry = |(key, json): (&'a String, _)| {
        let value = if key == "text" { text.clone().into() } else { Value::from_json(json, at)? };
        Ok((part_key(key, at), value))
    };
    Value::dict(fields.iter().map(entry).collect::<Outcome<_>>()?, None)
}
