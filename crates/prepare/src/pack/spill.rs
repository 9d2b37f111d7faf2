//! Samples on disk between tokenizing and packing, so that memory holds only their lengths.
//!
//! A token is one little-endian word: its id, with the top bit set if it is trained.

use trainio_core::Result;
use trainio_store::Source;
use trainio_text::Sample;

const TRAINED: u32 = 1 << 31;
const TOKEN_BYTES: u64 = 4;

pub(super) fn append(words: &mut Vec<u32>, ids: &[u32], trained: &[bool]) {
    let word = |(&id, &is_trained): (&u32, &bool)| (id | (u32::from(is_trained) * TRAINED)).to_le();
    words.extend(ids.iter().zip(trained).map(word));
}

/// The shards' files, read as one run of tokens.
pub(super) struct Spill<'a> {
    /// Each file, with the number of tokens up to its end.
    files: Vec<(&'a Source, u64)>,
    words: Vec<u32>,
}

impl<'a> Spill<'a> {
    pub fn new(sources: impl Iterator<Item = &'a Source>) -> Self {
        let mut end = 0;
        let files = sources.map(|source| {
            end += num_tokens(source);
            (source, end)
        });
        Self { files: files.collect(), words: Vec::new() }
    }

    /// Appends the `length` tokens from `start` on, which lie in one file.
    pub fn read(&mut self, start: u64, length: u32, pack: &mut Sample) -> Result<()> {
        let (source, end) = self.files[self.files.partition_point(|&(_, end)| end <= start)];
        let offset = (start - (end - num_tokens(source))) * TOKEN_BYTES;
        self.words.resize(length as usize, 0);
        source.read_into(offset, bytemuck::cast_slice_mut(&mut self.words))?;
        pack.ids.extend(self.words.iter().map(|&word| u32::from_le(word) & !TRAINED));
        pack.trained.extend(self.words.iter().map(|&word| u32::from_le(word) & TRAINED != 0));
        Ok(())
    }
}

pub(super) fn num_tokens(source: &Source) -> u64 {
    source.num_bytes() / TOKEN_BYTES
}
