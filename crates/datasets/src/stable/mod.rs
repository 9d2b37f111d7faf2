//! The stable order. Nothing here knows how long a run is, and no table outgrows the corpus.
//!
//! Runs resume by sample number, so what this module computes may never change: only integers and
//! exactly rounded operations decide it, and golden streams in the tests hold it in place. A
//! better order would be a new [`VERSION`] beside this one.

mod blend;
mod rows;
mod windows;

use trainio_core::Result;
use trainio_shuffle::keyed::Key;

pub use self::blend::{Schedule, Stage, whole_weights};
pub use self::rows::Rows;
pub use self::windows::Windows;
use crate::corpus::Corpus;
use crate::source::Extent;

pub const VERSION: u32 = 1;

/// The unrelated streams under a source's key.
#[derive(Clone, Copy)]
pub enum Purpose {
    Groups = 0,
    DocumentOrder = 1,
    SampleOrder = 2,
    Targets = 3,
    Masks = 4,
}

impl Purpose {
    pub fn under(self, source: Key) -> Key {
        source.with(self as u64)
    }
}

/// The key of a source. It comes from the text, so that neither its name, its shards, its place in
/// a blend nor the way files are fingerprinted has any bearing on its order.
pub fn source_key(seed: u64, corpus: &Corpus, extent: &Extent, repetition: u64) -> Result<Key> {
    const NUM_TOKENS_HASHED: usize = 16;
    let mut ids = Vec::new();
    for token in extent.tokens.clone().take(NUM_TOKENS_HASHED) {
        corpus.read(&(token..token + 1), &mut ids)?;
    }
    let labels = [repetition, extent.num_documents(), extent.num_tokens()];
    Ok(labels.into_iter().chain(ids.iter().map(|&id| id as u64)).fold(Key::new(seed), Key::with))
}

/// A probability in units of 2^-32. Scaling by a power of two is exact.
pub fn fixed_point(probability: f64) -> u64 {
    (probability * (1u64 << 32) as f64) as u64
}
