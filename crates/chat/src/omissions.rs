//! What a template left out of a chat.

use serde_json::Value as Json;
use trainio_core::Error;

use crate::ChatCounts;
use crate::conversation::{Content, Conversation, Role, function_of, split_thinking};
use crate::input::INLINE;
use crate::jinja::is_space;
use crate::origin::{Part, Source, Tracked};

/// Which kinds of reasoning a template prints in a final reply. Hiding those in earlier replies is
/// its design, and what the model sees at inference.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShownReasoning {
    pub field: bool,
    pub inline: bool,
    /// Text beside a tool call, which gpt-oss takes for reasoning.
    pub beside_call: bool,
}

/// The pieces of a chat of which something other than whitespace was printed.
pub(crate) struct Printed<'t>(Vec<(Key, &'t str)>);

type Key = (u8, u32, u16);

impl<'t> Printed<'t> {
    pub fn in_text(text: &'t Tracked) -> Self {
        let runs = text.runs().iter();
        let copied =
            runs.filter(|run| !matches!(run.origin.source.part, Part::Template | Part::Field));
        let pieces = copied.map(|run| (run.origin.source, &text.as_str()[run.range()]));
        Self::of(pieces.filter(|(_, piece)| !is_blank(piece)))
    }

    pub fn of(pieces: impl Iterator<Item = (Source, &'t str)>) -> Self {
        let mut all: Vec<_> =
            pieces.map(|(s, text)| ((s.part as u8, s.index, s.call), text)).collect();
        all.sort_unstable_by_key(|&(key, _)| key);
        Self(all)
    }

    fn pieces(
        &self,
        part: Part,
        index: usize,
        call: usize,
    ) -> impl Iterator<Item = &'t str> + Clone {
        let wanted = (part as u8, index as u32, call as u16);
        let from_first = &self.0[self.0.partition_point(|(key, _)| *key < wanted)..];
        from_first.iter().take_while(move |(key, _)| *key == wanted).map(|&(_, text)| text)
    }

    pub fn has(&self, part: Part, index: usize, call: usize) -> bool {
        self.pieces(part, index, call).next().is_some()
    }

    pub fn has_any(&self, part: Part) -> bool {
        self.0.binary_search_by_key(&(part as u8), |(key, _)| key.0).is_ok()
    }

    /// Whether fewer characters were printed than `text` has, whitespace aside.
    fn is_shortened(&self, text: &str, message: usize, part: usize) -> bool {
        let pieces = self.pieces(Part::Content, message, part);
        let num_visible = |text: &str| text.chars().filter(|&c| !is_space(c)).count();
        let num_bytes: usize = pieces.clone().map(str::len).sum();
        num_bytes != text.len() && pieces.map(num_visible).sum::<usize>() < num_visible(text)
    }
}

pub(crate) fn is_blank(text: &str) -> bool {
    text.chars().all(is_space)
}

/// Whether there is any text in `json` to look for in the output.
fn has_text(json: &Json) -> bool {
    match json {
        Json::String(text) => !is_blank(text),
        Json::Array(items) => items.iter().any(has_text),
        Json::Object(fields) => !fields.is_empty(),
        _ => false,
    }
}

fn has_arguments(call: &Json) -> bool {
    match &function_of(call)["arguments"] {
        Json::String(text) => text.chars().any(|c| !is_space(c) && !"{}".contains(c)),
        other => has_text(other),
    }
}

pub(crate) fn count(chat: &Conversation, printed: &Printed, shown: ShownReasoning) -> ChatCounts {
    let mut counts = ChatCounts::default();
    let tools = chat.chat.tools.unwrap_or_default().iter().enumerate();
    let lost = tools.filter(|&(i, x)| has_text(x) && !printed.has(Part::ToolDefinition, i, 0));
    counts.num_omitted_tool_definitions = lost.count() as u64;
    for (i, message) in chat.messages.iter().enumerate() {
        let is_earlier = i + 1 < chat.messages.len();
        let says_nothing = message.content.texts().all(is_blank)
            && message.calls.is_empty()
            && !message.reasoning.is_some_and(has_text);
        let is_trained = message.role == Role::Assistant && message.has_weight;
        counts.num_empty_replies += u64::from(is_trained && says_nothing);
        counts.num_unknown_roles += u64::from(message.role == Role::Other);
        let lost_calls = message.calls.iter().enumerate().filter(|&(k, call)| {
            has_text(&function_of(call)["name"]) && !printed.has(Part::CallName, i, k)
                || has_arguments(call) && !printed.has(Part::CallArguments, i, k)
        });
        let num_lost_calls = lost_calls.count() as u64;
        counts.num_omitted_tool_calls += num_lost_calls;

        let lacks = |part, k| !printed.has(part, i, k);
        let mut lost_text = matches!(message.content, Content::Data(data) if has_text(data) && lacks(Part::Content, 0));
        let (mut lost_inline, mut is_shortened) = (false, false);
        for (k, text) in message.content.texts().enumerate() {
            let is_reply = message.role == Role::Assistant;
            let (thinking, rest) = if is_reply { split_thinking(text) } else { ("", text) };
            let thought = thinking.trim_start().trim_start_matches("<think>");
            lost_text |= !is_blank(rest) && lacks(Part::Content, k);
            is_shortened |= printed.is_shortened(rest, i, k);
            if !thinking.is_empty()
                && let Some(intro) = thinking.split_once("<think>").map(|it| it.0.trim())
            {
                let mut pieces = printed.pieces(Part::Reasoning, i, INLINE.into());
                is_shortened |= !intro.is_empty() && !pieces.any(|piece| piece.contains(intro));
            }
            lost_inline |= !is_blank(thought.trim_end_matches("</think>"))
                && lacks(Part::Reasoning, INLINE.into());
        }
        counts.num_shortened_texts += u64::from(is_shortened && !lost_text);
        let lost_field = message.reasoning.is_some_and(has_text) && lacks(Part::Reasoning, 0);
        let hid_preamble =
            lost_text && is_earlier && shown.beside_call && !message.calls.is_empty();
        if lost_text && !hid_preamble {
            *match message.role {
                Role::System => &mut counts.num_omitted_system_messages,
                Role::Tool => &mut counts.num_omitted_tool_results,
                _ => &mut counts.num_omitted_texts,
            } += 1;
        }
        if lost_field || lost_inline || hid_preamble {
            let can_show = (shown.field || !lost_field) && (shown.inline || !lost_inline);
            *match is_earlier && message.role == Role::Assistant && can_show {
                true => &mut counts.num_hidden_earlier_reasoning,
                false => &mut counts.num_omitted_reasoning,
            } += 1;
        }
    }
    counts
}

impl ChatCounts {
    fn omissions(&self) -> [(u64, &'static str); 6] {
        [
            (self.num_omitted_tool_calls, "tool calls"),
            (self.num_omitted_tool_definitions, "tool definitions"),
            (self.num_omitted_tool_results, "tool results"),
            (self.num_omitted_system_messages, "system messages"),
            (self.num_omitted_texts, "message texts"),
            (self.num_omitted_reasoning, "reasoning"),
        ]
    }

    pub(crate) fn num_omissions(&self) -> u64 {
        self.omissions().iter().map(|(count, _)| count).sum()
    }

    pub(crate) fn omission_error(&self) -> Error {
        let lost = self.omissions().into_iter().filter(|&(count, _)| count > 0);
        let lost: Vec<_> = lost.map(|(count, what)| format!("{what} ({count})")).collect();
        Error::unsupported(format!("the chat template leaves out {}", lost.join(", "))).with_hint(
            "give a template that prints them with `--chat-template`, or pass \
             `--accept-omissions` to train without them",
        )
    }
}
