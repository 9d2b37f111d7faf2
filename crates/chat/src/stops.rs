//! Where a reply ends: at the token on which generation stops.

use std::ops::Range;

use crate::blank::is_blank;
use crate::reply::Reply;
use crate::tokens::Tokens;

/// The end of what is trained in a reply.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub byte: usize,
    pub has_stop: bool,
}

/// A template's stop tokens, as trial chats show them.
#[derive(Clone, Default)]
pub(crate) struct Stops {
    /// Tokens that close a reply's turn.
    pub own: Vec<u32>,
    /// The marker that follows a text reply, for templates that have no closing token, so that a
    /// reply ends at the next role's marker, such as `<|user|>`.
    pub next_after_text: Option<u32>,
    /// The marker that follows a tool call in such a template.
    pub next_after_call: Option<u32>,
    /// Tokens that close a tool call, but not the reply.
    after_calls: Vec<u32>,
    /// Whether a trial chat had a reply. If so, the fields above hold every stop token of text
    /// replies.
    pub are_known: bool,
}

impl Stops {
    pub(crate) fn all(&self) -> impl Iterator<Item = u32> {
        self.own.iter().copied().chain(self.next_after_text).chain(self.next_after_call)
    }

    /// The token that would follow a final reply if the chat continued.
    pub(crate) fn to_append(&self, after_call: bool) -> Option<u32> {
        let marker = self.next_after_call.filter(|_| after_call).or(self.next_after_text);
        marker.or(self.own.last().copied())
    }

    /// The end of the reply that starts at the byte `start`.
    pub(crate) fn end_of(&self, tokens: &Tokens, reply: &Reply, start: usize) -> End {
        let stop_at = |token| End { byte: tokens.bytes(token).end, has_stop: true };
        let is_stop = |token: &usize| self.own.contains(&tokens.ids[*token]);
        let is_visible = |token: &usize| !tokens.is_blank(*token);
        let tail = tail(tokens, reply, start);
        if let Some(last) = tail.clone().rfind(is_stop) {
            // Of several stop tokens in a row, the model gets to write only the first.
            let before = (tokens.overlapping(start..reply.turn_end).start..last).rev();
            return stop_at(before.filter(is_visible).take_while(is_stop).last().unwrap_or(last));
        }
        let runs_to_marker = self.next_after_text.is_some();
        let next = next_marker(tokens, reply).filter(|&i| runs_to_marker && !tokens.opens_reply(i));
        if let Some(stop) = next.or_else(|| after_turn(tokens, reply).find(is_stop)) {
            return stop_at(stop);
        }
        // The space that ends a turn may share a token with the header of the next.
        let in_turn = tail
            .rev()
            .filter(|&i| tokens.is_blank(i) || tokens.visible_bytes(i).start < reply.turn_end);
        match in_turn.clone().find(is_visible) {
            Some(last) => {
                // A kind of reply that no trial chat covered may end in a stop token that is not
                // known yet.
                let can_stop = !runs_to_marker
                    && !reply.body.is_empty()
                    && (!self.own.is_empty() || !self.are_known);
                End {
                    byte: tokens.bytes(last).end.min(reply.turn_end),
                    has_stop: can_stop
                        && tokens.is_marker(last)
                        && !self.after_calls.contains(&tokens.ids[last]),
                }
            }
            // With this template, only white space tells the model where a reply ends.
            None => {
                let last = in_turn.map(|i| tokens.bytes(i).end).find(|&end| end <= reply.turn_end);
                End { byte: last.unwrap_or(reply.body.end), has_stop: false }
            }
        }
    }

    /// The end of the stop token that directly follows the byte `at`, or else `at`.
    pub(crate) fn through_next_stop(&self, tokens: &Tokens, at: usize) -> usize {
        let next =
            tokens.overlapping(at..tokens.text.as_str().len()).find(|&i| !tokens.is_blank(i));
        next.filter(|&i| self.own.contains(&tokens.ids[i])).map_or(at, |i| tokens.bytes(i).end)
    }

    /// Learns from a plain reply in a trial chat.
    pub(crate) fn learn_from_text(&mut self, tokens: &Tokens, reply: &Reply, is_final: bool) {
        self.are_known = true;
        let special = tokens.tokenizer.special_tokens();
        let [bos, eos] = [&special.bos, &special.eos].map(|it| it.as_ref().map(|token| token.id));
        let is_marker = |token: &usize| tokens.is_marker(*token);
        // The stop token may be printed outside the reply's turn. An EOS that follows only the
        // final reply, as in Phi's template, comes after the stop token instead.
        let next = next_marker(tokens, reply).map(|i| tokens.ids[i]);
        let mut closer = tail(tokens, reply, reply.body.end);
        if let Some(eos) = next.filter(|&id| Some(id) == eos)
            && (!is_final || self.own == [eos])
        {
            return self.add(eos);
        }
        if is_final && !closer.clone().any(|i| is_marker(&i)) {
            closer = after_turn(tokens, reply);
        }
        let Some(first) = closer.clone().find(is_marker) else {
            self.next_after_text = next.or(self.next_after_text);
            return;
        };
        // In `</s><s>[INST]`, the next turn starts at the BOS token.
        let opens = |&i: &usize| Some(tokens.ids[i]) == bos && bos != eos;
        let closer = first..(first + 1..closer.end).find(opens).unwrap_or(closer.end);
        if let Some(stop) = closer.clone().find(|&i| Some(tokens.ids[i]) == eos) {
            return self.add(tokens.ids[stop]);
        }
        if closer.clone().any(|i| self.own.contains(&tokens.ids[i])) {
            return;
        }
        // A closing sequence such as `<|close|>turn<|sep|><|stop|>` ends with its stop token. But
        // if the next turn prints no header, the sequence includes that header, as in
        // `<|end|><|start|>user<|sep|>`, and its first marker is the stop token.
        let holds_header =
            !is_final && is_blank(&tokens.text.as_str()[reply.turn_end..reply.next_data]);
        let last = closer.rev().find(|&i| !tokens.is_blank(i)).filter(is_marker);
        self.add(tokens.ids[last.filter(|_| !holds_header).unwrap_or(first)]);
    }

    /// Learns from a tool call in a trial chat, which may have a stop token of its own.
    pub(crate) fn learn_from_call(&mut self, tokens: &Tokens, reply: &Reply, is_final: bool) {
        // A marker between two calls of one reply is not a stop token.
        let between = tokens.overlapping(reply.body.clone()).filter(|&i| tokens.is_marker(i));
        self.after_calls.extend(between.map(|i| tokens.ids[i]));
        let mut tail = tail(tokens, reply, reply.body.end);
        let is_stop = |token: usize| self.own.contains(&tokens.ids[token]);
        if self.next_after_text.is_some() {
            let next = next_marker(tokens, reply).filter(|_| !is_final);
            self.next_after_call = next.map(|i| tokens.ids[i]).or(self.next_after_call);
        } else if is_final
            && !self.own.is_empty()
            && !tail.clone().chain(after_turn(tokens, reply)).any(is_stop)
            && let Some(last) = tail.rfind(|&i| !tokens.is_blank(i))
            && tokens.is_marker(last)
            && !self.after_calls.contains(&tokens.ids[last])
        {
            self.own.insert(0, tokens.ids[last]);
        }
        let closers = self::tail(tokens, reply, reply.body.end).map(|i| tokens.ids[i]);
        self.after_calls.extend(closers.filter(|id| !self.own.contains(id)));
    }

    fn add(&mut self, id: u32) {
        // What follows an earlier reply is no stop token if the final reply has one of its own.
        self.next_after_text = None;
        if !self.own.contains(&id) {
            self.own.push(id);
        }
    }
}

/// The tokens of a reply's turn after its own text. If it has none, those after `start`.
fn tail(tokens: &Tokens, reply: &Reply, start: usize) -> Range<usize> {
    let from = if reply.body.is_empty() { start } else { reply.body.end };
    tokens.overlapping(from..reply.turn_end)
}

/// The template's tokens between a reply's turn and the next chat data.
fn after_turn(tokens: &Tokens, reply: &Reply) -> Range<usize> {
    let count_up_to = |byte| tokens.ends.partition_point(|&end| end as usize <= byte);
    let (first, last) = (count_up_to(reply.turn_end), count_up_to(reply.next_data));
    // A marker may absorb the white space that the next message starts with.
    let reaches_over = last < tokens.ids.len() && tokens.visible_bytes(last).end <= reply.next_data;
    first..last + usize::from(reaches_over)
}

/// The marker that the template prints right after a reply's turn.
fn next_marker(tokens: &Tokens, reply: &Reply) -> Option<usize> {
    after_turn(tokens, reply).find(|&i| !tokens.is_blank(i)).filter(|&i| tokens.is_marker(i))
}
