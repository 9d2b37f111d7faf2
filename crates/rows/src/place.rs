//! Where a row is, in the terms that an editor uses.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use trainio_core::Result;
use trainio_store::Location;

use crate::limits::Sizes;
use crate::{InputFile, lines};

/// A file, and a line or row in it, counted from 1.
///
/// It shows as `file:line` or `file, row N`, or with both where rows share a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file.
    pub location: Location,
    /// The line on which the row starts, unless the file has no lines or could not be read again.
    pub line: Option<u64>,
    /// The number of the row in its file, if the line alone does not identify the row.
    pub row: Option<u64>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.location)?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))?;
        self.row.map_or(Ok(()), |row| write!(f, ", row {row}"))
    }
}

/// For a file and a byte offset at which a part starts, the number of lines before it.
pub(crate) type LineCounts = Arc<Mutex<BTreeMap<(usize, u64), u64>>>;

/// What all batches of one part share.
pub(crate) struct PartInfo {
    pub location: Location,
    pub stored: InputFile,
    pub file: usize,
    pub offset: u64,
    pub line_counts: LineCounts,
    pub sizes: Sizes,
}

impl PartInfo {
    /// The place that lies `num_lines` lines into the part.
    pub(crate) fn place(&self, num_lines: u64) -> Place {
        let line = self.num_lines_before().ok().map(|before| before + num_lines + 1);
        Place { location: self.location.clone(), line, row: None }
    }

    /// The number of lines before the part. They are counted on demand, starting from the nearest
    /// earlier part whose count is known.
    fn num_lines_before(&self) -> Result<u64> {
        const BLOCK_BYTES: u64 = 1 << 20;
        if self.offset == 0 {
            return Ok(0);
        }
        let mut counts = self.line_counts.lock().unwrap_or_else(PoisonError::into_inner);
        let nearest = counts.range((self.file, 0)..=(self.file, self.offset)).next_back();
        let (mut at, mut count) = nearest.map_or((0, 0), |(&(_, at), &count)| (at, count));
        if at < self.offset {
            let source = self.stored.reopen()?;
            let mut ends_in_return = false;
            while at < self.offset {
                let block = source.read_range(at..self.offset.min(at + BLOCK_BYTES))?;
                count += lines::count_ends(&block) - u64::from(ends_in_return && block[0] == b'\n');
                ends_in_return = block.ends_with(b"\r");
                at += block.len() as u64;
            }
            counts.insert((self.file, at), count);
        }
        Ok(count)
    }
}
