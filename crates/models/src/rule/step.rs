//! The invertible steps of a rule, and running them in either direction.

use std::collections::HashMap;
use std::sync::Arc;

use trainio_checkpoint::{Dtype, Tensor};
use trainio_core::Result;

/// A step from a tensor's Hugging Face form towards Megatron's.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Transpose,
    /// Reorders the rows by each of these in turn.
    Reorder(Vec<Interleave>),
    /// Adds a number to every value. A zero-centred norm stores its gain minus 1.
    Add(i8),
}

/// Deals consecutive runs of rows out into groups. With two groups, `q0 q1 k0 k1 v0 v1` becomes
/// `q0 k0 v0 q1 k1 v1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Interleave {
    /// The number of rows that one group takes from each run.
    sizes: Vec<u64>,
    num_groups: u64,
    /// The first row that it moves.
    start: u64,
    /// How often it is done, and how many rows apart.
    repeats: (u64, u64),
    is_undone: bool,
}

impl Interleave {
    pub(crate) fn new(sizes: &[u64], num_groups: u64) -> Self {
        Self { sizes: sizes.into(), num_groups, start: 0, repeats: (1, 0), is_undone: false }
    }

    /// Puts the channels that RoPE rotates together side by side, from half of `width` apart:
    /// `0 1 2 3` becomes `0 2 1 3`. If queries and keys get the same order, their products stay.
    pub(crate) fn rotary_pairs(width: u64) -> Self {
        Self::new(&[1, 1], width / 2)
    }

    /// The opposite order, which collects each run from all groups.
    pub(crate) fn undone(self) -> Self {
        Self { is_undone: !self.is_undone, ..self }
    }

    pub(crate) fn starting_at(self, start: u64) -> Self {
        Self { start, ..self }
    }

    /// The same order in each of `num_heads` heads of `width` rows.
    pub(crate) fn in_each_head(self, num_heads: u64, width: u64) -> Self {
        Self { repeats: (num_heads, width), ..self }
    }

    fn apply(&self, rows: &mut [u64]) {
        let (group_size, (count, stride)) = (self.sizes.iter().sum::<u64>(), self.repeats);
        for start in (0..count).map(|it| self.start + it * stride) {
            let span = &mut rows[start as usize..][..(group_size * self.num_groups) as usize];
            let (old, mut offset) = (span.to_vec(), 0);
            for &size in &self.sizes {
                for group in 0..self.num_groups {
                    let apart = (offset * self.num_groups + group * size) as usize;
                    let dealt = (group * group_size + offset) as usize;
                    let (from, to) = if self.is_undone { (dealt, apart) } else { (apart, dealt) };
                    span[to..][..size as usize].copy_from_slice(&old[from..][..size as usize]);
                }
                offset += size;
            }
        }
    }
}

/// Runs steps. Thousands of experts have the same order of rows, so they share one list of it.
#[derive(Default)]
pub(crate) struct Steps {
    orders: HashMap<(Vec<Interleave>, u64), Arc<[u64]>>,
    /// The number of values that [`Step::Add`] had to round.
    pub num_rounded: u64,
}

impl Steps {
    /// From the joined Hugging Face tensors to Megatron's tensor.
    pub(crate) fn forward(&mut self, steps: &[Step], tensor: Tensor) -> Result<Tensor> {
        steps.iter().try_fold(tensor, |tensor, step| self.run(step, &tensor, tensor.dtype()))
    }

    /// The opposite of [`Self::forward`]. Sums are rounded once, to `to`.
    pub(crate) fn backward(&mut self, steps: &[Step], tensor: Tensor, to: Dtype) -> Result<Tensor> {
        steps.iter().rev().try_fold(tensor, |tensor, step| {
            let opposite = match step {
                Step::Transpose => Step::Transpose,
                Step::Reorder(all) => {
                    Step::Reorder(all.iter().rev().cloned().map(Interleave::undone).collect())
                }
                Step::Add(number) => Step::Add(-number),
            };
            self.run(&opposite, &tensor, to)
        })
    }

    fn run(&mut self, step: &Step, tensor: &Tensor, to: Dtype) -> Result<Tensor> {
        match step {
            Step::Transpose => tensor.transposed(),
            Step::Reorder(all) => {
                let num_rows = tensor.shape()[0];
                let order = self.orders.entry((all.clone(), num_rows)).or_insert_with(|| {
                    let mut rows: Vec<u64> = (0..num_rows).collect();
                    all.iter().for_each(|it| it.apply(&mut rows));
                    rows.into()
                });
                tensor.select_rows(order.clone())
            }
            Step::Add(number) => {
                let sums: Vec<_> =
                    tensor.values()?.iter().map(|it| it + f64::from(*number)).collect();
                let rounded = Tensor::from_values(to, tensor.shape(), &sums)?;
                let pairs = rounded.values()?.into_iter().zip(sums);
                self.num_rounded += pairs.filter(|(a, b)| a != b && !b.is_nan()).count() as u64;
                Ok(rounded)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_give_the_expected_order_and_undo_it() -> Result<()> {
        let values: Vec<f64> = (0..12).map(f64::from).collect();
        let tensor = Tensor::from_values(Dtype::F32, &[1, 12], &values)?;
        let pairs = Interleave::rotary_pairs(4).in_each_head(2, 4);
        let reorder = Step::Reorder(vec![pairs, Interleave::new(&[4, 1, 1], 2)]);
        let (steps, mut runner) = ([Step::Transpose, reorder, Step::Add(-1)], Steps::default());
        let moved = runner.forward(&steps, tensor)?;
        let expected = [0, 2, 1, 3, 8, 10, 4, 6, 5, 7, 9, 11].map(|it| f64::from(it - 1));
        assert_eq!((moved.shape(), moved.values()?), (&[12, 1][..], expected.to_vec()));
        assert_eq!(runner.backward(&steps, moved, Dtype::F32)?.values()?, values);
        assert_eq!(runner.num_rounded, 0);
        Ok(())
    }
}
