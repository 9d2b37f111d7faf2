//! What a template left out of a chat.

use serde_json::Value as Json;

use crate::ChatCounts;
use crate::conversation::{Content, Conversation, Role, function_of, has_thought, split_thinking};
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
pub(crate) fn has_text(json: &Json) -> bool {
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

/// What one render lacks.
#[derive(Default)]
pub(crate) struct Losses {
    pub counts: ChatCounts,
    /// The earlier replies whose reasoning the template hides by design, in order.
    pub hidden: Vec<usize>,
    /// The messages of whose text only a part is printed, in order.
    pub shortened: Vec<usize>,
    /// The first message that is not printed whole.
    pub first_incomplete: Option<usize>,
}

/// Compares the first `len` messages of `chat` with what was printed of them.
pub(crate) fn find(
    chat: &Conversation,
    len: usize,
    printed: &Printed,
    shown: ShownReasoning,
) -> Losses {
    let Losses { mut counts, mut hidden, mut shortened, mut first_incomplete } = Losses::default();
    let documents = chat.variable("documents").map_or([].as_slice(), |documents| {
        documents.as_array().map_or(std::slice::from_ref(documents), Vec::as_slice)
    });
    let is_lost = |&(i, x): &(usize, &Json)| has_text(x) && !printed.has(Part::Document, i, 0);
    counts.num_omitted_documents = documents.iter().enumerate().filter(is_lost).count() as u64;
    let tools = chat.chat.tools.unwrap_or_default().iter().enumerate();
    let lost = tools.filter(|&(i, x)| has_text(x) && !printed.has(Part::ToolDefinition, i, 0));
    counts.num_omitted_tool_definitions = lost.count() as u64;
    for (i, message) in chat.messages[..len].iter().enumerate() {
        let is_earlier = i + 1 < len;
        let says_nothing = message.content.texts().all(is_blank)
            && message.calls.is_empty()
            && !message.reasoning.is_some_and(has_text);
        let is_trained = message.role == Role::Assistant && message.has_weight;
        counts.num_empty_replies += u64::from(is_trained && says_nothing);
        counts.num_empty_prompts += u64::from(message.role == Role::User && says_nothing);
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
            lost_text |= !is_blank(rest) && lacks(Part::Content, k);
            is_shortened |= printed.is_shortened(rest, i, k);
            if !thinking.is_empty()
                && let Some(intro) = thinking.split_once("<think>").map(|it| it.0.trim())
            {
                let mut pieces = printed.pieces(Part::Reasoning, i, INLINE.into());
                is_shortened |= !intro.is_empty() && !pieces.any(|piece| piece.contains(intro));
            }
            lost_inline |= has_thought(thinking) && lacks(Part::Reasoning, INLINE.into());
        }
        shortened.extend((is_shortened && !lost_text).then_some(i));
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
            match is_earlier && message.role == Role::Assistant && can_show {
                true => hidden.push(i),
                false => counts.num_omitted_reasoning += 1,
            }
        }
        if lost_text || lost_field || lost_inline || is_shortened || num_lost_calls > 0 {
            first_incomplete.get_or_insert(i);
        }
    }
    counts.num_hidden_earlier_reasoning = hidden.len() as u64;
    counts.num_shortened_texts = shortened.len() as u64;
    Losses { counts, hidden, shortened, first_incomplete }
}

impl ChatCounts {
    fn omissions(&mut self) -> [(&mut u64, &'static str); 8] {
        [
            (&mut self.num_omitted_tool_calls, "tool calls"),
            (&mut self.num_omitted_tool_definitions, "tool definitions"),
            (&mut self.num_omitted_tool_results, "tool results"),
            (&mut self.num_omitted_system_messages, "system messages"),
            (&mut self.num_omitted_texts, "message texts"),
            (&mut self.num_omitted_reasoning, "reasoning"),
            (&mut self.num_omitted_documents, "documents"),
            (&mut self.num_omitted_thinking_switches, "`enable_thinking`"),
        ]
    }

    pub(crate) fn num_omissions(mut self) -> u64 {
        self.omissions().into_iter().map(|(count, _)| *count).sum()
    }

    /// Takes in the omissions of another render of the same chat, without counting any twice.
    pub(crate) fn raise_omissions(&mut self, mut other: Self) {
        for ((count, _), (other, _)) in self.omissions().into_iter().zip(other.omissions()) {
            *count = (*count).max(*other);
        }
    }

    /// What is left out, as in `tool calls (2), reasoning (1)`.
    pub(crate) fn describe_omissions(mut self) -> String {
        let lost = self.omissions().into_iter().filter(|(count, _)| **count > 0);
        lost.map(|(count, what)| format!("{what} ({count})")).collect::<Vec<_>>().join(", ")
    }
}
