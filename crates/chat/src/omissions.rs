//! What a template left out of a chat.

use serde_json::Value as Json;
use trainio_jinja::is_space;
use trainio_jinja::origin::Part;

use crate::ChatCounts;
use crate::blank::{has_text, is_blank};
use crate::conversation::{Content, Conversation, Role, function_field, has_reasoning_text};
use crate::input::INLINE;
use crate::printed::Printed;

/// Which kinds of reasoning a template prints in the final reply. If it hides those kinds in
/// earlier replies, that is by design: the model sees the same at inference.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShownReasoning {
    pub field: bool,
    pub inline: bool,
    /// Text in a message that also has a tool call, which gpt-oss treats as reasoning.
    pub text_with_call: bool,
}

fn has_arguments(call: &Json) -> bool {
    match function_field(call, "arguments") {
        Json::String(text) => text.chars().any(|c| !is_space(c) && !"{}".contains(c)),
        other => has_text(other),
    }
}

/// What the template left out of one render.
#[derive(Default)]
pub(crate) struct Omissions {
    pub counts: ChatCounts,
    /// The earlier replies whose reasoning the template hides by design, in order.
    pub hidden: Vec<usize>,
    /// The messages whose text is only partly printed, in order.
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
) -> Omissions {
    let Omissions { mut counts, mut hidden, mut shortened, mut first_incomplete } =
        Omissions::default();
    let documents = chat.variable("documents").map_or([].as_slice(), |documents| {
        documents.as_array().map_or(std::slice::from_ref(documents), Vec::as_slice)
    });
    let is_lost = |&(i, x): &(usize, &Json)| has_text(x) && !printed.has(Part::Document, i, 0);
    counts.num_omitted_documents = documents.iter().enumerate().filter(is_lost).count() as u64;
    let tools = chat.chat.tools.unwrap_or_default().iter().enumerate();
    let lost = tools.filter(|&(i, x)| has_text(x) && !printed.has(Part::ToolDefinition, i, 0));
    counts.num_omitted_tool_definitions = lost.count() as u64;
    for (i, (message, printed)) in chat.messages[..len].iter().zip(printed.by_message()).enumerate()
    {
        let is_earlier = i + 1 < len;
        let says_nothing = message.content.texts().all(is_blank)
            && message.calls.is_empty()
            && !message.reasoning.is_some_and(has_text);
        let is_trained = message.role == Role::Assistant && message.has_weight;
        counts.num_empty_replies += u64::from(is_trained && says_nothing);
        counts.num_empty_prompts += u64::from(message.role == Role::User && says_nothing);
        counts.num_unknown_roles += u64::from(message.role == Role::Other);
        let lost_calls = message.calls.iter().enumerate().filter(|&(k, call)| {
            !printed.has(Part::CallName, k) && has_text(function_field(call, "name"))
                || !printed.has(Part::CallArguments, k) && has_arguments(call)
        });
        let num_lost_calls = lost_calls.count() as u64;
        counts.num_omitted_tool_calls += num_lost_calls;

        let lacks = |part, k| !printed.has(part, k);
        let mut lost_text = matches!(message.content, Content::Data(data) if has_text(data))
            && lacks(Part::Content, 0);
        let (mut lost_inline, mut is_shortened) = (false, false);
        for (k, text) in message.content.texts().enumerate() {
            let (thinking, rest) = message.split_reply(text);
            lost_text |= lacks(Part::Content, k) && !is_blank(rest);
            is_shortened |= printed.is_shortened(rest, k);
            if !thinking.is_empty()
                && let Some(intro) = thinking.split_once("<think>").map(|it| it.0.trim())
            {
                let mut pieces = printed.pieces(Part::Reasoning, INLINE.into());
                is_shortened |= !intro.is_empty() && !pieces.any(|piece| piece.contains(intro));
            }
            lost_inline |= !thinking.is_empty()
                && has_reasoning_text(thinking)
                && lacks(Part::Reasoning, INLINE.into());
        }
        shortened.extend((is_shortened && !lost_text).then_some(i));
        let lost_field = message.reasoning.is_some_and(has_text) && lacks(Part::Reasoning, 0);
        let hid_preamble =
            lost_text && is_earlier && shown.text_with_call && !message.calls.is_empty();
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
    Omissions { counts, hidden, shortened, first_incomplete }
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

    /// Merges in the omissions of another render of the same chat. It takes the larger of each pair
    /// of counts, so that nothing is counted twice.
    pub(crate) fn merge_omissions(&mut self, mut other: Self) {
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
