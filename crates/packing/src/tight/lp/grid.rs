//! Quantises lengths for the linear program. The unit is a *cell*, and a pack has at most a few
//! thousand cells.
//!
//! Normally a cell is one token. Where that would make the program too large, lengths are rounded
//! up to make patterns and down to prove bounds, so both stay valid.

use crate::tight::stock::Stock;

const MAX_CELLS: u32 = 8192;
const MAX_ROWS: usize = 1024;

/// One row (constraint) of the linear program: the samples whose lengths round up to the same
/// number of cells.
pub(super) struct Row {
    pub cells: usize,
    pub demand: u32,
    /// The longest of their lengths.
    pub longest: u32,
    /// How many of them were not rounded.
    pub num_exact: u32,
}

pub(super) struct Grid {
    /// The cells in a pack.
    pub capacity: usize,
    /// The rows, in ascending order of length.
    pub rows: Vec<Row>,
}

impl Grid {
    pub(super) fn new(stock: &Stock, pack_size: u32) -> Self {
        let mut cell_size = pack_size.div_ceil(MAX_CELLS);
        loop {
            let grid = Self::with_capacity(stock, pack_size, pack_size / cell_size);
            if grid.rows.len() <= MAX_ROWS {
                return grid;
            }
            cell_size += cell_size.div_ceil(4);
        }
    }

    fn with_capacity(stock: &Stock, pack_size: u32, capacity: u32) -> Self {
        let mut rows: Vec<Row> = Vec::new();
        for (&size, &count) in stock.sizes().iter().zip(stock.counts()).filter(|(_, n)| **n > 0) {
            let scaled = u64::from(size) * u64::from(capacity);
            let cells = scaled.div_ceil(pack_size.into()) as usize;
            let num_exact = if scaled.is_multiple_of(pack_size.into()) { count } else { 0 };
            let earlier = rows.pop_if(|row| row.cells == cells).map_or(0, |row| row.demand);
            rows.push(Row { cells, demand: earlier + count, longest: size, num_exact });
        }
        Self { capacity: capacity as usize, rows }
    }
}
