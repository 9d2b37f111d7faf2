//! A fact about every character, worked out only for the blocks of Unicode that the text uses.
//!
//! The facts come from asking the reference, so we hold no Unicode tables that could drift from its.

use std::sync::OnceLock;

const BLOCK: usize = 128;

pub struct CharTable<T> {
    blocks: Box<[OnceLock<Box<[T; BLOCK]>>]>,
    ask: Box<dyn Fn(char) -> T + Send + Sync>,
}

impl<T> CharTable<T> {
    pub fn new(ask: impl Fn(char) -> T + Send + Sync + 'static) -> Self {
        let blocks = (0..=char::MAX as usize / BLOCK).map(|_| OnceLock::new()).collect();
        Self { blocks, ask: Box::new(ask) }
    }

    #[inline]
    pub fn get(&self, c: char) -> &T {
        &self.block(c as usize / BLOCK)[c as usize % BLOCK]
    }

    #[inline]
    pub fn ascii(&self) -> &[T; BLOCK] {
        self.block(0)
    }

    #[inline]
    fn block(&self, block: usize) -> &[T; BLOCK] {
        self.blocks[block].get_or_init(|| {
            let char_at = |index| char::from_u32((block * BLOCK + index) as u32);
            Box::new(std::array::from_fn(|index| (self.ask)(char_at(index).unwrap_or_default())))
        })
    }
}
