//! The stable order. It never depends on the length of a run, and no table outgrows the corpus.
//!
//! Runs resume by sample number, so what this module computes may never change: only integers and
//! exactly rounded operations decide it, and golden streams in the tests hold it in place. A
//! better order would be a new [`VERSION`] beside this one.

mod blend;
mod rows;
mod windows;

use trainio_core::Result;
use trainio_shuffle::keyed::Key;

pub(crate) use self::blend::{Schedule, Stage, whole_weights};
pub(crate) use self::rows::Rows;
pub(crate) use self::windows::Windows;
use crate::corpus::Corpus;
use crate::order::Extent;

pub(crate) const VERSION: u32 = 1;

/// The independent random streams derived from a source's key.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Groups = 0,
    DocumentOrder = 1,
    SampleOrder = 2,
    Targets = 3,
    Masks = 4,
}

impl Purpose {
    pub(crate) fn under(self, source: Key) -> Key {
        source.with(self as u64)
    }
}

/// The key of a source. It is derived from the tokens, so the order does not depend on the source's
/// name, its sharding, its position in a blend or the way files are fingerprinted.
pub(crate) fn source_key(
    seed: u64,
    corpus: &Corpus,
    extent: &Extent,
    repetition: u64,
) -> Result<Key> {
    const NUM_TOKENS_HASHED: usize = 16;
    let mut ids = Vec::new();
    for token in extent.tokens.clone().take(NUM_TOKENS_HASHED) {
        corpus.read(&(token..token + 1), |tokens| tokens.append_to(&mut ids))?;
    }
    let labels = [repetition, extent.num_documents(), extent.num_tokens()];
    Ok(labels.into_iter().chain(ids.iter().map(|&id| id as u64)).fold(Key::new(seed), Key::with))
}

/// A probability in units of 2^-32. Scaling by a power of two is exact.
pub(crate) fn fixed_point(probability: f64) -> u64 {
    (probability * (1u64 << 32) as f64) as u64
}
