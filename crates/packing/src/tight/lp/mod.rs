//! Packs and a lower bound from a linear program. This helps when few samples fit in a pack, where
//! greedy algorithms do badly.

mod factors;
mod grid;
mod knapsack;
mod simplex;

use std::iter;

use trainio_core::{Progress, Result};

use self::factors::Entry;
use self::grid::Grid;
use super::layout::Layout;
use super::stock::Stock;

/// An amount this close below a whole number counts as that number.
const ROUNDING: f64 = 1e-3;

/// The solved linear programming relaxation of packing a stock.
pub(super) struct Relaxation {
    grid: Grid,
    solution: simplex::Solution,
    pack_size: u32,
}

impl Relaxation {
    /// Solves it as far as `max_work` allows. A unit of work is about one multiplication.
    pub(super) fn solve(
        stock: &Stock,
        pack_size: u32,
        max_work: usize,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let grid = Grid::new(stock, pack_size);
        let solution = simplex::solve(&grid, max_work, progress)?;
        Ok(Self { grid, solution, pack_size })
    }

    /// A proven lower bound on the number of packs that the stock needs.
    pub(super) fn bound(&self) -> u64 {
        self.solution.proven_bound
    }

    pub(super) fn work(&self) -> usize {
        self.solution.work
    }

    /// Rounds the solution, and moves the resulting packs from `stock` to `layout`. Each pattern's
    /// amount is rounded down, or up if its fraction is large and its samples are still needed. At
    /// least one pack is always moved. The remaining stock is a smaller problem of the same kind.
    pub(super) fn round(self, stock: &mut Stock, layout: &mut Layout) {
        let mut demands: Vec<f64> = self.grid.rows.iter().map(|row| row.demand.into()).collect();
        let num_before = layout.num_packs();
        let mut fractions = Vec::new();
        for (pattern, amount) in &self.solution.patterns {
            let whole = (amount + ROUNDING) as u32;
            self.take(pattern, whole, stock, layout);
            pattern
                .iter()
                .for_each(|&(row, count)| demands[row as usize] -= count * f64::from(whole));
            fractions.push((amount - f64::from(whole), pattern));
        }
        fractions.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (fraction, pattern) in fractions {
            let is_needed = pattern.iter().all(|&(row, count)| demands[row as usize] >= count);
            if layout.num_packs() == num_before || (is_needed && fraction > 0.6) {
                self.take(pattern, 1, stock, layout);
                pattern.iter().for_each(|&(row, count)| demands[row as usize] -= count);
            }
        }
    }

    /// Makes up to `num_packs` packs of one pattern. Each position in the pattern gets the longest
    /// sample that leaves room for the later positions, which can only make the remaining samples
    /// easier to pack.
    fn take(&self, pattern: &[Entry], mut num_packs: u32, stock: &mut Stock, layout: &mut Layout) {
        let mut places: Vec<u32> = Vec::new();
        for &(row, count) in pattern {
            places.extend(iter::repeat_n(self.grid.rows[row as usize].longest, count as usize));
        }
        places.sort_unstable_by(|a, b| b.cmp(a));
        let mut classes = Vec::new();
        while num_packs > 0 {
            let mut room = self.pack_size - places.iter().sum::<u32>();
            let mut places = places.iter();
            loop {
                room += places.next().unwrap_or(&0);
                if let Some(class) = stock.longest_within(room) {
                    stock.take(class, 1);
                    classes.push(class);
                    room -= stock.size(class);
                } else if places.len() == 0 {
                    break;
                }
            }
            if classes.is_empty() {
                return;
            }
            let repeats = stock.repeat(&classes, num_packs);
            layout.push(classes.drain(..), repeats);
            num_packs -= repeats;
        }
    }
}
