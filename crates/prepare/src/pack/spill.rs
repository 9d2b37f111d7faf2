//! Samples on disk between tokenizing and packing, so that memory holds only their lengths.
//!
//! A token is one little-endian word: its id, with the top bit set if it is trained.

use trainio_core::Result;
use trainio_store::Source;

const TRAINED: u32 = 1 << 31;
const TOKEN_BYTES: u64 = 4;

pub(super) fn word(id: u32, is_trained: bool) -> u32 {
    (id | (u32::from(is_trained) * TRAINED)).to_le()
}

pub(super) fn append(words: &mut Vec<u32>, ids: &[u32], trained: &[bool]) {
    words.extend(ids.iter().zip(trained).map(|(&id, &is_trained)| word(id, is_trained)));
}

/// The ids, and whether each is trained.
pub(super) fn split(mut words: Vec<u32>) -> (Vec<u32>, Vec<bool>) {
    let trained = words.iter().map(|&word| u32::from_le(word) & TRAINED != 0).collect();
    words.iter_mut().for_each(|word| *word = u32::from_le(*word) & !TRAINED);
    (words, trained)
}

/// The shards' files, read as one run of tokens.
pub(super) struct Spill<'a> {
    /// Each file, with the number of tokens up to its end.
    files: Vec<(&'a Source, u64)>,
}

impl<'a> Spill<'a> {
    pub fn new(sources: impl Iterator<Item = &'a Source>) -> Self {
        let mut end = 0;
        let files = sources.map(|source| {
            end += num_tokens(source);
            (source, end)
        });
        Self { files: files.collect() }
    }

    /// Fills `words` with the tokens from `start` on, which lie in one file.
    pub fn read(&self, start: u64, words: &mut [u32]) -> Result<()> {
        let (source, end) = self.files[self.files.partition_point(|&(_, end)| end <= start)];
        let offset = (start - (end - num_tokens(source))) * TOKEN_BYTES;
        source.read_into(offset, bytemuck::cast_slice_mut(words))
    }
}

pub(super) fn num_tokens(source: &Source) -> u64 {
    source.num_bytes() / TOKEN_BYTES
}
