//! The LU factorisation of a sparse square matrix whose columns are replaced one at a time.
//!
//! A pattern has few lengths, so the factors stay nearly as sparse as the basis. A solve then costs
//! a few operations per row, where a dense inverse would be quadratic in the number of rows.

use std::ops::Range;

/// An index and the value there.
pub(super) type Entry = (u32, f64);

/// Smaller values are rounding noise.
const NEGLIGIBLE: f64 = 1e-11;
/// A pivot must be at least this fraction of the largest entry in its column, which bounds the
/// growth of rounding error.
const PIVOT_THRESHOLD: f64 = 0.1;

/// One pivot, with the other entries of its row (in U) or column (in a replacement).
struct Step {
    row: usize,
    column: usize,
    inverse: f64,
    others: Range<usize>,
}

#[derive(Default)]
pub(super) struct Factors {
    /// L, as the row operations (target, source, multiple).
    eliminations: Vec<(u32, u32, f64)>,
    upper: Vec<Step>,
    replacements: Vec<Step>,
    entries: Vec<Entry>,
    /// The submatrix that is not yet eliminated, by row, and the row indices in each of its
    /// columns. They are fields so that their allocations are reused.
    rows: Vec<Vec<Entry>>,
    columns: Vec<Vec<u32>>,
}

impl Factors {
    /// Factorises the matrix with these columns. Returns the work done, or `None` if it is
    /// singular.
    pub(super) fn factorise<'a>(
        &mut self,
        columns: impl ExactSizeIterator<Item = &'a [Entry]>,
    ) -> Option<usize> {
        let size = columns.len();
        self.load(columns);
        // Columns are bucketed by their number of entries. When that number changes, the column is
        // pushed to its new bucket, and the stale entry is skipped later.
        let mut by_count: [Vec<u32>; 16] = Default::default();
        let bucket = |rows: &Vec<u32>| rows.len().min(15);
        for (column, rows) in self.columns.iter().enumerate() {
            by_count[bucket(rows)].push(column as u32);
        }
        let mut work = 0;
        while self.upper.len() < size {
            let mut buckets = by_count.iter_mut().enumerate().skip(1);
            let (count, column) = buckets.find_map(|(count, filed)| Some((count, filed.pop()?)))?;
            if bucket(&self.columns[column as usize]) == count {
                let start = self.entries.len();
                work += self.eliminate(column)?;
                for &(changed, _) in &self.entries[start..] {
                    by_count[bucket(&self.columns[changed as usize])].push(changed);
                }
            }
        }
        Some(work)
    }

    fn load<'a>(&mut self, columns: impl ExactSizeIterator<Item = &'a [Entry]>) {
        self.eliminations.clear();
        self.upper.clear();
        self.replacements.clear();
        self.entries.clear();
        self.rows.resize(columns.len(), Vec::new());
        self.rows.iter_mut().for_each(Vec::clear);
        self.columns.resize(columns.len(), Vec::new());
        for (column, entries) in columns.enumerate() {
            self.columns[column].clear();
            for &(row, value) in entries {
                self.rows[row as usize].push((column as u32, value));
                self.columns[column].push(row);
            }
        }
    }

    /// Eliminates `column`. The pivot is in the sparsest row that passes [`PIVOT_THRESHOLD`].
    fn eliminate(&mut self, column: u32) -> Option<usize> {
        let Self { rows, columns, entries, eliminations, .. } = self;
        let first = eliminations.len();
        for row in columns[column as usize].drain(..) {
            let place = rows[row as usize].iter().position(|entry| entry.0 == column)?;
            eliminations.push((row, row, rows[row as usize].swap_remove(place).1));
        }
        let largest = eliminations[first..].iter().map(|entry| entry.2.abs()).fold(0.0, f64::max);
        let smallest = (largest * PIVOT_THRESHOLD).max(NEGLIGIBLE);
        let safe = (first..eliminations.len()).filter(|&at| eliminations[at].2.abs() >= smallest);
        let chosen = safe.min_by_key(|&at| rows[eliminations[at].0 as usize].len())?;
        let (pivot_row, _, pivot) = eliminations.swap_remove(chosen);

        let start = entries.len();
        entries.append(&mut rows[pivot_row as usize]);
        let mut work = 1;
        for &(other, _) in &entries[start..] {
            work += columns[other as usize].len();
            columns[other as usize].retain(|&row| row != pivot_row);
        }
        for (target, source, multiple) in &mut eliminations[first..] {
            (*source, *multiple) = (pivot_row, *multiple / pivot);
            let row = &mut rows[*target as usize];
            for &(other, value) in &entries[start..] {
                work += 1 + row.len() / 4;
                if let Some(entry) = row.iter_mut().find(|entry| entry.0 == other) {
                    entry.1 -= *multiple * value;
                } else {
                    row.push((other, -*multiple * value));
                    columns[other as usize].push(*target);
                }
            }
        }
        let (row, column, others) = (pivot_row as usize, column as usize, start..entries.len());
        self.upper.push(Step { row, column, inverse: 1.0 / pivot, others });
        Some(work)
    }

    /// Replaces `column` by the one for which [`Self::solve`] gave `solved`.
    pub(super) fn replace(&mut self, column: usize, solved: &[f64]) {
        let start = self.entries.len();
        self.entries.resize(start + solved.len(), (0, 0.0));
        let mut end = start;
        for (index, &value) in solved.iter().enumerate() {
            self.entries[end] = (index as u32, value);
            end += usize::from(value.abs() > NEGLIGIBLE && index != column);
        }
        self.entries.truncate(end);
        let inverse = 1.0 / solved[column];
        self.replacements.push(Step { row: column, column, inverse, others: start..end });
    }

    /// The most work that one solve takes.
    pub(super) fn work_per_solve(&self) -> usize {
        self.eliminations.len() + self.entries.len() + 4 * self.upper.len()
    }

    /// Solves `matrix * solution = target`. `target` is overwritten.
    pub(super) fn solve(&self, target: &mut [f64], solution: &mut [f64]) {
        for &(row, source, multiple) in &self.eliminations {
            target[row as usize] -= multiple * target[source as usize];
        }
        for step in self.upper.iter().rev() {
            solution[step.column] =
                (target[step.row] - dot(self.others(step), solution)) * step.inverse;
        }
        for step in &self.replacements {
            solution[step.column] *= step.inverse;
            subtract(self.others(step), solution[step.column], solution);
        }
    }

    /// Solves `transpose(matrix) * prices = costs`. `costs` is overwritten.
    pub(super) fn solve_transposed(&self, costs: &mut [f64], prices: &mut [f64]) {
        for step in self.replacements.iter().rev() {
            costs[step.column] =
                (costs[step.column] - dot(self.others(step), costs)) * step.inverse;
        }
        for step in &self.upper {
            prices[step.row] = costs[step.column] * step.inverse;
            subtract(self.others(step), prices[step.row], costs);
        }
        for &(row, source, multiple) in self.eliminations.iter().rev() {
            prices[source as usize] -= multiple * prices[row as usize];
        }
    }

    fn others(&self, step: &Step) -> &[Entry] {
        &self.entries[step.others.clone()]
    }
}

#[inline]
pub(super) fn dot(sparse: &[Entry], dense: &[f64]) -> f64 {
    sparse.iter().map(|&(index, value)| value * dense[index as usize]).sum()
}

#[inline]
fn subtract(sparse: &[Entry], multiple: f64, dense: &mut [f64]) {
    if multiple != 0.0 {
        for &(index, value) in sparse {
            dense[index as usize] -= multiple * value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_solves_hold_after_fill_in_and_a_replacement() {
        let columns = [[(0, 1.0), (1, 1.0)], [(1, 2.0), (2, 1.0)], [(0, 1.0), (2, 3.0)]];
        let mut factors = Factors::default();
        factors.factorise(columns.iter().map(|column| &column[..])).unwrap();
        let is_near = |a: [f64; 3], b: [f64; 3]| (0..3).all(|at| (a[at] - b[at]).abs() < 1e-12);
        let mut found = [0.0; 3];
        factors.solve(&mut [4.0, 5.0, 11.0], &mut found);
        assert!(is_near(found, [1.0, 2.0, 3.0]));
        factors.replace(1, &found);
        factors.solve(&mut [6.0, 6.0, 14.0], &mut found);
        assert!(is_near(found, [1.0, 1.0, 1.0]));
        factors.solve_transposed(&mut [3.0, 47.0, 10.0], &mut found);
        assert!(is_near(found, [1.0, 2.0, 3.0]));
    }

    #[test]
    fn singular_columns_are_refused() {
        let columns = [[(0, 1.0), (1, 2.0)], [(0, 2.0), (1, 4.0)]];
        assert!(Factors::default().factorise(columns.iter().map(|column| &column[..])).is_none());
    }
}
