//! A rendered chat and its tokens.

use std::ops::Range;

use trainio_jinja::is_space;
use trainio_jinja::origin::{Run, Tracked};
use trainio_tokenizer::Tokenizer;

use crate::blank::is_blank;

#[derive(Clone, Copy)]
pub(crate) struct Tokens<'t> {
    pub text: &'t Tracked,
    pub ids: &'t [u32],
    /// The byte at which each token ends.
    pub ends: &'t [u32],
    pub tokenizer: &'t Tokenizer,
}

impl<'t> Tokens<'t> {
    pub(crate) fn bytes(&self, token: usize) -> Range<usize> {
        token.checked_sub(1).map_or(0, |i| self.ends[i] as usize)..self.ends[token] as usize
    }

    /// The bytes of a token without the white space around it.
    pub(crate) fn visible_bytes(&self, token: usize) -> Range<usize> {
        self.trimmed(self.bytes(token))
    }

    /// `span` without the white space at its ends.
    pub(crate) fn trimmed(&self, span: Range<usize>) -> Range<usize> {
        let Some(text) = self.text.as_str().get(span.clone()) else { return span };
        let start = span.end - text.trim_start_matches(is_space).len();
        start..start + text.trim_matches(is_space).len()
    }

    /// The tokens that share a byte with `span`. A token that covers no byte of its own is a piece
    /// of the character before it.
    pub(crate) fn overlapping(&self, span: Range<usize>) -> Range<usize> {
        let first = self.ends.partition_point(|&end| end as usize <= span.start);
        if span.is_empty() {
            return first..first;
        }
        let last = first + self.ends[first..].partition_point(|&end| (end as usize) < span.end);
        // The pieces of one character all end at the same byte.
        let rest = &self.ends[last..];
        first..last + rest.iter().take_while(|&end| Some(end) == rest.first()).count()
    }

    /// The runs that the visible bytes of a token belong to.
    pub(crate) fn runs_of(&self, token: usize) -> impl Iterator<Item = &'t Run> + use<'t> {
        self.runs_in(self.visible_bytes(token))
    }

    pub(crate) fn runs_in(&self, bytes: Range<usize>) -> impl Iterator<Item = &'t Run> + use<'t> {
        let runs = self.text.runs();
        let first = runs.partition_point(|run| run.range().end <= bytes.start);
        runs[first..].iter().take_while(move |run| run.range().start < bytes.end)
    }

    pub(crate) fn is_blank(&self, token: usize) -> bool {
        self.text.as_str().get(self.bytes(token)).is_some_and(is_blank)
    }

    /// Whether this is an added token, such as `<|im_end|>`. Tokenizers also add plain runs of
    /// spaces and line breaks, which mark nothing.
    pub(crate) fn is_marker(&self, token: usize) -> bool {
        self.tokenizer.is_added(self.ids[token]) && !self.is_blank(token)
    }

    /// Whether the template printed this token in the turn of a reply.
    pub(crate) fn opens_reply(&self, token: usize) -> bool {
        self.runs_of(token).last().and_then(|run| run.origin.turn).is_some_and(|turn| turn.is_reply)
    }
}
