//! Where replies end: the template's own stop tokens.

use std::ops::Range;

use trainio_tokenizer::Tokenizer;

use crate::omissions::is_blank;
use crate::origin::Tracked;
use crate::segment::Segment;

/// A rendered chat and its tokens.
#[derive(Clone, Copy)]
pub(crate) struct Tokens<'t> {
    pub text: &'t Tracked,
    pub ids: &'t [u32],
    pub ends: &'t [u32],
    pub tokenizer: &'t Tokenizer,
}

impl Tokens<'_> {
    pub fn bytes(&self, token: usize) -> Range<usize> {
        token.checked_sub(1).map_or(0, |i| self.ends[i] as usize)..self.ends[token] as usize
    }

    /// The tokens that share a byte with `span`. One that covers no byte of its own is a piece of
    /// the character before it.
    pub fn overlapping(&self, span: Range<usize>) -> Range<usize> {
        let first = self.ends.partition_point(|&end| end as usize <= span.start);
        let last = self.ends.partition_point(|&end| (end as usize) < span.end);
        match self.ends.get(last).or(self.ends.last()) {
            Some(&end) if !span.is_empty() => {
                first..self.ends.partition_point(|&e| e <= end).max(first)
            }
            _ => first..first,
        }
    }

    pub fn is_blank(&self, token: usize) -> bool {
        self.text.as_str().get(self.bytes(token)).is_some_and(is_blank)
    }

    /// Tokenizers also add plain runs of spaces and line breaks, which mark nothing.
    fn is_marker(&self, token: usize) -> bool {
        self.tokenizer.is_added(self.ids[token]) && !self.is_blank(token)
    }

    /// The tokens of a segment after the reply's own text, which begins no earlier than `start`.
    fn tail(&self, segment: &Segment, start: usize) -> Range<usize> {
        self.overlapping(segment.own_end.unwrap_or(start)..segment.bytes.end)
    }

    /// The marker that the template prints right after a segment, unless it opens another reply.
    fn next_marker(&self, segment: &Segment) -> Option<usize> {
        let first = self.ends.partition_point(|&end| end as usize <= segment.bytes.end);
        let token = (first..self.ids.len()).find(|&i| !self.is_blank(i))?;
        let bytes = self.bytes(token);
        let runs = self.text.runs()[segment.runs.end..].iter();
        let mut inside = runs.take_while(|run| run.range().start < bytes.end).filter(|run| {
            let text = self.text.as_str().get(run.range().start..run.range().end.min(bytes.end));
            !text.is_some_and(is_blank)
        });
        let is_frame = inside.all(|run| !run.origin.source.is_data());
        (is_frame && self.is_marker(token)).then_some(token)
    }
}

/// The end of what is trained in a segment.
pub(crate) struct End {
    pub byte: usize,
    pub has_stop: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Stops {
    /// Tokens that close a reply's turn.
    pub own: Vec<u32>,
    /// For templates whose replies run up to the next role's marker: the marker after text.
    pub next_after_text: Option<u32>,
    /// The same, after a tool call.
    pub next_after_call: Option<u32>,
}

impl Stops {
    pub fn all(&self) -> impl Iterator<Item = u32> {
        self.own.iter().copied().chain(self.next_after_text).chain(self.next_after_call)
    }

    /// What to put after a final reply that has no stop token.
    pub fn to_append(&self, after_call: bool) -> Option<u32> {
        let marker = self.next_after_call.filter(|_| after_call).or(self.next_after_text);
        marker.or(self.own.last().copied())
    }

    pub fn end_of(&self, tokens: &Tokens, segment: &Segment, start: usize) -> End {
        let stop_at = |token| End { byte: tokens.bytes(token).end, has_stop: true };
        let is_stop = |token: &usize| self.own.contains(&tokens.ids[*token]);
        let backwards = tokens.tail(segment, start).rev().filter(|&i| !tokens.is_blank(i));
        // Of several stop tokens in a row, the model gets to say only the first.
        if let Some(stop) = backwards.clone().skip_while(|i| !is_stop(i)).take_while(is_stop).last()
        {
            return stop_at(stop);
        }
        let runs_to_marker = self.next_after_text.is_some();
        let opens_reply = |token: usize| {
            let runs = &tokens.text.runs()[segment.runs.end..];
            let run = runs.iter().find(|run| run.range().end >= tokens.bytes(token).end);
            run.and_then(|run| run.origin.turn).is_some_and(|turn| turn.is_reply)
        };
        let next = tokens.next_marker(segment);
        if let Some(next) = next.filter(|i| is_stop(i) || runs_to_marker && !opens_reply(*i)) {
            return stop_at(next);
        }
        match backwards.clone().next() {
            Some(last) => End {
                byte: tokens.bytes(last).end.min(segment.bytes.end),
                has_stop: !runs_to_marker && !self.own.is_empty() && tokens.is_marker(last),
            },
            // Whitespace is all that tells such a model where a reply ends.
            None => End { byte: segment.bytes.end, has_stop: false },
        }
    }

    /// Learns from a plain reply in a trial chat.
    pub fn learn_from_text(&mut self, tokens: &Tokens, segment: &Segment, is_final: bool) {
        let eos = tokens.tokenizer.special_tokens().eos.as_ref().map(|eos| eos.id);
        let tail = tokens.tail(segment, segment.head.end);
        let Some(first) = tail.clone().find(|&i| tokens.is_marker(i)) else {
            match tokens.next_marker(segment).map(|i| tokens.ids[i]) {
                Some(id) if is_final || Some(id) == eos => self.add(id),
                Some(id) => self.next_after_text = Some(id),
                None => {}
            }
            return;
        };
        // `<|END_RESPONSE|><|END_OF_TURN|>` ends with its stop token; `</s><s>[INST]` starts with it.
        let bos = tokens.tokenizer.special_tokens().bos.as_ref().map(|bos| bos.id);
        let closes = |&i: &usize| tokens.is_marker(i) && Some(tokens.ids[i]) != bos;
        let markers = first..(first + 1..tail.end).find(|i| !closes(i)).unwrap_or(tail.end);
        let closes_turn =
            (markers.end..tail.end).all(|i| tokens.is_blank(i) || tokens.is_marker(i));
        let stop = markers.clone().find(|&i| Some(tokens.ids[i]) == eos);
        self.add(tokens.ids[stop.unwrap_or(if closes_turn { markers.end - 1 } else { first })]);
    }

    /// Learns from a tool call in a trial chat, which may have a stop token of its own.
    pub fn learn_from_call(&mut self, tokens: &Tokens, segment: &Segment, is_final: bool) {
        let mut tail = tokens.tail(segment, segment.head.end);
        if self.next_after_text.is_some() {
            let next = tokens.next_marker(segment).filter(|_| !is_final);
            self.next_after_call = next.map(|i| tokens.ids[i]).or(self.next_after_call);
        } else if is_final
            && !self.own.is_empty()
            && !tail.clone().any(|i| self.own.contains(&tokens.ids[i]))
            && !tokens.next_marker(segment).is_some_and(|i| self.own.contains(&tokens.ids[i]))
            && let Some(last) = tail.rfind(|&i| !tokens.is_blank(i))
            && tokens.is_marker(last)
        {
            self.own.insert(0, tokens.ids[last]);
        }
    }

    fn add(&mut self, id: u32) {
        if !self.own.contains(&id) {
            self.own.push(id);
        }
    }
}
