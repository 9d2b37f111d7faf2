//! The rows of another tensor, in any order.

use std::sync::Arc;

use trainio_core::{Error, Result};

use super::{Cast, Elements, Region, Tensor};
use crate::BLOCK_BYTES;
use crate::blob::Blob;

/// Unwanted rows of up to this size are read and thrown away, which costs less than another read.
const MAX_GAP_BYTES: u64 = 16 << 10;

struct Selected {
    source: Tensor,
    rows: Arc<[u64]>,
}

impl Tensor {
    /// These indexes of the first axis, as in `torch.index_select`. An index may occur any number
    /// of times.
    pub fn select_rows(&self, rows: Arc<[u64]>) -> Result<Self> {
        self.check_axis(0)?;
        if let Some(row) = rows.iter().find(|&&row| row >= self.shape[0]) {
            return Err(Error::bad_input(format!("{self} has no row {row}")));
        } else if rows.is_sorted_by(|a, b| a + 1 == *b) {
            return self.narrow(0, rows.first().copied().unwrap_or(0), rows.len() as u64);
        } else if let Some(cast) = self.kind::<Cast>() {
            return cast.of(cast.source.select_rows(rows)?);
        }
        let shape = [&[rows.len() as u64], &self.shape[1..]].concat();
        Self::new(self.dtype, &shape, Selected { source: self.clone(), rows })
    }
}

/// Rows that are consecutive in both the source and the output.
struct Run {
    from: u64,
    to: u64,
    len: u64,
}

/// The runs of `rows`, in the order of the source.
fn runs(rows: &[u64]) -> Vec<Run> {
    let (mut runs, mut to) = (Vec::new(), 0);
    for run in rows.chunk_by(|a, b| a + 1 == *b) {
        runs.push(Run { from: run[0], to, len: run.len() as u64 });
        to += run.len() as u64;
    }
    runs.sort_by_key(|run| run.from);
    runs
}

impl Elements for Selected {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let row_bytes = out.len() as u64 / region.sizes[0];
        let bytes = |start: u64, len: u64| {
            (start * row_bytes) as usize..((start + len) * row_bytes) as usize
        };
        let max_gap = if self.is_buffered() { 0 } else { MAX_GAP_BYTES / row_bytes };
        let max_rows = BLOCK_BYTES / row_bytes;
        let runs = runs(&self.rows[region.offsets[0] as usize..region.end(0) as usize]);
        let (mut rest, mut wanted, mut buffer) = (&runs[..], region.clone(), Vec::new());
        while let Some(first) = rest.first() {
            let (start, mut end, mut count) = (first.from, first.from + first.len, 1);
            while let Some(next) = rest.get(count)
                && next.from <= end + max_gap
                && end.max(next.from + next.len) - start <= max_rows
            {
                (end, count) = (end.max(next.from + next.len), count + 1);
            }
            (wanted.offsets[0], wanted.sizes[0]) = (start, end - start);
            if count == 1 {
                self.source.read(&wanted, &mut out[bytes(first.to, first.len)])?;
            } else {
                self.source.read_to(&wanted, &mut buffer)?;
                for Run { from, to, len } in &rest[..count] {
                    out[bytes(*to, *len)].copy_from_slice(&buffer[bytes(from - start, *len)]);
                }
            }
            rest = &rest[count..];
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs(found)
    }

    fn block_bytes(&self) -> u64 {
        self.source.elements.block_bytes()
    }

    fn is_computed(&self) -> bool {
        self.source.elements.is_computed()
    }

    fn is_buffered(&self) -> bool {
        self.source.elements.is_buffered()
    }
}
