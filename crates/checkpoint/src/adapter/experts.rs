//! An update of stacked experts, which PEFT saves as one pair of factors for the whole stack.
//!
//! With `E` experts of rank `r`, expert `e` owns `r` consecutive rows of `A`, and every `E`-th
//! column of `B` from `e` on.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};

use trainio_core::{Error, Result};

use super::LowRank;
use crate::blob::Blob;
use crate::tensor::Elements;
use crate::{BLOCK_BYTES, Dtype, Region, Tensor};

const MAX_BATCH_BYTES: u64 = 16 << 20;
/// A writer that sorts names alternates between two stacks, and visits experts 1, 10 and 100 in a
/// row.
const MAX_BATCHES: usize = 6;

/// Picking one expert's columns reads all of `B`, so those of many experts are picked at once. One
/// merge shares the most recent batches, each known by its `B` and its first expert.
#[derive(Clone, Default)]
pub(super) struct Batches(Arc<Mutex<VecDeque<(BatchId, Tensor)>>>);

type BatchId = (usize, u64);

/// Adds `update` to each matrix of `stack`. With `is_transposed`, they have the shape `[in, out]`.
pub(super) fn merge(
    update: &LowRank,
    (stack, is_transposed): (&Tensor, bool),
    to: Dtype,
    (num_overflows, batches): (&Arc<AtomicU64>, &Batches),
) -> Result<Tensor> {
    let LowRank { a, b, .. } = update;
    if !fits(update, stack, is_transposed) {
        let (a, b) = (a.shape(), b.shape());
        let message = format!("factors of shapes {a:?} and {b:?} do not fit the experts {stack}");
        return Err(Error::bad_input(message)
            .with_hint("check that this is the model that the adapter was trained on"));
    }
    let (num_experts, rank) = (stack.shape()[0], a.shape()[0] / stack.shape()[0]);
    let merged = |expert| {
        let columns = Columns { b: b.clone(), expert, num_experts, batches: batches.clone() };
        let own = LowRank {
            a: a.narrow(0, expert * rank, rank)?,
            b: Tensor::new(b.dtype(), &[b.shape()[0], rank], columns)?,
            ..update.clone()
        };
        own.merge(&stack.at(expert)?, is_transposed, to, num_overflows)
    };
    Tensor::stack((0..num_experts).map(merged).collect::<Result<Vec<_>>>()?)
}

pub(super) fn fits(update: &LowRank, stack: &Tensor, is_transposed: bool) -> bool {
    let &[num_experts, rows, columns] = stack.shape() else { return false };
    update.shape(is_transposed) == Some([rows, columns])
        && stack.num_bytes() > 0
        && update.a.shape()[0].is_multiple_of(num_experts)
}

/// One expert's columns of `B`.
struct Columns {
    b: Tensor,
    expert: u64,
    num_experts: u64,
    batches: Batches,
}

impl Columns {
    /// The columns of `count` experts from `first` on, with the shape `[count, out, rank]`.
    fn pick(&self, first: u64, count: u64) -> Result<Tensor> {
        let (outputs, rank) = (self.b.shape()[0], self.b.shape()[1] / self.num_experts);
        let (width, len) = (self.b.dtype().size() as usize, (outputs * rank) as usize);
        let (mut picked, mut block) = (vec![0; count as usize * len * width], Vec::new());
        let mut position = 0;
        for region in self.b.region().blocks(BLOCK_BYTES.max(self.b.shape()[1])) {
            self.b.read_to(&region, &mut block)?;
            for of_all in block.chunks(self.num_experts as usize * width) {
                let wanted = of_all[first as usize * width..].chunks(width).take(count as usize);
                for (index, value) in wanted.enumerate() {
                    picked[(index * len + position) * width..][..width].copy_from_slice(value);
                }
                position += 1;
            }
        }
        Tensor::from_bytes(self.b.dtype(), &[count, outputs, rank], picked)
    }
}

impl Elements for Columns {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let size = (MAX_BATCH_BYTES / (self.b.num_bytes() / self.num_experts)).max(1);
        let first = self.expert - self.expert % size;
        let id = (self.b.identity(), first);
        let mut batches = self.batches.0.lock().unwrap_or_else(PoisonError::into_inner);
        let batch = match batches.iter().position(|it| it.0 == id).and_then(|at| batches.remove(at))
        {
            Some((_, batch)) => batch,
            None => {
                batches.truncate(MAX_BATCHES - 1);
                self.pick(first, size.min(self.num_experts - first))?
            }
        };
        batches.push_front((id, batch.clone()));
        drop(batches);
        batch.at(self.expert - first)?.read(region, out)
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.b.blobs().map(|blobs| found.extend(blobs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expert_gets_its_own_columns_from_any_batch() {
        // Three experts fill a batch, so the fourth starts another.
        let (outputs, rank, num_experts) = (20_000, 64, 4);
        let values = (0..outputs * rank * num_experts).flat_map(|it| (it as f32).to_le_bytes());
        let shape = [outputs, rank * num_experts];
        let b = Tensor::from_bytes(Dtype::F32, &shape, values.collect::<Vec<_>>()).unwrap();
        let batches = Batches::default();
        for expert in [3, 0, 2] {
            let columns = Columns { b: b.clone(), expert, num_experts, batches: batches.clone() };
            let own = Tensor::new(Dtype::F32, &[outputs, rank], columns).unwrap();
            let expected = (0..rank).map(|it| ((19_999 * rank + it) * num_experts + expert) as f64);
            assert_eq!(own.at(19_999).unwrap().values().unwrap(), Vec::from_iter(expected));
        }
        assert_eq!(batches.0.lock().unwrap().len(), 2);
    }
}
