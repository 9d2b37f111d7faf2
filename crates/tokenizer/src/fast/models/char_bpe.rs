//! BPE over characters, as in SentencePiece and Llama 2.

use foldhash::HashMap;

use super::merges::Merges;
use super::{BatchTokens, ByteTokens, Word, WordModel, WordTokens};
use crate::definition::{Bpe, Definition, PieceKind, SPACE_MARK};

pub(crate) struct CharBpe {
    ids: HashMap<char, u32>,
    bytes: ByteTokens,
    unknown: Option<u32>,
    fuses_unknown: bool,
    merges: Merges,
}

impl CharBpe {
    pub(crate) fn new(definition: &Definition, model: &Bpe) -> Option<Self> {
        let (vocabulary, unknown) = (&definition.vocabulary, definition.unknown_id());
        let can_encode = !model.ignore_merges && unknown.is_some() == model.unknown.is_some();
        let pieces = vocabulary.iter().filter(|&(_, id)| definition.kind(id) == PieceKind::Normal);
        can_encode.then(|| Self {
            ids: pieces.filter_map(|(token, id)| Some((token.parse().ok()?, id))).collect(),
            bytes: ByteTokens::new(vocabulary, model.byte_fallback),
            unknown,
            fuses_unknown: model.fuse_unknown,
            merges: Merges::new(&model.merges, 0),
        })
    }

    /// For each byte, whether a merge can join it to a following `▁`. After all other bytes, text
    /// can be split before `▁` without changing its tokens. `None` if the bytes alone cannot decide
    /// that, as when an unknown or byte-fallback token can merge with `▁`.
    pub(crate) fn joins_mark(&self, definition: &Definition, model: &Bpe) -> Option<[bool; 256]> {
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

    /// Fills a cleared `word_tokens` with the tokens of `word` before any merge.
    fn encode_characters(&self, word: &str, word_tokens: &mut WordTokens) {
        // As in the reference, an unknown token is emitted after any byte-fallback tokens that
        // directly follow it in the text.
        let mut num_waiting = 0;
        let flush = |word_tokens: &mut WordTokens, num_waiting: &mut usize, at: usize| {
            if let Some(unknown) = self.unknown.filter(|_| std::mem::take(num_waiting) > 0) {
                word_tokens.push_unknown(unknown, at);
            }
        };
        for (at, c) in word.char_indices() {
            let end = at + c.len_utf8();
            if let Some(&id) = self.ids.get(&c) {
                flush(word_tokens, &mut num_waiting, at);
                word_tokens.push(id, end);
            } else if self.bytes.encode(&word[at..end], at - num_waiting, word_tokens) {
            } else if self.unknown.is_some() {
                if !self.fuses_unknown {
                    flush(word_tokens, &mut num_waiting, at);
                }
                num_waiting += c.len_utf8();
            } else {
                word_tokens.losses.num_dropped_chars += 1;
            }
        }
        flush(word_tokens, &mut num_waiting, word.len());
    }
}

impl WordModel for CharBpe {
    fn encode_all(&self, text: &[u8], words: &[Word], batch_tokens: &mut BatchTokens) {
        let BatchTokens { results, one, merger } = batch_tokens;
        results.clear();
        for word in words {
            one.clear();
            self.encode_characters(word.as_str(text), one);
            let tokens = one.tokens.iter().copied();
            merger.add(&self.merges, tokens.len(), tokens, one.losses, results);
        }
        merger.run(&self.merges, results);
    }
}
