//! BPE over bytes, as in GPT-2, Llama 3 and Qwen.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;

use super::filter::Filter;
use super::merges::{Merges, NONE};
use super::{BatchTokens, CharPairs, Token, Word, WordModel};
use crate::Losses;
use crate::definition::{Bpe, Definition, byte_of_char, char_of_byte};

pub(crate) struct ByteBpe {
    /// The token of each byte. A byte without one has [`NONE`], and is dropped as in the reference.
    ids: [u32; 256],
    drops_bytes: bool,
    merges: Merges,
    char_pairs: CharPairs,
    /// Set for `ignore_merges`, under which a word that is in the vocabulary is always one token.
    /// The filter holds the hash of each token's bytes.
    whole_words: Option<(Arc<Definition>, Filter)>,
}

impl ByteBpe {
    pub(crate) fn new(definition: &Arc<Definition>, model: &Bpe) -> Option<Self> {
        let vocabulary = &definition.vocabulary;
        let id = |byte: usize| vocabulary.id(char_of_byte(byte as u8).encode_utf8(&mut [0; 4]));
        let ids: [_; 256] = std::array::from_fn(|byte| id(byte).unwrap_or(NONE));
        // The other bytes are never part of UTF-8, and some vocabularies leave them out.
        let drops_bytes = (0..0xc0).chain(0xc2..0xf5).any(|byte| ids[byte] == NONE);
        if drops_bytes && (model.unknown.is_some() || model.byte_fallback) {
            return None;
        }
        let num_tokens = vocabulary.num_distinct() as usize;
        let dropped = drops_bytes.then(|| ids.map(|id| id == NONE));
        let mut char_pairs = CharPairs::new(num_tokens, dropped, model.ignore_merges);
        let mut filter = model.ignore_merges.then(|| Filter::new(num_tokens, 12));
        let mut bytes = Vec::new();
        for (token, _) in vocabulary.iter() {
            bytes.clear();
            bytes.extend(token.chars().map_while(byte_of_char));
            if !bytes.is_ascii() {
                char_pairs.add_token(&bytes);
            }
            filter.iter_mut().for_each(|filter| filter.insert(hash(&bytes)));
        }
        Some(Self {
            ids,
            drops_bytes,
            merges: Merges::new(&model.merges, ids.into_iter().min()?),
            char_pairs,
            whole_words: filter.map(|filter| (definition.clone(), filter)),
        })
    }

    /// Applies `ignore_merges`: a word that is in the vocabulary becomes that one token, even if
    /// the merges gave several.
    fn take_whole(&self, text: &[u8], words: &[Word], batch_tokens: &mut BatchTokens) {
        let Some((definition, filter)) = &self.whole_words else { return };
        let results = &mut batch_tokens.results;
        for (word, result) in words.iter().zip(&mut results.words) {
            let bytes = &text[word.range.clone()];
            let is_settled = word.is_piece || result.0.len() == 1 && result.1 == Losses::default();
            if is_settled || !filter.may_contain(hash(bytes)) {
                continue;
            }
            let spelled: String = bytes.iter().copied().map(char_of_byte).collect();
            if let Some(id) = definition.vocabulary.id(&spelled) {
                *result = (results.tokens.len()..results.tokens.len() + 1, Losses::default());
                results.tokens.push(Token { id, end: bytes.len() as u32 });
            }
        }
    }
}

impl WordModel for ByteBpe {
    fn encode_all(&self, text: &[u8], words: &[Word], batch_tokens: &mut BatchTokens) {
        let BatchTokens { results, merger, .. } = batch_tokens;
        results.clear();
        for word in words {
            let bytes = &text[word.range.clone()];
            let ids = || bytes.iter().map(|&byte| self.ids[usize::from(byte)]);
            if let Some((_, filter)) = &self.whole_words {
                filter.prefetch(hash(bytes));
            }
            let mut losses = Losses::default();
            if self.drops_bytes {
                losses.num_dropped_chars = ids().filter(|&id| id == NONE).count() as u64;
            }
            let tokens = ids().zip(1..).map(|(id, end)| Token { id, end });
            merger.add(
                &self.merges,
                bytes.len(),
                tokens.filter(|it| it.id != NONE),
                losses,
                results,
            );
        }
        merger.run(&self.merges, results);
        self.take_whole(text, words, batch_tokens);
    }

    fn char_pairs(&self) -> Option<&CharPairs> {
        Some(&self.char_pairs)
    }
}

fn hash(bytes: &[u8]) -> u64 {
    FixedState::default().hash_one(bytes)
}
