//! A table with a value for every character, filled lazily for the Unicode blocks that occur.
//!
//! The values are computed by the `tokenizers` crate, so we hold no Unicode tables that could drift
//! from its tables.

use std::sync::OnceLock;

const BLOCK: usize = 128;

pub(crate) struct CharTable<T> {
    blocks: Box<[OnceLock<Box<[T; BLOCK]>>]>,
    ask: Box<dyn Fn(char) -> T + Send + Sync>,
}

impl<T> CharTable<T> {
    pub(crate) fn new(ask: impl Fn(char) -> T + Send + Sync + 'static) -> Self {
        let blocks = (0..=char::MAX as usize / BLOCK).map(|_| OnceLock::new()).collect();
        Self { blocks, ask: Box::new(ask) }
    }

    #[inline]
    pub(crate) fn get(&self, c: char) -> &T {
        &self.block(c as usize / BLOCK)[c as usize % BLOCK]
    }

    #[inline]
    pub(crate) fn ascii(&self) -> &[T; BLOCK] {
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
