//! BPE over bytes, as in GPT-2, Llama 3 and Qwen.

use std::sync::Arc;

use super::merges::Merges;
use super::{Spell, Spelling};
use crate::definition::{Bpe, Definition, byte_of_char, char_of_byte};

pub struct ByteBpe {
    /// A byte that has no token is left out, as in the reference.
    ids: [Option<u32>; 256],
    merges: Merges,
    /// A bit for each pair of bytes that some merge brings together. Between any other two a word
    /// can be cut, and the parts merged apart.
    joints: Box<[[u64; 4]; 256]>,
    /// Set if a word that is in the vocabulary is taken whole, whatever the merges say.
    whole_words: Option<Arc<Definition>>,
}

impl ByteBpe {
    pub fn new(definition: &Arc<Definition>, model: &Bpe) -> Option<Self> {
        let vocabulary = &definition.vocabulary;
        let id = |byte: usize| vocabulary.id(char_of_byte(byte as u8).encode_utf8(&mut [0; 4]));
        let ids: [_; 256] = std::array::from_fn(id);
        if ids.contains(&None) && (model.unknown.is_some() || model.byte_fallback) {
            return None;
        }
        let mut joints = Box::new([[0; 4]; 256]);
        for merge in &model.merges {
            let last = vocabulary.token(merge.left)?.chars().next_back().and_then(byte_of_char);
            let first = vocabulary.token(merge.right)?.chars().next().and_then(byte_of_char);
            if let (Some(last), Some(first)) = (last, first) {
                joints[last as usize][first as usize / 64] |= 1 << (first % 64);
            }
        }
        let whole_words = model.ignore_merges.then(|| definition.clone());
        Some(Self { ids, merges: Merges::new(&model.merges), joints, whole_words })
    }

    fn whole(&self, word: &str) -> Option<u32> {
        let vocabulary = &self.whole_words.as_ref()?.vocabulary;
        let mut spelled = String::with_capacity(2 * word.len());
        spelled.extend(word.bytes().map(char_of_byte));
        vocabulary.id(&spelled)
    }
}

impl Spell for ByteBpe {
    fn spell(&self, word: &str, spelling: &mut Spelling) {
        if let Some(id) = self.whole(word) {
            return spelling.push(id, word.len());
        }
        let (mut first, mut last) = (0, 0);
        for (at, byte) in word.bytes().map(usize::from).enumerate() {
            let Some(id) = self.ids[byte] else {
                spelling.losses.num_dropped_chars += 1;
                continue;
            };
            if self.joints[last][byte / 64] >> (byte % 64) & 1 == 0 {
                self.merges.apply(&mut spelling.tokens, first);
                first = spelling.tokens.len();
            }
            spelling.push(id, at + 1);
            last = byte;
        }
        self.merges.apply(&mut spelling.tokens, first);
    }
}
