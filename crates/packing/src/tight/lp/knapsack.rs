//! The pricing step of column generation: an unbounded knapsack that finds the most valuable pack
//! at given dual prices. It gives both the next pattern and a lower bound.
//!
//! If all samples together are worth W, and no pack can be worth more than K, then W / K packs are
//! needed (Farley's bound). That holds for any prices at all, and they are made integers before
//! anything is added up. So floating-point error can weaken the bound but never make it false.

use super::grid::Grid;

const NO_ROW: u32 = u32::MAX;
/// Prices are scaled so that no pack is worth more than this, which keeps every sum in an `i32`.
const MAX_VALUE: f64 = (1 << 30) as f64;

pub(super) struct Knapsack<'a> {
    grid: &'a Grid,
    /// The highest value that fits in each number of cells, using any number of samples of each
    /// row.
    values: Vec<i32>,
    /// For each number of cells, the row of one sample in the best solution, for backtracking.
    choices: Vec<u32>,
}

impl<'a> Knapsack<'a> {
    pub(super) fn new(grid: &'a Grid) -> Self {
        Self { grid, values: vec![0; grid.capacity + 1], choices: vec![NO_ROW; grid.capacity + 1] }
    }

    /// Solves for these prices of the rows, and gives the work done.
    pub(super) fn solve(&mut self, prices: &[f64]) -> usize {
        let Grid { rows, capacity } = self.grid;
        let per_cell = rows.iter().zip(prices).map(|(row, price)| price / row.cells as f64);
        let scale = MAX_VALUE / (*capacity as f64 * per_cell.fold(1e-9, f64::max));
        self.values.fill(0);
        self.choices.fill(NO_ROW);
        let mut work = capacity + rows.len();
        for (number, (row, price)) in (0..).zip(rows.iter().zip(prices)) {
            let value = (price * scale) as i32;
            // Skip a row if shorter rows reach the same value in the same space.
            if value > self.values[row.cells] {
                self.offer(number, row.cells, value);
                work += (capacity - row.cells) / row.cells.min(4);
            }
        }
        work
    }

    fn offer(&mut self, row: u32, cells: usize, value: i32) {
        // Each block depends only on the block before it, so the inner loop can be vectorised.
        for start in (cells..self.values.len()).step_by(cells) {
            let (before, after) = self.values[start - cells..].split_at_mut(cells);
            for ((without, best), choice) in
                before.iter().zip(after).zip(&mut self.choices[start..])
            {
                let with = without + value;
                let is_better = u32::from(with > *best).wrapping_neg();
                *choice = *choice & !is_better | row & is_better;
                *best = with.max(*best);
            }
        }
    }

    /// The rows of the most valuable pack among those that hold a sample of row `first`.
    pub(super) fn best_pack_with(&self, first: u32) -> impl Iterator<Item = u32> {
        let mut room = self.grid.capacity;
        std::iter::successors(Some(first), move |&row| {
            room -= self.grid.rows[row as usize].cells;
            Some(self.choices[room]).filter(|&next| next != NO_ROW)
        })
    }

    /// A lower bound on the number of packs for the unrounded lengths. Each sample gets the value
    /// of its length rounded down to whole cells. Since `values[a] + values[b] <= values[a + b]`,
    /// no pack is worth more than the last entry.
    pub(super) fn proven_bound(&self) -> u64 {
        let value = |cells: usize, count: u32| self.values[cells] as u64 * u64::from(count);
        let rows = self.grid.rows.iter();
        let total: u64 = rows
            .map(|row| {
                value(row.cells, row.num_exact) + value(row.cells - 1, row.demand - row.num_exact)
            })
            .sum();
        total.div_ceil(self.values[self.grid.capacity].max(1) as u64)
    }

    /// The same bound for the linear program itself, which tells when to stop solving it.
    pub(super) fn fractional_bound(&self) -> f64 {
        let rows = self.grid.rows.iter();
        let total: f64 =
            rows.map(|row| f64::from(self.values[row.cells]) * f64::from(row.demand)).sum();
        total / f64::from(self.values[self.grid.capacity].max(1))
    }
}
