//! BPE over characters, as in SentencePiece and Llama 2.

use foldhash::HashMap;

use super::merges::Merges;
use super::{ByteTokens, Spell, Spelling};
use crate::definition::{Bpe, Definition, PieceKind, SPACE_MARK};

pub struct CharBpe {
    ids: HashMap<char, u32>,
    bytes: ByteTokens,
    unknown: Option<u32>,
    fuses_unknown: bool,
    merges: Merges,
}

impl CharBpe {
    pub fn new(definition: &Definition, model: &Bpe) -> Option<Self> {
        let (vocabulary, unknown) = (&definition.vocabulary, definition.unknown_id());
        let can_spell = !model.ignore_merges && unknown.is_some() == model.unknown.is_some();
        let pieces = vocabulary.iter().filter(|&(_, id)| definition.kind(id) == PieceKind::Normal);
        can_spell.then(|| Self {
            ids: pieces.filter_map(|(token, id)| Some((token.parse().ok()?, id))).collect(),
            bytes: ByteTokens::new(vocabulary, model.byte_fallback),
            unknown,
            fuses_unknown: model.fuse_unknown,
            merges: Merges::new(&model.merges),
        })
    }

    /// For each byte, whether a merge can join it to a space mark that follows. Text can be cut
    /// before every other mark. `None` if the bytes do not tell what the merges will see.
    pub fn joins_mark(&self, definition: &Definition, model: &Bpe) -> Option<[bool; 256]> {
        self.ids.get(&SPACE_MARK.parse().ok()?).and(self.unknown)?;
        let mut joins = [false; 256];
        for merge in &model.merges {
            if definition.vocabulary.token(merge.right)?.starts_with(SPACE_MARK) {
                let left = definition.vocabulary.token(merge.left)?;
                let is_stand_in = left.contains("<0x") || left.ends_with(model.unknown.as_ref()?);
                joins[*left.as_bytes().last().filter(|_| !is_stand_in)? as usize] = true;
            }
        }
        Some(joins)
    }
}

impl Spell for CharBpe {
    fn spell(&self, word: &str, spelling: &mut Spelling) {
        // As in the reference, an unknown token waits until after any bytes that follow it.
        let mut num_waiting = 0;
        let flush = |spelling: &mut Spelling, num_waiting: &mut usize, at: usize| {
            if let Some(unknown) = self.unknown.filter(|_| std::mem::take(num_waiting) > 0) {
                spelling.push_unknown(unknown, at);
            }
        };
        for (at, c) in word.char_indices() {
            let end = at + c.len_utf8();
            if let Some(&id) = self.ids.get(&c) {
                flush(spelling, &mut num_waiting, at);
                spelling.push(id, end);
            } else if self.bytes.spell(&word[at..end], at - num_waiting, spelling) {
            } else if self.unknown.is_some() {
                if !self.fuses_unknown {
                    flush(spelling, &mut num_waiting, at);
                }
                num_waiting += c.len_utf8();
            } else {
                spelling.losses.num_dropped_chars += 1;
            }
        }
        flush(spelling, &mut num_waiting, word.len());
        self.merges.apply(&mut spelling.tokens, 0);
    }
}
