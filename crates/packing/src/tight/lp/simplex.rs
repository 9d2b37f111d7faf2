//! Gilmore and Gomory's linear program: how often to use each pattern, if fractions were allowed.
//!
//! The revised simplex method solves it by column generation: a knapsack makes patterns on demand.
//! Every intermediate basis covers all samples, so if the work budget runs out, the answer is still
//! feasible. Only the basic operations of IEEE arithmetic are used, in a fixed order, so all
//! platforms give the same result.

use trainio_core::{Progress, Result};
use trainio_shuffle::StableRandom;

use super::factors::{Entry, Factors, dot};
use super::grid::Grid;
use super::knapsack::Knapsack;

const PIVOTS_PER_FACTORISATION: usize = 32;
const PIVOTS_PER_KNAPSACK: usize = 16;
/// A smaller gain or pivot could be rounding error.
const TOLERANCE: f64 = 1e-7;
/// Solving stops once the objective is within this many packs of the optimum.
const CLOSE_ENOUGH: f64 = 0.02;

pub(super) struct Solution {
    /// Patterns, as the number of samples from each row, and how often each is used.
    pub patterns: Vec<(Vec<Entry>, f64)>,
    pub proven_bound: u64,
    pub work: usize,
}

/// A column is either a pattern, which costs one pack, or a *dual cut*, which costs nothing and
/// gives a position meant for one row to a sample of the next shorter row. Dual cuts keep the
/// prices ordered by length, which saves most of the pivots.
struct Column {
    entries: Vec<Entry>,
    cost: f64,
}

pub(super) fn solve(grid: &Grid, max_work: usize, progress: &dyn Progress) -> Result<Solution> {
    let mut simplex = Simplex::new(grid);
    let mut knapsack = Knapsack::new(grid);
    let mut candidates = Candidates::default();
    let num_cells: f64 = grid.rows.iter().map(|row| row.cells as f64 * f64::from(row.demand)).sum();
    let (mut floor, mut proven_bound) = (num_cells / grid.capacity as f64, 0);
    'solving: while simplex.work < max_work && simplex.refresh().is_some() {
        progress.advance(0)?;
        for _ in 0..PIVOTS_PER_FACTORISATION / PIVOTS_PER_KNAPSACK {
            simplex.work += knapsack.solve(&simplex.prices);
            proven_bound = proven_bound.max(knapsack.proven_bound());
            floor = floor.max(knapsack.fractional_bound());
            if simplex.num_packs() < floor + CLOSE_ENOUGH {
                break 'solving;
            }
            candidates.renew(&knapsack, &simplex.prices);
            for num_pivots in 0..PIVOTS_PER_KNAPSACK {
                simplex.work += 2 * candidates.entries.len();
                match candidates.best(&simplex.prices).and_then(|column| simplex.pivot(column)) {
                    Some(()) => {}
                    None if num_pivots == 0 => break 'solving,
                    None => break,
                }
            }
        }
    }
    let used = simplex.basis.into_iter().zip(simplex.amounts);
    let patterns = used.filter(|(column, _)| column.cost > 0.0);
    let patterns = patterns.map(|(column, amount)| (column.entries, amount)).collect();
    Ok(Solution { patterns, proven_bound, work: simplex.work })
}

struct Simplex {
    demands: Vec<f64>,
    basis: Vec<Column>,
    /// How often each column of the basis is used.
    amounts: Vec<f64>,
    /// The dual prices: what one more sample of each row would cost.
    prices: Vec<f64>,
    factors: Factors,
    scratch: Vec<f64>,
    direction: Vec<f64>,
    work: usize,
}

impl Simplex {
    fn new(grid: &Grid) -> Self {
        // Perturbing the demands avoids degenerate ties, on which the simplex method could cycle.
        let mut random = StableRandom::new(0);
        let mut jitter = || (1000 + random.below(1000)) as f64 * 1e-9;
        let demands: Vec<f64> =
            grid.rows.iter().map(|row| f64::from(row.demand) + jitter()).collect();
        let (basis, amounts) = greedy_basis(grid, demands.clone());
        let [prices, scratch, direction] = [(); 3].map(|()| vec![0.0; demands.len()]);
        let (factors, work) = (Factors::default(), 100 * demands.len());
        Self { demands, basis, amounts, prices, factors, scratch, direction, work }
    }

    fn num_packs(&self) -> f64 {
        self.basis.iter().zip(&self.amounts).map(|(column, amount)| column.cost * amount).sum()
    }

    /// Factorises the basis again and recomputes the amounts and prices, which removes the rounding
    /// error that pivots have accumulated.
    fn refresh(&mut self) -> Option<()> {
        let work = self.factors.factorise(self.basis.iter().map(|column| &column.entries[..]))?;
        self.work += 8 * work + 50 * self.basis.len();
        self.scratch.copy_from_slice(&self.demands);
        self.factors.solve(&mut self.scratch, &mut self.amounts);
        self.update_prices();
        Some(())
    }

    fn update_prices(&mut self) {
        for (cost, column) in self.scratch.iter_mut().zip(&self.basis) {
            *cost = column.cost;
        }
        self.factors.solve_transposed(&mut self.scratch, &mut self.prices);
    }

    /// Brings `entering` into the basis. The ratio test picks the column that leaves: the first
    /// whose amount falls to 0 as that of `entering` grows.
    fn pivot(&mut self, entering: Column) -> Option<()> {
        self.work += 2 * self.factors.work_per_solve() + 8 * self.basis.len();
        self.scratch.fill(0.0);
        for &(row, count) in &entering.entries {
            self.scratch[row as usize] = count;
        }
        self.factors.solve(&mut self.scratch, &mut self.direction);
        let (mut leaving, mut step) = (None, f64::MAX);
        for (place, (&amount, &rate)) in self.amounts.iter().zip(&self.direction).enumerate() {
            // The added 1e-9 breaks near ties in favour of the larger pivot, which is more stable.
            let allowed = amount.max(0.0) + 1e-9;
            if allowed < step * rate && rate > TOLERANCE {
                (leaving, step) = (Some(place), allowed / rate);
            }
        }
        let leaving = leaving?;
        let step = self.amounts[leaving].max(0.0) / self.direction[leaving];
        for (amount, rate) in self.amounts.iter_mut().zip(&self.direction) {
            *amount -= step * rate;
        }
        self.amounts[leaving] = step;
        self.basis[leaving] = entering;
        self.factors.replace(leaving, &self.direction);
        self.update_prices();
        Some(())
    }
}

/// The initial basis, from first-fit decreasing with fractional amounts. Each pattern exhausts the
/// demand of one row, so the basis is triangular.
fn greedy_basis(grid: &Grid, mut demands: Vec<f64>) -> (Vec<Column>, Vec<f64>) {
    let mut open: Vec<usize> = (0..demands.len()).collect();
    let (mut basis, mut amounts) = (Vec::new(), Vec::new());
    while !open.is_empty() {
        let (mut entries, mut room) = (Vec::new(), grid.capacity);
        let (mut amount, mut used_up) = (f64::MAX, 0);
        while let Some(at) =
            open.partition_point(|&row| grid.rows[row].cells <= room).checked_sub(1)
        {
            let (row, cells) = (open[at], grid.rows[open[at]].cells);
            let count = (room / cells) as f64;
            room %= cells;
            entries.push((row as u32, count));
            if demands[row] / count < amount {
                (amount, used_up) = (demands[row] / count, at);
            }
        }
        for &(row, count) in &entries {
            demands[row as usize] -= amount * count;
        }
        open.remove(used_up);
        basis.push(Column { entries, cost: 1.0 });
        amounts.push(amount);
    }
    (basis, amounts)
}

/// The patterns that were worth more than they cost when the knapsack was last solved.
#[derive(Default)]
struct Candidates {
    entries: Vec<Entry>,
    ends: Vec<usize>,
}

impl Candidates {
    fn renew(&mut self, knapsack: &Knapsack, prices: &[f64]) {
        self.entries.clear();
        self.ends.clear();
        for first in 0..prices.len() as u32 {
            let start = self.entries.len();
            for row in knapsack.best_pack_with(first) {
                match self.entries[start..].iter_mut().find(|entry| entry.0 == row) {
                    Some(entry) => entry.1 += 1.0,
                    None => self.entries.push((row, 1.0)),
                }
            }
            if dot(&self.entries[start..], prices) > 1.0 + TOLERANCE {
                self.ends.push(self.entries.len());
            } else {
                self.entries.truncate(start);
            }
        }
    }

    /// The pattern or dual cut with the most negative reduced cost at these prices, if there is
    /// one.
    fn best(&self, prices: &[f64]) -> Option<Column> {
        let (mut best_gain, mut pattern, mut start) = (TOLERANCE, None, 0);
        for &end in &self.ends {
            let gain = dot(&self.entries[start..end], prices) - 1.0;
            if gain > best_gain {
                (best_gain, pattern) = (gain, Some(start..end));
            }
            start = end;
        }
        let (mut dual_cut, mut price_below) = (None, 0.0);
        for (row, &price) in (0u32..).zip(prices) {
            if price_below - price > best_gain {
                (best_gain, dual_cut) = (price_below - price, Some(row));
            }
            price_below = price;
        }
        if let Some(row) = dual_cut {
            let below = row.checked_sub(1).map(|below| (below, 1.0));
            return Some(Column {
                entries: below.into_iter().chain([(row, -1.0)]).collect(),
                cost: 0.0,
            });
        }
        Some(Column { entries: self.entries[pattern?].to_vec(), cost: 1.0 })
    }
}
