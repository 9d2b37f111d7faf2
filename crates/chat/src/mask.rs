//! Which tokens of one rendered chat are targets.

use std::ops::Range;

use trainio_jinja::origin::{Part, Run};

use crate::reply::Reply;
use crate::tokens::Tokens;

/// A flag for each token: whether it is trained.
pub(crate) struct Mask<'m> {
    pub tokens: Tokens<'m>,
    pub trained: &'m mut [bool],
}

impl Mask<'_> {
    pub(crate) fn set(&mut self, span: Range<usize>, is_trained: bool) {
        self.trained[self.tokens.overlapping(span)].fill(is_trained);
    }

    /// Trains every token from the byte offset `start` on, except in the messages that are not
    /// trained.
    pub(crate) fn train_all(&mut self, start: usize, is_trained: impl Fn(usize) -> bool) {
        self.set(start..self.tokens.text.as_str().len(), true);
        for run in self.tokens.text.runs() {
            let source = run.origin.source;
            let is_message = source.is_data()
                && !matches!(source.part, Part::ToolDefinition | Part::Context | Part::Document);
            let message =
                is_message.then_some(source.index as usize).or(run.origin.message_in_turn());
            if message.is_some_and(|message| !is_trained(message)) {
                self.set(run.range(), false);
            } else if source.is_untrained() {
                self.untrain(run);
            }
        }
    }

    /// Trains `span`, which holds `reply`.
    pub(crate) fn train_reply(&mut self, reply: &Reply, span: Range<usize>) {
        self.set(span.clone(), true);
        // A token that starts in the previous message's text is not a target, even if it extends
        // into the reply.
        let first = self.tokens.overlapping(span).start;
        if reply.follows.is_some()
            && first < self.trained.len()
            && self.tokens.visible_bytes(first).start < reply.head.start
        {
            self.trained[first] = false;
        }
    }

    /// Masks out the text that `untrained_ranges` names.
    pub(crate) fn untrain_ranges(&mut self) {
        let runs = self.tokens.text.runs().iter();
        runs.filter(|run| run.origin.source.is_untrained()).for_each(|run| self.untrain(run));
    }

    /// Masks out the tokens of `run`. A token that overlaps it only in white space keeps its flag:
    /// if `12. ` is masked out of `12. No`, the token ` No` is still trained.
    fn untrain(&mut self, run: &Run) {
        let (all, visible) = (run.range(), self.tokens.trimmed(run.range()));
        self.set(visible, false);
        for token in self.tokens.overlapping(all.clone()) {
            let bytes = self.tokens.bytes(token);
            self.trained[token] &= bytes.start < all.start || bytes.end > all.end;
        }
    }

    /// If the generation tags exclude part of the reply, such as its reasoning, masks out the
    /// tokens of `span` that they exclude. Returns whether they exclude such a part.
    ///
    /// There is one exception. If the generation prompt itself contains `</think>`, tags that start
    /// after the think block only mirror that prompt, so they do not mask out a reply's reasoning.
    pub(crate) fn follow_tags(&mut self, reply: &Reply, span: Range<usize>, prompt: &str) -> bool {
        let text = self.tokens.text;
        let is_narrower = reply
            .data_runs(text)
            .filter(|run| !run.origin.is_tagged)
            .any(|run| run.origin.source.part != Part::Reasoning || !prompt.contains("</think>"));
        if is_narrower {
            for token in self.tokens.overlapping(span.start..reply.body.end) {
                self.trained[token] &= self.is_tagged(token);
            }
        }
        is_narrower
    }

    fn is_tagged(&self, token: usize) -> bool {
        self.tokens.runs_in(self.tokens.bytes(token)).any(|run| run.origin.is_tagged)
    }

    /// Whether the tags start or end elsewhere than `span`, which holds `reply`.
    pub(crate) fn differs_from_tags(&self, reply: &Reply, span: Range<usize>) -> bool {
        let head = self.tokens.overlapping(reply.head.start..reply.body.start.max(span.start));
        let tail = self.tokens.overlapping(reply.body.end..reply.turn_end.max(span.end));
        // The head includes the end of the previous turn, which may belong to another reply.
        let is_of_earlier_reply = |token: usize| {
            let runs = self.tokens.runs_in(self.tokens.bytes(token));
            let mut turns = runs.filter_map(|run| run.origin.turn);
            turns.any(|turn| turn.is_reply && (turn.message as usize) < reply.messages.start)
        };
        let mut tokens = head.filter(|&token| !is_of_earlier_reply(token)).chain(tail);
        tokens.any(|token| self.trained[token] != self.is_tagged(token))
    }
}
