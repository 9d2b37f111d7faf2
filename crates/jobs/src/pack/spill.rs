//! Samples on disk between tokenizing and packing, so that memory holds only their sizes.
//!
//! After [`SHARD_MAGIC`](trainio_token_files::packed::SHARD_MAGIC) comes a ledger. The payload of
//! each of its blocks is a table with the sizes of the samples, and then the samples. All of it is
//! little-endian 32-bit words, and `docs/formats.md` lists them. The tables alone are enough to plan
//! the packs.

use std::ops::Range;

use trainio_core::{Result, Sample};
use trainio_rows::BatchPosition;
use trainio_store::{OpenFile, Staged};

use crate::account::ledger::{self, Block, damaged};

/// Marks a trained token.
const FLAG: u32 = 1 << 31;
const WORD_BYTES: u64 = 4;

/// The rows of one batch, and their samples.
#[derive(Default)]
pub(super) struct SpillBlock {
    pub rows: ledger::Rows,
    table: Vec<u32>,
    words: Vec<u32>,
}

impl SpillBlock {
    pub(super) fn with_capacity(num_words: usize) -> Self {
        Self { words: Vec::with_capacity(num_words), ..Self::default() }
    }

    /// Adds the `tokens` of `sample`, of which `num_trained` are targets. `cost` gives the room that
    /// a sequence of some length takes in a pack.
    pub(super) fn push(
        &mut self,
        sample: &Sample,
        tokens: Range<usize>,
        num_trained: u64,
        cost: impl Fn(u32) -> u32,
    ) {
        let sequences =
            sample.sequences().map(|it| it.start.max(tokens.start)..it.end.min(tokens.end));
        let lengths = sequences.map(|it| it.len() as u32).filter(|&length| length > 0);
        let columns = match sample.columns.is_empty() {
            true => String::new(),
            false => serde_json::json!(sample.columns).to_string(),
        };
        let start = self.words.len();
        let header = [lengths.clone().count() as u32, columns.len() as u32];
        self.words.extend(header.into_iter().chain(lengths.clone()).map(u32::to_le));
        let flagged = sample.ids[tokens.clone()].iter().zip(&sample.trained[tokens.clone()]);
        self.words.extend(
            flagged.map(|(&id, &is_trained)| (id | (u32::from(is_trained) * FLAG)).to_le()),
        );
        let end = self.words.len();
        self.words.resize(end + columns.len().div_ceil(4), 0);
        bytemuck::cast_slice_mut(&mut self.words[end..])[..columns.len()]
            .copy_from_slice(columns.as_bytes());
        let (cost, num_words) = (lengths.map(cost).sum(), (self.words.len() - start) as u32);
        self.table
            .extend([cost, num_words, tokens.len() as u32, num_trained as u32].map(u32::to_le));
    }

    pub(super) fn write(&self, position: BatchPosition, spill: &mut Staged) -> Result<()> {
        let payload = [&self.table, &self.words].map(|words| bytemuck::cast_slice(words));
        self.rows.write(position, &payload, spill)
    }
}

/// One sample's entry in the table.
#[derive(Clone, Copy)]
pub(super) struct Spilled {
    /// The room that it takes in a pack.
    pub cost: u32,
    /// Its first byte in the spill.
    pub start: u64,
    /// Its size in the spill, which is a little more than its tokens.
    pub num_words: u32,
    pub num_tokens: u32,
    pub num_trained: u32,
}

/// The entries of the samples of `block`.
pub(super) fn read_table(spill: &OpenFile, block: &Block) -> Result<Vec<Spilled>> {
    let num_samples: u64 = block.rows().map(|(entry, ..)| u64::from(entry.num_samples)).sum();
    let mut start = block.payload.start.saturating_add(num_samples * 4 * WORD_BYTES);
    let table = spill.read_range(block.payload.start..start)?;
    let samples = table.as_chunks().0.as_chunks::<4>().0.iter().map(|words| {
        let [cost, num_words, num_tokens, num_trained] = words.map(u32::from_le_bytes);
        let sample = Spilled { cost, start, num_words, num_tokens, num_trained };
        start += u64::from(num_words) * WORD_BYTES;
        sample
    });
    let samples = samples.collect();
    if start == block.payload.end { Ok(samples) } else { Err(damaged(spill)) }
}

/// Replaces `sample` with the one of `num_words` at byte `start`. `words` is room to work in.
pub(super) fn read_sample(
    spill: &OpenFile,
    (start, num_words): (u64, u32),
    words: &mut Vec<u32>,
    sample: &mut Sample,
) -> Result<()> {
    words.resize(num_words as usize, 0);
    spill.read_into(start, bytemuck::cast_slice_mut(words))?;
    sample.clear();
    let mut decode = || {
        let (header, mut rest) = words.split_first_chunk::<2>()?;
        let [num_sequences, column_bytes] = header.map(u32::from_le);
        let mut end = 0;
        for &length in rest.split_off(..num_sequences as usize)? {
            end += u32::from_le(length) as usize;
            sample.ends.push(end);
        }
        let tokens = rest.split_off(..end)?.iter().map(|&word| u32::from_le(word));
        sample.ids.extend(tokens.clone().map(|word| word & !FLAG));
        sample.trained.extend(tokens.map(|word| word & FLAG != 0));
        if column_bytes > 0 {
            let text = bytemuck::cast_slice(rest).get(..column_bytes as usize)?;
            sample.columns = serde_json::from_slice(text).ok()?;
        }
        Some(())
    };
    decode().ok_or_else(|| damaged(spill))
}
