//! Our own engine. It has the reference's stages: find added tokens, normalize, find the added
//! tokens that are normalized, cut into words, and spell each word, here through a cache.

mod added;
mod assemble;
mod cache;
mod rewrite;
mod spell;
mod split;
mod words;

use std::ops::Range;

pub use added::{AddedTokens, Part};
use rewrite::{Rewriter, Step, Steps};
use spell::{Spell, Token};
use split::Split;
use words::Words;

use crate::Losses;
use crate::plain::overlaps;

/// What threads share.
pub struct Engine {
    pub name: &'static str,
    raw_tokens: AddedTokens,
    normalizer: Steps,
    normalized_tokens: AddedTokens,
    /// What the pre-tokenizer changes before it cuts: at the start of a text, and after a token.
    preparation: [Steps; 2],
    split: Box<dyn Split>,
    spell: Box<dyn Spell>,
}

/// What each thread has for itself.
pub struct Workspace {
    normalized: Rewriter,
    prepared: Rewriter,
    words: Box<Words>,
}

impl Default for Workspace {
    fn default() -> Self {
        Self { normalized: Rewriter::default(), prepared: Rewriter::default(), words: Words::new() }
    }
}

impl Engine {
    /// Calls `on_added` for each added token that it finds in `text`.
    pub fn encode(
        &self,
        workspace: &mut Workspace,
        text: &str,
        plain: &[Range<usize>],
        ids: &mut Vec<u32>,
        ends: Option<&mut Vec<u32>>,
        mut on_added: impl FnMut(u32),
    ) -> Losses {
        let Workspace { normalized, prepared, words } = workspace;
        let mut out = Output { ids, ends, losses: Losses::default() };
        self.raw_tokens.split(
            text,
            |found| overlaps(plain, found),
            |part| {
                let Some(outer) = out.take_token(part, &mut on_added) else { return };
                let is_first = outer.start == 0;
                let plain = match plain {
                    [] => Vec::new(),
                    _ => self.normalized_ranges(normalized, text, outer.clone(), plain),
                };
                out.rewritten(normalized, &self.normalizer, text, outer, |text, out| {
                    self.normalized_tokens.split(
                        text,
                        |found| overlaps(&plain, found),
                        |part| {
                            let Some(inner) = out.take_token(part, &mut on_added) else { return };
                            let steps =
                                &self.preparation[usize::from(!is_first || inner.start > 0)];
                            out.rewritten(prepared, steps, text, inner, |text, out| {
                                words.encode(&*self.split, &*self.spell, text, out);
                            });
                        },
                    );
                });
            },
        );
        out.losses
    }

    /// Where the text of `ranges` is once `text[part]` has been normalized.
    #[cold]
    fn normalized_ranges(
        &self,
        rewriter: &mut Rewriter,
        text: &str,
        part: Range<usize>,
        ranges: &[Range<usize>],
    ) -> Vec<Range<usize>> {
        let (offset, text) = (part.start, &text[part]);
        let len = rewriter.run(&self.normalizer, text, true).len();
        let mut ends: Vec<u32> = (1..=len as u32).collect();
        rewriter.restore(text, offset, &mut ends);
        let moved = |at: usize| ends.partition_point(|&end| end as usize <= at);
        ranges.iter().map(|range| moved(range.start)..moved(range.end)).collect()
    }

    /// The ids of `text` if there were no added tokens.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        let Workspace { normalized, prepared, words } = &mut Workspace::default();
        let text = prepared.run(
            &self.preparation[0],
            normalized.run(&self.normalizer, text, false),
            false,
        );
        let mut ids = Vec::new();
        let mut out = Output { ids: &mut ids, ends: None, losses: Losses::default() };
        words.encode(&*self.split, &*self.spell, text, &mut out);
        ids
    }
}

struct Output<'a> {
    ids: &'a mut Vec<u32>,
    ends: Option<&'a mut Vec<u32>>,
    losses: Losses,
}

impl Output<'_> {
    /// Appends the tokens of a word that begins at `start`.
    #[inline]
    fn extend(&mut self, tokens: &[Token], start: usize, losses: Losses) {
        self.ids.extend(tokens.iter().map(|token| token.id));
        if let Some(ends) = &mut self.ends {
            ends.extend(tokens.iter().map(|token| token.end.wrapping_add(start as u32)));
        }
        self.losses += losses;
    }

    /// Appends a part that is a token, and hands back one that is text.
    fn take_token(&mut self, part: Part, on_added: &mut impl FnMut(u32)) -> Option<Range<usize>> {
        match part {
            Part::Text(range) => return Some(range),
            Part::Token { id, end } => {
                on_added(id);
                self.extend(&[Token { id, end: 0 }], end, Losses::default());
            }
        }
        None
    }

    /// Encodes `text[range]` as `steps` leave it, with ends that count from the start of `text`.
    fn rewritten(
        &mut self,
        rewriter: &mut Rewriter,
        steps: &[Box<dyn Step>],
        text: &str,
        range: Range<usize>,
        encode: impl FnOnce(&str, &mut Self),
    ) {
        let (offset, text) = (range.start, &text[range]);
        let first = self.ends.as_ref().map(|ends| ends.len());
        encode(rewriter.run(steps, text, first.is_some()), self);
        if let Some((ends, first)) = self.ends.as_mut().zip(first) {
            rewriter.restore(text, offset, &mut ends[first..]);
        }
    }
}
