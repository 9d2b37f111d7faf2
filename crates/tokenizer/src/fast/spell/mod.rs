//! The models: how one word becomes tokens.

mod byte_bpe;
mod merges;

pub use byte_bpe::ByteBpe;
use bytemuck::{Pod, Zeroable};

use crate::Losses;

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
}
