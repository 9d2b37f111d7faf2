//! The stretches of rendered text that belong to replies, and where their headers end.

use std::ops::Range;

use trainio_core::{Error, Result};

use crate::conversation::{Conversation, Role, place_of_message};
use crate::omissions::is_blank;
use crate::origin::{Part, Run, Source, Tracked};
use crate::renderer::{Rendered, Renderer};

/// What a template printed during one reply's turn without a break. A reply has several segments
/// if tool results are printed in the middle of it.
pub(crate) struct Segment {
    pub message: usize,
    pub is_first: bool,
    pub runs: Range<usize>,
    pub bytes: Range<usize>,
    /// The template's text before the reply's first own byte, back to the start of the turn or to
    /// someone else's text. If the reply is empty, it reaches to the end of the turn.
    pub head: Range<usize>,
    /// The run that `head` starts with.
    head_run: usize,
    /// Where the reply's own text ends, if it has any.
    pub own_end: Option<usize>,
    /// Someone else's text stands inside the reply.
    pub is_interrupted: bool,
}

pub(crate) fn is_own(source: Source) -> bool {
    source.is_data() && source.is_reply && source.part != Part::Context
}

pub(crate) fn is_foreign(source: Source) -> bool {
    source.is_data() && !is_own(source)
}

pub(crate) fn uncertain(message: usize, why: &str) -> Error {
    Error::unsupported(format!("cannot tell which tokens to train: {why}"))
        .at(place_of_message(message))
        .with_hint(
            "put `{% generation %}` and `{% endgeneration %}` around each reply and its stop token \
             in a copy of the template and give it with `--chat-template`, or pass `--train-on all`",
        )
}

pub(crate) fn segments(text: &Tracked, num_messages: usize) -> Vec<Segment> {
    let (mut segments, mut seen, mut next_run) = (Vec::new(), vec![false; num_messages], 0);
    for group in
        text.runs().chunk_by(|a, b| a.origin.message_in_turn() == b.origin.message_in_turn())
    {
        let runs = next_run..next_run + group.len();
        next_run = runs.end;
        let Some(turn) = group[0].origin.turn.filter(|turn| turn.is_reply) else { continue };
        let message = turn.message as usize;
        let is_first = !std::mem::replace(&mut seen[message], true);
        let own = |run: &Run| is_own(run.origin.source);
        let first_own = group.iter().position(own).unwrap_or(group.len());
        let after_foreign =
            group.iter().rposition(|run| is_foreign(run.origin.source)).map(|i| i + 1);
        let head_run = after_foreign.unwrap_or(0).min(first_own);
        let end = group[group.len() - 1].range().end;
        let start_of = |i: usize| group.get(i).map_or(end, |run| run.range().start);
        segments.push(Segment {
            message,
            is_first,
            bytes: start_of(0)..end,
            head: start_of(head_run)..start_of(first_own),
            head_run: runs.start + head_run,
            runs,
            own_end: group.iter().rfind(|run| own(run)).map(|run| run.range().end),
            is_interrupted: after_foreign.is_some_and(|i| i > first_own || !is_first),
        });
    }
    segments
}

/// How a reply's head compares with the generation prompt.
pub(crate) struct Prompted {
    /// The end of what they share.
    pub end: usize,
    /// What is left of the prompt after that.
    pub unshared: String,
}

/// What opens every reply of a template.
#[derive(Clone, Default)]
pub(crate) struct Header {
    pub text: String,
    /// The generation prompt says where a reply starts, which may be after `text`.
    pub follows_prompt: bool,
    /// That prompt in a trial chat, for a reply that opens its chat and so has none of its own.
    pub prompt: String,
}

impl Header {
    /// Templates often print their preamble during the first turn, so the header may follow that.
    fn end_in_opening_reply(&self, head: &str) -> Option<usize> {
        if is_blank(&self.text) {
            return is_blank(head).then_some(0);
        }
        let text = self.text.trim_start();
        let at = match head.trim_start() {
            rest if rest.starts_with(text) => head.len() - rest.len(),
            _ => head.rfind(text)?,
        };
        Some(at + text.len().max(shared_prefix(&head[at..], self.prompt.trim_start()).len()))
    }
}

/// A rendered chat, with what it takes to render it again.
#[derive(Clone, Copy)]
pub(crate) struct Replies<'r> {
    pub renderer: &'r Renderer,
    pub chat: &'r Conversation<'r>,
    pub rendered: &'r Rendered,
}

impl Replies<'_> {
    /// Where the model takes over: after the header, and after as much of the generation prompt as
    /// the text bears out.
    pub fn start_of(&self, segment: &Segment, header: &Header) -> Result<usize> {
        let Range { start, end } = segment.head;
        let head = &self.rendered.text.as_str()[start..end];
        if segment.message == 0 {
            return header.end_in_opening_reply(head).map(|at| start + at).ok_or_else(|| {
                uncertain(0, "this reply opens the chat, and no header parts it from the preamble")
            });
        }
        let after_header = head.find(&header.text).map(|at| start + at + header.text.len());
        // Even without a generation prompt, what would be printed anyway is not the model's to say,
        // such as the close of the tool results.
        let prompted =
            self.prompted(segment).filter(|p| header.follows_prompt || p.unshared.is_empty());
        let previous = segment.message.checked_sub(1).map(|i| self.chat.messages[i].role);
        // After a tool result or another reply, some templates go on without a new header.
        let may_continue = matches!(previous, Some(Role::Tool | Role::Assistant));
        match (after_header, prompted) {
            (Some(after), prompted) => Ok(prompted.map_or(after, |p| p.end.max(after))),
            (None, Some(p)) if p.unshared.is_empty() || p.end == end || may_continue => Ok(p.end),
            (None, _) if is_blank(head) => Ok(start),
            (None, _) => {
                Err(uncertain(segment.message, "this reply lacks the template's usual header"))
            }
        }
    }

    /// Renders the chat before this reply with the generation prompt. Earlier turns may come out
    /// differently there, so only the text after the last thing said is compared.
    pub fn prompted(&self, segment: &Segment) -> Option<Prompted> {
        let Rendered { text, form, .. } = self.rendered;
        let before = self.renderer.render(self.chat, *form, segment.message, true).ok()?;
        let (said, said_before) =
            (last_said(&text.runs()[..segment.head_run])?, last_said(before.runs())?);
        if said.origin.source != said_before.origin.source {
            return None;
        }
        let gap = &text.as_str()[said.range().end..segment.head.end];
        let prompt = &before.as_str()[said_before.range().end..];
        let shared = shared_prefix(gap, prompt).len();
        let end = said.range().end + shared;
        (end >= segment.head.start || shared == prompt.len()).then(|| Prompted {
            end: end.max(segment.head.start),
            unshared: prompt[shared..].into(),
        })
    }
}

/// The last run that someone said; or, if the last turn said nothing, the run before that turn.
fn last_said(runs: &[Run]) -> Option<&Run> {
    let last_turn = runs.iter().rev().find_map(|run| run.origin.message_in_turn());
    let ends_search = |run: &&Run| {
        let turn = run.origin.message_in_turn();
        run.origin.source.is_data() || turn.is_some() && turn != last_turn
    };
    runs.iter().rfind(ends_search).or(runs.first().filter(|_| last_turn.is_some()))
}

pub(crate) fn shared_prefix<'t>(a: &'t str, b: &str) -> &'t str {
    let len = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum();
    &a[..len]
}
