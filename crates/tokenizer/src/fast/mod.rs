//! Our own engine. It has the reference's stages: find added tokens, normalize, find the added
//! tokens that are normalized, split into words, and run the model on each word, here through a
//! cache.

mod added;
mod assemble;
mod automaton;
mod block;
mod cache;
mod classes;
mod models;
mod pages;
mod reference_words;
mod rewrite;
mod split;
mod stages;
mod words;

use std::ops::Range;

pub(crate) use added::{AddedTokens, Part};
use cache::Cache;
use models::{Token, WordModel};
use reference_words::ReferenceWords;
use rewrite::{Rewriter, Step, Steps};
use split::Split;
use stages::Stages;
use tokenizers::PreTokenizerWrapper;
use trainio_core::Result;
use words::Words;

use crate::Losses;
use crate::plain::overlaps;

/// The parts of the engine that all threads share.
pub(crate) struct Engine {
    pub name: &'static str,
    raw_tokens: AddedTokens,
    normalizer: Steps,
    normalized_tokens: AddedTokens,
    /// The pre-tokenizer's edits before it splits, such as a prefix space. The first list applies
    /// at the start of a text, and the second after an added token.
    preparation: [Steps; 2],
    splitter: Splitter,
    word_model: Box<dyn WordModel>,
    cache: Cache,
}

/// The ways to split text into words, from the fastest to the slowest.
enum Splitter {
    /// A rule that was written for this pipeline.
    Rule(Box<dyn Split>),
    Stages(Stages),
    /// The reference's own pre-tokenizer, which has a `ByteLevel` stage.
    Reference(PreTokenizerWrapper),
}

/// The buffers that each thread has for itself.
#[derive(Default)]
pub(crate) struct Workspace {
    normalized: Rewriter,
    prepared: Rewriter,
    words: Option<words::Workspace>,
}

impl Engine {
    /// Calls `on_added` for each added token that it finds in `text`.
    pub(crate) fn encode(
        &self,
        workspace: &mut Workspace,
        text: &str,
        plain: &[Range<usize>],
        ids: &mut Vec<u32>,
        ends: Option<&mut Vec<u32>>,
        mut on_added: impl FnMut(u32),
    ) -> Result<Losses> {
        let Workspace { normalized, prepared, words } = workspace;
        let words = words.get_or_insert_with(|| words::Workspace::new(&self.cache));
        let mut outcome = Ok(());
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
                                if outcome.is_ok() {
                                    outcome = self.encode_words(words, text, out);
                                }
                            });
                        },
                    );
                });
            },
        );
        outcome.map(|()| out.losses)
    }

    /// Appends the tokens of `text`, with ends that count from its start.
    #[inline]
    fn encode_words(
        &self,
        space: &mut words::Workspace,
        text: &str,
        out: &mut Output,
    ) -> Result<()> {
        let (cache, word_model, first) =
            (&self.cache, &*self.word_model, out.ends.as_ref().map(|it| it.len()));
        let mut words = Words {
            space,
            cache,
            word_model,
            char_pairs: word_model.char_pairs(),
            text: text.as_bytes(),
            out,
        };
        match &self.splitter {
            Splitter::Rule(split) => words.push_all(&**split, text),
            Splitter::Stages(stages) => stages.for_each_word(text, &mut |word| words.push(word)),
            Splitter::Reference(pre_tokenizer) => {
                let reference_words = ReferenceWords::new(pre_tokenizer, text, first.is_some())?;
                let mut words = Words { char_pairs: None, text: &reference_words.bytes, ..words };
                reference_words.words().for_each(|word| words.push(word));
                words.finish();
                if let Some((ends, first)) = out.ends.as_mut().zip(first) {
                    reference_words.restore(text, &mut ends[first..]);
                }
                return Ok(());
            }
        }
        words.finish();
        Ok(())
    }

    /// Maps `ranges` of `text` to the corresponding ranges of `text[part]` after normalization.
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
    pub(crate) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let Workspace { normalized, prepared, .. } = &mut Workspace::default();
        let text = prepared.run(
            &self.preparation[0],
            normalized.run(&self.normalizer, text, false),
            false,
        );
        let mut ids = Vec::new();
        let mut out = Output { ids: &mut ids, ends: None, losses: Losses::default() };
        self.encode_words(&mut words::Workspace::new(&self.cache), text, &mut out)?;
        Ok(ids)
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

    /// If `part` is an added token, appends it. If it is text, returns its range.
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

    /// Applies `steps` to `text[range]` and encodes the result. The tokens' ends are mapped back to
    /// offsets in `text`.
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
