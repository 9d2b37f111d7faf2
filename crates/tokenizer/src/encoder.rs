//! One thread's way from text to ids.

use std::ops::Range;
use std::sync::Arc;

use trainio_core::Result;

use crate::definition::Definition;
use crate::reference::Reference;
use crate::{Losses, Tokenizer, fast, guard, plain};

pub(crate) enum Engine {
    Fast(Box<fast::Engine>),
    Reference(Box<Reference>),
}

impl Engine {
    pub fn new(definition: &Arc<Definition>) -> Result<Self> {
        if let Some(settings) = &definition.sentencepiece {
            return Ok(Self::Fast(Box::new(fast::Engine::of_sentencepiece(definition, settings)?)));
        }
        Ok(match fast::Engine::new(definition).filter(|engine| guard::agrees(engine, definition)) {
            Some(engine) => Self::Fast(Box::new(engine)),
            None => Self::Reference(Box::new(Reference::new(definition)?)),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Fast(engine) => engine.name,
            Self::Reference(_) => "tokenizers 0.23",
        }
    }
}

/// Encodes text, and holds the caches that make that fast. Keep one per thread, and reuse it.
pub struct Encoder {
    tokenizer: Tokenizer,
    workspace: fast::Workspace,
    losses: Losses,
    num_special_tokens: u64,
}

impl Encoder {
    pub(crate) fn new(tokenizer: Tokenizer) -> Self {
        Self {
            tokenizer,
            workspace: Default::default(),
            losses: Losses::default(),
            num_special_tokens: 0,
        }
    }

    /// Appends the ids of `text`. Adds no special tokens, and never truncates or pads.
    pub fn encode(&mut self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.run(text, &[], ids, None)
    }

    /// Also appends where each token ends, as a byte offset in `text`.
    ///
    /// Ends never decrease, and token `i` covers `ends[i - 1]..ends[i]`, with any whitespace or
    /// dropped text before it. A token that holds part of a character ends inside that character.
    pub fn encode_with_ends(
        &mut self,
        text: &str,
        ids: &mut Vec<u32>,
        ends: &mut Vec<u32>,
    ) -> Result<()> {
        self.run(text, &[], ids, Some(ends))
    }

    /// Like [`Self::encode_with_ends`], but an added token that overlaps one of the sorted byte
    /// ranges `plain` is encoded as ordinary text, together with the text around it.
    ///
    /// This is transformers' `split_special_tokens=True` for a part of the text. Unlike there, the
    /// token's id does not appear even if the model's own vocabulary has it.
    pub fn encode_with_plain_ranges(
        &mut self,
        text: &str,
        plain: &[Range<usize>],
        ids: &mut Vec<u32>,
        ends: &mut Vec<u32>,
    ) -> Result<()> {
        let (mut new_ids, mut new_ends) = (Vec::new(), Vec::new());
        self.run(text, plain, &mut new_ids, Some(&mut new_ends))?;
        let definition = &self.tokenizer.0.definition;
        let unknown = definition.unknown_id();
        let num_unknown = |ids: &[u32]| ids.iter().filter(|&&id| Some(id) == unknown).count();
        let (first, tokens) = (ids.len(), new_ids.iter().copied().zip(new_ends));
        for (id, end) in plain::without_added_tokens(definition, text, plain, tokens)? {
            ids.push(id);
            ends.push(end);
        }
        self.losses.num_unknown_tokens +=
            num_unknown(&ids[first..]).saturating_sub(num_unknown(&new_ids)) as u64;
        Ok(())
    }

    /// What was lost since the last call.
    pub fn take_losses(&mut self) -> Losses {
        std::mem::take(&mut self.losses)
    }

    /// How many special tokens were written in the texts since the last call.
    pub fn take_num_special_tokens(&mut self) -> u64 {
        std::mem::take(&mut self.num_special_tokens)
    }

    fn run(
        &mut self,
        text: &str,
        plain: &[Range<usize>],
        ids: &mut Vec<u32>,
        ends: Option<&mut Vec<u32>>,
    ) -> Result<()> {
        let shared = &self.tokenizer.0;
        let count = |id| self.num_special_tokens += u64::from(self.tokenizer.is_special(id));
        self.losses += match &shared.engine {
            Engine::Fast(engine) => {
                engine.encode(&mut self.workspace, text, plain, ids, ends, count)
            }
            Engine::Reference(engine) => engine.encode(text, plain, ids, ends, count)?,
        };
        self.losses.num_dropped_chars += shared.deletions.as_ref().map_or(0, |it| it.count(text));
        Ok(())
    }
}
