//! What the writers of all layouts share: a file is written as runs of packs.

use trainio_core::Result;

use super::{Layout, Pack};

/// What is known of a file before its first pack.
#[derive(Clone, Copy, Debug)]
pub struct FileShape {
    /// The layout.
    pub layout: Layout,
    /// The most positions that a pack may take.
    pub pack_size: u32,
    /// The tokens in a usual pack, which decide how many packs are stored together.
    pub usual_length: u32,
    /// The number of packs.
    pub num_packs: usize,
}

impl FileShape {
    /// The number of usual packs needed to hold `num_tokens`.
    pub(super) fn num_packs_for(&self, num_tokens: usize) -> usize {
        num_tokens.div_ceil(self.usual_length.max(1) as usize)
    }
}

/// Encodes and appends runs of packs in one file format.
pub(super) trait RunWriter: Send {
    /// A run's bytes.
    type Run: Send;

    fn packs_per_run(shape: &FileShape) -> usize;
    fn encode(shape: &FileShape, packs: impl Iterator<Item = Result<Pack>>) -> Result<Self::Run>;
    fn append(&mut self, run: Self::Run) -> Result<()>;
}
