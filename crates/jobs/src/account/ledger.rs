//! What became of each row, on disk.
//!
//! A ledger has one block for each batch of rows, and `docs/formats.md` lists its parts. Blocks do
//! not depend on each other, so the ledgers of shards are joined by copying.

use std::ops::Range;

use trainio_core::{Error, Result};
use trainio_rows::BatchPosition;
use trainio_store::{Fingerprint, OpenFile, Staged};
use trainio_token_files::packed::FileLine;

use super::Reject;

const ENTRY_BYTES: usize = 32;

/// One row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    /// The hash of its content, if it can be a duplicate.
    pub hash: Option<Fingerprint>,
    /// Its line. When it is written this counts from the start of its part, and when it is read,
    /// from the start of its file.
    pub line: u64,
    /// The samples or documents that it gave.
    pub num_samples: u32,
    pub is_valid: bool,
}

/// The rows of one batch.
#[derive(Default)]
pub(crate) struct Rows {
    pub entries: Vec<Entry>,
    /// Each reject with the index of its entry, in order.
    rejects: Vec<(usize, Reject)>,
}

impl Rows {
    pub(crate) fn push(&mut self, entry: Entry, reject: Option<Reject>) {
        self.rejects.extend(reject.map(|reject| (self.entries.len(), reject)));
        self.entries.push(entry);
    }

    /// Writes the block, with the job's own `payload` at its end.
    pub(crate) fn write(
        &self,
        at: BatchPosition,
        payload: &[&[u8]],
        to: &mut Staged,
    ) -> Result<()> {
        let rejects = serde_json::json!(self.rejects).to_string();
        let payload_bytes = payload.iter().map(|part| part.len()).sum();
        let sizes = [self.entries.len(), rejects.len(), payload_bytes, at.file].map(|it| it as u64);
        let header = sizes.into_iter().chain([at.part_start, at.num_lines]);
        let mut bytes = Vec::with_capacity(48 + ENTRY_BYTES * self.entries.len() + rejects.len());
        bytes.extend(header.flat_map(u64::to_le_bytes));
        for Entry { hash, line, num_samples, is_valid } in &self.entries {
            bytes.extend(hash.map_or(0, |hash| hash.0).to_le_bytes());
            bytes.extend(line.to_le_bytes());
            bytes.extend((u64::from(*num_samples) | u64::from(*is_valid) << 32).to_le_bytes());
        }
        bytes.extend(rejects.as_bytes());
        [&bytes[..]].iter().chain(payload).try_for_each(|part| to.append(part))
    }
}

/// A block as it is read.
pub(crate) struct Block {
    pub file: usize,
    rows: Rows,
    /// Where its payload lies in the ledger.
    pub payload: Range<u64>,
}

impl Block {
    /// Each row, where it is, and why it was left out or cut.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&Entry, FileLine, Option<&Reject>)> {
        let mut rejects = self.rows.rejects.iter().peekable();
        self.rows.entries.iter().enumerate().map(move |(index, entry)| {
            let reject = rejects.next_if(|(at, _)| *at == index).map(|(_, reject)| reject);
            (entry, FileLine::new(self.file, entry.line), reject)
        })
    }
}

/// Gives `each` the blocks of `ledger` from byte `offset` on.
pub(crate) fn for_each_block(
    ledger: &OpenFile,
    mut offset: u64,
    mut each: impl FnMut(Block) -> Result<()>,
) -> Result<()> {
    let (mut part, mut lines) = (None, 0..0_u64);
    while offset < ledger.num_bytes() {
        let mut take = |num_bytes: u64| {
            let start = offset;
            offset = offset.saturating_add(num_bytes);
            if offset <= ledger.num_bytes() { Ok(start..offset) } else { Err(damaged(ledger)) }
        };
        let mut header = [[0; 8]; 6];
        ledger.read_into(take(48)?.start, header.as_flattened_mut())?;
        let [num_rows, reject_bytes, payload_bytes, file, part_start, num_lines] =
            header.map(u64::from_le_bytes);
        // A part counts its lines from its own start, which is where the part before it ended.
        if part != Some((file, part_start)) {
            let is_same_file = part.is_some_and(|(before, _)| before == file);
            lines.start = if is_same_file { lines.end } else { 0 };
            (part, lines.end) = (Some((file, part_start)), lines.start);
        }
        lines.end = lines.end.max(lines.start.saturating_add(num_lines));

        let entries = ledger.read_range(take(num_rows.saturating_mul(ENTRY_BYTES as u64))?)?;
        let entries = entries.as_chunks().0.as_chunks::<4>().0.iter().map(|words| {
            let [low, high, line, samples] = words.map(u64::from_le_bytes);
            Entry {
                hash: Some(Fingerprint(u128::from(high) << 64 | u128::from(low)))
                    .filter(|it| it.0 != 0),
                line: lines.start.saturating_add(line),
                num_samples: samples as u32,
                is_valid: samples >> 32 != 0,
            }
        });
        let rejects = serde_json::from_slice(&ledger.read_range(take(reject_bytes)?)?);
        let rows =
            Rows { entries: entries.collect(), rejects: rejects.map_err(|_| damaged(ledger))? };
        each(Block { file: file as usize, rows, payload: take(payload_bytes)? })?;
    }
    Ok(())
}

pub(crate) fn damaged(ledger: &OpenFile) -> Error {
    Error::bad_input("the job's list of rows is damaged").at(ledger.location())
}
