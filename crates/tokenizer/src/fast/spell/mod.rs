//! The models: how one word becomes tokens.

mod byte_bpe;
mod char_bpe;
mod merges;
mod trie;
mod unigram;
mod wordpiece;

pub use byte_bpe::ByteBpe;
use bytemuck::{Pod, Zeroable};

pub use char_bpe::CharBpe;
pub use trie::Trie;
pub use unigram::Unigram;
pub use wordpiece::WordPiece;

use crate::Losses;
use crate::definition::byte_token;
use crate::vocabulary::Vocabulary;

pub trait Spell: Send + Sync {
    /// Fills a cleared `spelling` with the tokens of `word`.
    fn spell(&self, word: &str, spelling: &mut Spelling);
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Token {
    pub id: u32,
    /// A byte offset in the word.
    pub end: u32,
}

#[derive(Default)]
pub struct Spelling {
    pub tokens: Vec<Token>,
    pub losses: Losses,
    /// Unigram's working space.
    paths: Vec<unigram::Path>,
}

impl Spelling {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.losses = Losses::default();
    }

    #[inline]
    fn push(&mut self, id: u32, end: usize) {
        self.tokens.push(Token { id, end: end as u32 });
    }

    fn push_unknown(&mut self, id: u32, end: usize) {
        self.push(id, end);
        self.losses.num_unknown_tokens += 1;
    }
}

/// The tokens `<0x00>` to `<0xFF>`, for characters that have none of their own.
struct ByteTokens([Option<u32>; 256]);

impl ByteTokens {
    fn new(vocabulary: &Vocabulary, are_used: bool) -> Self {
        Self(std::array::from_fn(|byte| {
            vocabulary.id(&byte_token(byte as u8)).filter(|_| are_used)
        }))
    }

    /// Spells `text`, which begins at `start`, if each of its bytes has a token.
    fn spell(&self, text: &str, start: usize, spelling: &mut Spelling) -> bool {
        let ids = || text.bytes().map(|byte| self.0[byte as usize]);
        let can_spell = ids().all(|id| id.is_some());
        if can_spell {
            ids().flatten().zip(start + 1..).for_each(|(id, end)| spelling.push(id, end));
        }
        can_spell
    }
}
