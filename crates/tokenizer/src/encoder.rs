//! Encodes text to ids on one thread.

use std::ops::Range;

use trainio_core::{Error, Result, catch_panic};

use crate::engine::Engine;
use crate::{Losses, Tokenizer, fast, plain};

/// Encodes text, and holds the working space for that. Keep one per thread, and reuse it.
pub struct Encoder {
    tokenizer: Tokenizer,
    workspace: fast::Workspace,
    losses: Losses,
    num_special_tokens: u64,
}

impl Tokenizer {
    /// An encoder for one thread. All encoders share a cache of words, which grows to 48 MiB.
    pub fn encoder(&self) -> Encoder {
        Encoder {
            tokenizer: self.clone(),
            workspace: Default::default(),
            losses: Losses::default(),
            num_special_tokens: 0,
        }
    }
}

impl Encoder {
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

    /// The counts of dropped characters and unknown tokens since the last call.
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
        mut ends: Option<&mut Vec<u32>>,
    ) -> Result<()> {
        let (shared, mut num_special) = (&self.tokenizer.0, 0);
        let (num_ids, num_ends) = (ids.len(), ends.as_ref().map_or(0, |ends| ends.len()));
        let count = |id| num_special += u64::from(self.tokenizer.is_special(id));
        // The reference panics where a regular expression has backtracked too often.
        let outcome = catch_panic(|| match &shared.engine {
            Engine::Fast(engine) => {
                engine.encode(&mut self.workspace, text, plain, ids, ends.as_deref_mut(), count)
            }
            Engine::Reference(engine) => {
                engine.encode(text, plain, ids, ends.as_deref_mut(), count)
            }
        });
        let outcome = outcome.unwrap_or_else(|| {
            self.workspace = Default::default();
            Err(Error::bad_row("the tokenizer cannot encode this text: its pipeline gave up")
                .with_hint("check the patterns of its normalizer and pre-tokenizer"))
        });
        self.losses += outcome.inspect_err(|_| {
            ids.truncate(num_ids);
            ends.into_iter().for_each(|ends| ends.truncate(num_ends));
        })?;
        self.num_special_tokens += num_special;
        self.losses.num_dropped_chars += shared.deletions.as_ref().map_or(0, |it| it.count(text));
        Ok(())
    }
}
