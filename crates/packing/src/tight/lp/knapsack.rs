//! The most valuable pack at given prices, which is both the next pattern and a proof.
//!
//! If all samples together are worth W, and no pack can be worth more than K, then W / K packs are
//! needed (Farley's bound). That holds for any prices at all, and they are made integers before
//! anything is added up. So floating-point error can weaken the bound but never make it false.

use super::grid::Grid;

const NO_ROW: u32 = u32::MAX;
/// Prices are scaled so that no pack is worth more than this, which keeps every sum in an `i32`.
const MAX_WORTH: f64 = (1 << 30) as f64;

pub(super) struct Knapsack<'a> {
    grid: &'a Grid,
    /// The most that each number of cells can be worth, with any number of samples of each row.
    worths: Vec<i32>,
    /// The row of one of the samples that reach that worth.
    choices: Vec<u32>,
}

impl<'a> Knapsack<'a> {
    pub fn new(grid: &'a Grid) -> Self {
        Self { grid, worths: vec![0; grid.capacity + 1], choices: vec![NO_ROW; grid.capacity + 1] }
    }

    /// Solves for these prices of the rows, and gives the work done.
    pub fn solve(&mut self, prices: &[f64]) -> usize {
        let Grid { rows, capacity } = self.grid;
        let per_cell = rows.iter().zip(prices).map(|(row, price)| price / row.cells as f64);
        let scale = MAX_WORTH / (*capacity as f64 * per_cell.fold(1e-9, f64::max));
        self.worths.fill(0);
        self.choices.fill(NO_ROW);
        let mut work = capacity + rows.len();
        for (number, (row, price)) in (0..).zip(rows.iter().zip(prices)) {
            let worth = (price * scale) as i32;
            // Otherwise shorter rows do as well in the same space.
            if worth > self.worths[row.cells] {
                self.offer(number, row.cells, worth);
                work += (capacity - row.cells) / row.cells.min(4);
            }
        }
        work
    }

    fn offer(&mut self, row: u32, cells: usize, worth: i32) {
        // Each block depends only on the block before it, so the inner loop runs on vectors.
        for start in (cells..self.worths.len()).step_by(cells) {
            let (before, after) = self.worths[start - cells..].split_at_mut(cells);
            for ((without, best), choice) in
                before.iter().zip(after).zip(&mut self.choices[start..])
            {
                let with = without + worth;
                let is_better = u32::from(with > *best).wrapping_neg();
                *choice = *choice & !is_better | row & is_better;
                *best = with.max(*best);
            }
        }
    }

    /// The rows of the most valuable pack among those that hold a sample of row `first`.
    pub fn best_pack_with(&self, first: u32) -> impl Iterator<Item = u32> {
        let mut room = self.grid.capacity;
        std::iter::successors(Some(first), move |&row| {
            room -= self.grid.rows[row as usize].cells;
            Some(self.choices[room]).filter(|&next| next != NO_ROW)
        })
    }

    /// The packs that the real lengths need. Each sample is valued at the worth of the cells that
    /// it wholly covers; as `worths[a] + worths[b] <= worths[a + b]`, no pack beats the last entry.
    pub fn proven_bound(&self) -> u64 {
        let worth = |cells: usize, count: u32| self.worths[cells] as u64 * u64::from(count);
        let rows = self.grid.rows.iter();
        let total: u64 = rows
            .map(|row| {
                worth(row.cells, row.num_exact) + worth(row.cells - 1, row.demand - row.num_exact)
            })
            .sum();
        total.div_ceil(self.worths[self.grid.capacity].max(1) as u64)
    }

    /// The same bound for the linear program itself, which tells when to stop solving it.
    pub fn fractional_bound(&self) -> f64 {
        let rows = self.grid.rows.iter();
        let total: f64 =
            rows.map(|row| f64::from(self.worths[row.cells]) * f64::from(row.demand)).sum();
        total / f64::from(self.worths[self.grid.capacity].max(1))
    }
}
