//! `W + scale · B · A` as a lazy tensor, with DoRA's rescaling.
//!
//! Each block is computed in float32 and rounded once. The result does not depend on how the tensor
//! is cut into blocks. The only state kept between blocks is DoRA's scale for each output.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, Result};

use crate::blob::Blob;
use crate::tensor::Elements;
use crate::{Dtype, Region, Tensor, numbers};

/// Blocks are small enough that their float32 values stay in the CPU cache between the steps.
const BLOCK_ELEMENTS: u64 = 1 << 17;
const MAX_BLOCK_ELEMENTS: u64 = 1 << 20;

/// The update of one weight that has `out` outputs and `in` inputs.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// The factor that is applied first, of shape `[rank, in]`.
    pub a: Tensor,
    /// The factor that is applied second, of shape `[out, rank]`.
    pub b: Tensor,
    /// What their product is multiplied by, such as alpha over rank.
    pub scale: f64,
    /// For DoRA, the norm that each output's merged weights are rescaled to, of shape `[out]`.
    pub magnitude: Option<Tensor>,
}

impl LowRank {
    /// Adds this update to `base`, which has the shape `[out, in]`. The result has `base`'s dtype.
    pub fn merge_into(&self, base: &Tensor) -> Result<Tensor> {
        self.merge_as(base, base.dtype(), &Arc::default())
    }

    /// Combines [`LowRank::merge_into`] and [`Tensor::cast`], so that values are rounded only once.
    pub fn merge_as(
        &self,
        base: &Tensor,
        to: Dtype,
        num_overflows: &Arc<AtomicU64>,
    ) -> Result<Tensor> {
        self.merge(base, false, to, num_overflows)
    }

    /// With `is_transposed`, `base` has the shape `[in, out]`, as in embeddings and GPT-2's layers.
    pub(crate) fn merge(
        &self,
        base: &Tensor,
        is_transposed: bool,
        to: Dtype,
        num_overflows: &Arc<AtomicU64>,
    ) -> Result<Tensor> {
        let Self { a, b, magnitude, .. } = self;
        let shape = self.shape(is_transposed).filter(|shape| shape == base.shape());
        let shape = shape.ok_or_else(|| {
            let (a, b, base) = (a.shape(), b.shape(), base.shape());
            Error::bad_input(format!(
                "factors of shapes {a:?} and {b:?} do not fit a weight of {base:?}"
            ))
            .with_hint("check that this is the model that the adapter was trained on")
        })?;
        if let Some(magnitude) = magnitude.as_ref().filter(|it| it.shape() != &b.shape()[..1]) {
            let (found, outputs) = (magnitude.shape(), b.shape()[0]);
            return Err(Error::bad_input(format!(
                "a magnitude of shape {found:?} does not fit {outputs} outputs"
            )));
        }
        let types = [base, a, b].into_iter().chain(magnitude).map(Tensor::dtype);
        if let Some(dtype) = types.chain([to]).find(|it| !it.is_wide_float()) {
            return Err(quantised(&format!("a tensor in {dtype}")));
        } else if base.dtype() == Dtype::F64 {
            return Err(Error::unsupported("merging works in float32, and the weight is float64")
                .with_hint("convert the model with `--dtype fp32` first"));
        }
        let (update, base, num_overflows) = (self.clone(), base.clone(), num_overflows.clone());
        let factors = Mutex::default();
        Tensor::new(to, &shape, Merged { update, base, is_transposed, to, num_overflows, factors })
    }

    /// The shape of the weight that this update applies to. `None` if the factors do not match.
    pub(crate) fn shape(&self, is_transposed: bool) -> Option<[u64; 2]> {
        let (&[rank, inputs], &[outputs, same]) = (self.a.shape(), self.b.shape()) else {
            return None;
        };
        let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        (rank == same && rank > 0).then_some(shape)
    }
}

pub(super) fn quantised(what: &str) -> Error {
    Error::unsupported(format!("cannot merge with quantised weights: found {what}"))
        .with_hint("merge into the model's 16-bit or 32-bit weights")
}

struct Merged {
    update: LowRank,
    base: Tensor,
    is_transposed: bool,
    to: Dtype,
    num_overflows: Arc<AtomicU64>,
    /// DoRA's scale for every output. It is computed and cached when a block holds only some of an
    /// output's weights, and so cannot compute the norm by itself.
    factors: Mutex<Option<Arc<[f32]>>>,
}

impl Merged {
    /// Computes one region of `W + scale · B · A`.
    fn sum(&self, region: &Region) -> Result<Vec<f32>> {
        let LowRank { a, b, scale, .. } = &self.update;
        let (of_outputs, of_inputs) = if self.is_transposed { (1, 0) } else { (0, 1) };
        let (rank, Region { offsets, sizes }) = (a.shape()[0], region);
        let a = floats(a, [0, offsets[of_inputs]], [rank, sizes[of_inputs]])?;
        let b = floats(b, [offsets[of_outputs], 0], [sizes[of_outputs], rank])?;
        let [rows, columns, rank] = [sizes[0], sizes[1], rank].map(|it| it as usize);
        let (left, right) = match self.is_transposed {
            false => ((&b, [rank, 1]), (&a, [columns, 1])),
            true => ((&a, [1, rows]), (&b, [1, rank])),
        };
        let mut values = Vec::<f32>::with_capacity(rows * columns);
        // SAFETY: with these strides the left factor has rows x rank values and the right one
        // rank x columns, as they were read. With a beta of zero the call writes all rows x
        // columns values and reads none. An alpha of one keeps the rounding the same at tiles'
        // edges.
        unsafe {
            #[rustfmt::skip]
            matrixmultiply::sgemm(
                rows, rank, columns,
                1.0, left.0.as_ptr(), left.1[0] as isize, left.1[1] as isize,
                right.0.as_ptr(), right.1[0] as isize, right.1[1] as isize,
                0.0, values.as_mut_ptr(), columns as isize, 1,
            );
            values.set_len(rows * columns);
        }
        let (mut bytes, scale) = (Vec::new(), *scale as f32);
        self.base.read_to(region, &mut bytes)?;
        let (dtype, mut weights) = (self.base.dtype(), [0.0; numbers::BATCH]);
        let batches = bytes.chunks(numbers::BATCH * dtype.size() as usize);
        for (values, bytes) in values.chunks_mut(numbers::BATCH).zip(batches) {
            numbers::widen(dtype, bytes, &mut weights[..values.len()]);
            values.iter_mut().zip(&weights).for_each(|(it, weight)| *it = weight + scale * *it);
        }
        Ok(values)
    }

    /// The sum of squares of each output's weights, within the region that `values` holds.
    fn squares(&self, values: &[f32], num_columns: usize) -> Vec<f64> {
        let add = |sums: &mut [f64], values: &[f32]| {
            sums.iter_mut()
                .zip(values)
                .for_each(|(sum, &it)| *sum += f64::from(it) * f64::from(it));
        };
        if self.is_transposed {
            let mut sums = vec![0.0; num_columns];
            values.chunks(num_columns).for_each(|row| add(&mut sums, row));
            return sums;
        }
        let of_row = |row: &[f32]| {
            let mut lanes = [0.0; 16];
            row.chunks(lanes.len()).for_each(|values| add(&mut lanes, values));
            lanes.iter().sum()
        };
        values.chunks(num_columns).map(of_row).collect()
    }

    /// DoRA's scales for the outputs in `region`. `values` is that region of `W + scale · B · A`.
    fn factors(&self, magnitude: &Tensor, region: &Region, values: &[f32]) -> Result<Vec<f32>> {
        let (axis, width) = (usize::from(self.is_transposed), self.base.shape()[1]);
        let (start, count) = (region.offsets[axis], region.sizes[axis]);
        let divide = |start: u64, squares: Vec<f64>| {
            let magnitudes = floats(magnitude, [start], [squares.len() as u64])?;
            let pairs = magnitudes.into_iter().zip(squares);
            Ok::<Vec<_>, Error>(
                pairs.map(|(it, sum)| (f64::from(it) / sum.sqrt()) as f32).collect(),
            )
        };
        if !self.is_transposed && region.sizes[1] == width {
            return divide(start, self.squares(values, width as usize));
        }
        let mut known = self.factors.lock().unwrap_or_else(PoisonError::into_inner);
        let all = match &*known {
            Some(all) => all,
            None => known.insert(divide(0, self.all_squares()?)?.into()),
        };
        Ok(all[start as usize..][..count as usize].to_vec())
    }

    fn all_squares(&self) -> Result<Vec<f64>> {
        let (width, mut sums) =
            (self.base.shape()[1], vec![0.0; self.update.b.shape()[0] as usize]);
        for_each_ordered(
            num_workers(None)?,
            self.base.region().blocks(self.block_elements().max(width)).map(Ok),
            || (),
            |(), block| Ok((block.offsets[0], self.squares(&self.sum(&block)?, width as usize))),
            |(first_row, squares)| {
                let start = if self.is_transposed { 0 } else { first_row as usize };
                sums[start..].iter_mut().zip(squares).for_each(|(sum, it)| *sum += it);
                Ok(())
            },
        )?;
        Ok(sums)
    }

    /// Every block reads one whole factor. To make that cost small, a block has several times as
    /// many rows as the rank.
    fn block_elements(&self) -> u64 {
        let (rank, width) = (self.update.a.shape()[0], self.base.shape()[1]);
        rank.saturating_mul(4).saturating_mul(width).clamp(BLOCK_ELEMENTS, MAX_BLOCK_ELEMENTS)
    }

    fn read_block(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let mut values = self.sum(region)?;
        if let Some(magnitude) = &self.update.magnitude {
            let factors = self.factors(magnitude, region, &values)?;
            for (index, row) in values.chunks_mut(region.sizes[1] as usize).enumerate() {
                match self.is_transposed {
                    true => row.iter_mut().zip(&factors).for_each(|(it, factor)| *it *= factor),
                    false => row.iter_mut().for_each(|it| *it *= factors[index]),
                }
            }
        }
        let batches = out.chunks_mut(numbers::BATCH * self.to.size() as usize);
        for (values, out) in values.chunks(numbers::BATCH).zip(batches) {
            numbers::narrow(self.to, values, out);
        }
        if self.to == Dtype::F16 {
            // Values round to infinity from 65,520, half-way between the largest float16 and 2^16.
            let overflows = values.iter().filter(|it| (65520.0..f32::INFINITY).contains(&it.abs()));
            self.num_overflows.fetch_add(overflows.count() as u64, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Elements for Merged {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        for block in region.blocks(self.block_elements()) {
            let (head, tail) = out.split_at_mut((block.volume() * self.to.size()) as usize);
            self.read_block(&block, head)?;
            out = tail;
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        let LowRank { a, b, magnitude, .. } = &self.update;
        let mut parts = [&self.base, a, b].into_iter().chain(magnitude);
        parts.try_for_each(|tensor| tensor.blobs().map(|blobs| found.extend(blobs)))
    }

    fn block_bytes(&self) -> u64 {
        self.block_elements() * self.to.size()
    }

    fn is_computed(&self) -> bool {
        true
    }
}

/// Reads a region of a tensor as float32.
fn floats<const N: usize>(tensor: &Tensor, offsets: [u64; N], sizes: [u64; N]) -> Result<Vec<f32>> {
    let (region, mut bytes) = (Region { offsets: offsets.into(), sizes: sizes.into() }, Vec::new());
    tensor.read_to(&region, &mut bytes)?;
    let mut values = vec![0.0; region.volume() as usize];
    let batches = bytes.chunks(numbers::BATCH * tensor.dtype().size() as usize);
    for (values, bytes) in values.chunks_mut(numbers::BATCH).zip(batches) {
        numbers::widen(tensor.dtype(), bytes, values);
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waves(shape: &[u64], step: f32) -> Tensor {
        let values = (0..shape.iter().product()).map(|index| (index as f32 * step).sin());
        let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
        Tensor::from_bytes(Dtype::F32, shape, bytes).unwrap()
    }

    #[test]
    fn a_box_has_the_bits_that_it_has_in_the_whole() {
        for (is_transposed, is_dora) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let (a, b) = (waves(&[5, 701], 0.3), waves(&[403, 5], 0.7));
            let update =
                LowRank { a, b, scale: 1.7, magnitude: is_dora.then(|| waves(&[403], 0.1)) };
            let base = waves(&update.shape(is_transposed).unwrap(), 0.9);
            let merged =
                || update.merge(&base, is_transposed, Dtype::F32, &Arc::default()).unwrap();
            let whole: Vec<u8> = merged()
                .values()
                .unwrap()
                .iter()
                .flat_map(|it| (*it as f32).to_le_bytes())
                .collect();
            let whole = Tensor::from_bytes(Dtype::F32, base.shape(), whole).unwrap();
            let part = Region { offsets: vec![181, 37], sizes: vec![203, 11] };
            let values = |tensor: &Tensor| tensor.slice(&part).unwrap().values().unwrap();
            assert_eq!(values(&merged()), values(&whole));
        }
    }
}
