//! Locates each reply in a rendered chat.

use std::ops::Range;

use trainio_core::{Error, Result};
use trainio_jinja::origin::{ChatPlace, Part, Run, Tracked};

use crate::blank::is_blank;
use crate::conversation::{Message, Role, message_label};
use crate::printed::Printed;

/// One reply in a rendered chat. All ranges but `messages` and `runs` are of bytes.
#[derive(Clone)]
pub(crate) struct Reply {
    /// The messages that it is made of. There are several if the template joins them in one turn.
    pub messages: Range<usize>,
    /// The template's text between the previous chat data and the reply. It includes the header.
    pub head: Range<usize>,
    /// The origin of the chat data that precedes the reply, or `None` if there is none.
    pub follows: Option<ChatPlace>,
    /// The reply's reasoning, text and calls. If it has none, this is empty, at the end of its
    /// turn.
    pub body: Range<usize>,
    /// The runs of `body`.
    pub runs: Range<usize>,
    /// The end of the template's text after `body`, within the reply's turn.
    pub turn_end: usize,
    /// The offset of the next chat data, or else the end of the text.
    pub next_data: usize,
    /// Pieces of the reply that are printed after another message, as Gemma 4 prints the text of a
    /// reply after the results of its calls.
    pub later_pieces: Vec<Range<usize>>,
}

pub(crate) fn is_reply_data(source: ChatPlace) -> bool {
    source.is_data() && source.is_reply() && source.part != Part::Context
}

pub(crate) fn uncertain(why: &str) -> Error {
    Error::unsupported(format!("cannot tell which tokens to train: {why}")).with_hint(
        "correct a copy of the template, or put `{% generation %}` and `{% endgeneration %}` \
         around each reply in it, and give it with `--chat-template`; or pass `--train-on all`",
    )
}

/// The replies that a template printed, in the order of their messages.
pub(crate) struct Replies(Vec<Reply>);

impl Replies {
    pub(crate) fn locate(text: &Tracked, messages: &[Message]) -> Self {
        let mut replies = with_bodies(text, messages.len());
        replies.sort_by_key(|reply| reply.messages.start);
        let mut found = Self(replies);
        let is_missing = |&i: &usize| messages[i].role == Role::Assistant && found.of(i).is_none();
        let missing: Vec<_> = (0..messages.len()).filter(is_missing).collect();
        if !missing.is_empty() {
            found.0.extend(without_bodies(text, &missing, messages.len()));
            found.0.sort_by_key(|reply| reply.messages.start);
        }
        found
    }

    /// The reply that holds this message.
    pub(crate) fn of(&self, message: usize) -> Option<&Reply> {
        let at = self.0.partition_point(|reply| reply.messages.end <= message);
        self.0.get(at).filter(|reply| reply.messages.contains(&message))
    }

    pub(crate) fn require(&self, message: usize) -> Result<&Reply> {
        let why = "the template prints no turn for this reply";
        self.of(message).ok_or_else(|| uncertain(why).at(message_label(message)))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Reply> {
        self.0.iter()
    }
}

impl Reply {
    /// A reply that starts at `runs[first]`, where `last_data` is the previous run of chat data.
    fn starting(text: &Tracked, message: usize, first: usize, last_data: Option<usize>) -> Self {
        let runs = text.runs();
        let start = runs.get(first).map_or(text.as_str().len(), |run| run.range().start);
        Self {
            messages: message..message + 1,
            head: last_data.map_or(0, |i| runs[i].range().end)..start,
            follows: last_data.map(|i| runs[i].origin.source),
            body: start..start,
            runs: first..first,
            turn_end: start,
            next_data: start,
            later_pieces: Vec::new(),
        }
    }

    pub(crate) fn last_message(&self) -> usize {
        self.messages.end - 1
    }

    /// Walks back from the reply over the template's runs for which `belongs` is true, and returns
    /// the offset at which they start.
    pub(crate) fn walk_back(&self, text: &Tracked, belongs: impl Fn(&Run) -> bool) -> usize {
        let runs = text.runs()[..self.runs.start].iter().rev();
        let runs = runs.take_while(|run| !run.origin.source.is_data() && belongs(run));
        runs.last().map_or(self.head.end, |run| run.range().start)
    }

    pub(crate) fn turn_start(&self, text: &Tracked) -> usize {
        self.walk_back(text, |run| run.origin.message_in_turn() == Some(self.messages.start))
    }

    /// The template's text before and after the reply.
    pub(crate) fn head_and_tail<'t>(&self, text: &'t str) -> (&'t str, &'t str) {
        (&text[self.head.clone()], &text[self.body.end..self.turn_end])
    }

    /// The runs that hold what the assistant wrote.
    pub(crate) fn data_runs<'t>(
        &self,
        text: &'t Tracked,
    ) -> impl Iterator<Item = &'t Run> + use<'t> {
        let has_text = |run: &&Run| !is_blank(&text.as_str()[run.range()]);
        let runs = text.runs()[self.runs.clone()].iter();
        runs.filter(|run| is_reply_data(run.origin.source)).filter(has_text)
    }
}

/// The replies that have some printed text, reasoning or call.
fn with_bodies(text: &Tracked, num_messages: usize) -> Vec<Reply> {
    let runs = text.runs();
    let mut replies: Vec<Reply> = Vec::new();
    let (mut numbers, mut later) = (vec![None; num_messages], Vec::new());
    let (mut last_data, mut is_open) = (None, false);
    for (i, run) in runs.iter().enumerate().filter(|(_, run)| run.origin.source.is_data()) {
        let (source, message) = (run.origin.source, run.origin.source.index as usize);
        // Many templates repeat a call's name above its result.
        let heads_result =
            source.part == Part::CallName && run.origin.turn.is_some_and(|turn| !turn.is_reply);
        let continues = |reply: &Reply| {
            let is_joined = || is_blank(&text.as_str()[reply.body.end..run.range().start]);
            reply.messages.contains(&message)
                || reply.messages.end == message && numbers[message].is_none() && is_joined()
        };
        if !is_reply_data(source) || heads_result {
            is_open = false;
        } else if is_open && replies.last().is_some_and(continues) {
            numbers[message] = Some(replies.len() - 1);
        } else if let Some(number) = numbers[message] {
            later.push((number, run));
            is_open = false;
        } else {
            numbers[message] = Some(replies.len());
            replies.push(Reply::starting(text, message, i, last_data));
            is_open = true;
        }
        if let Some(reply) = replies.last_mut().filter(|_| is_open) {
            reply.messages.end = reply.messages.end.max(message + 1);
            (reply.body.end, reply.runs.end) = (run.range().end, i + 1);
        }
        last_data = Some(i);
    }
    for reply in &mut replies {
        let turn = runs[reply.runs.end - 1].origin.message_in_turn();
        let tail = runs[reply.runs.end..].iter().take_while(|run| !run.origin.source.is_data());
        let in_turn = tail.clone().take_while(|run| run.origin.message_in_turn() == turn);
        reply.turn_end = in_turn.last().map_or(reply.body.end, |run| run.range().end);
        reply.next_data = tail.last().map_or(reply.body.end, |run| run.range().end);
    }
    if !later.is_empty() {
        let bodies = replies.iter().flat_map(|reply| &runs[reply.runs.clone()]);
        let printed = Printed::of(bodies.map(|run| run.origin.source));
        for (number, run) in later {
            let ChatPlace { part, index, call, .. } = run.origin.source;
            if part != Part::CallName || !printed.has(part, index as usize, call.into()) {
                replies[number].later_pieces.push(run.range());
            }
        }
    }
    replies
}

/// The replies among `messages` that have a turn, although nothing of them was printed.
fn without_bodies(text: &Tracked, messages: &[usize], num_messages: usize) -> Vec<Reply> {
    let mut replies: Vec<Reply> = Vec::new();
    let mut is_wanted = vec![false; num_messages];
    messages.iter().for_each(|&message| is_wanted[message] = true);
    let (mut last_data, mut start) = (None, 0);
    for turn in
        text.runs().chunk_by(|a, b| a.origin.message_in_turn() == b.origin.message_in_turn())
    {
        let data = turn.iter().rposition(|run| run.origin.source.is_data());
        last_data = data.map(|i| start + i).or(last_data);
        start += turn.len();
        if let Some(message) = turn[0].origin.message_in_turn()
            && std::mem::take(&mut is_wanted[message])
        {
            replies.push(Reply::starting(text, message, start, last_data));
        }
    }
    // A template may print the final reply after its loop.
    if is_wanted[num_messages - 1] {
        replies.push(Reply::starting(text, num_messages - 1, start, last_data));
    }
    for reply in &mut replies {
        let tail = text.runs()[reply.runs.end..].iter();
        // A closing token may be printed after the turn, but no further than a few runs away.
        let tail = tail.take(4).take_while(|run| !run.origin.source.is_data());
        reply.next_data = tail.last().map_or(reply.body.end, |run| run.range().end);
    }
    replies
}
