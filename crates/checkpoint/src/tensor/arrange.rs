//! Lazy rearrangements of tensors: narrowing, concatenating, stacking and transposing.

use std::sync::{Arc, Mutex, PoisonError};

use trainio_core::{Error, Result};

use super::region::copy;
use super::{Elements, Region, Tensor};
use crate::blob::Blob;
use crate::{Dtype, numbers};

/// A matrix up to this size is transposed in memory, since its columns are slow to read one by one.
const MAX_HELD_BYTES: u64 = 48 << 20;

impl Tensor {
    /// A tensor of zeros, which takes no memory.
    pub fn zeros(dtype: Dtype, shape: &[u64]) -> Result<Self> {
        let zero = Blob::memory(vec![0; dtype.size() as usize].into());
        Self::view(dtype, shape, zero, 0, vec![0; shape.len()])
    }

    /// A tensor that holds `values`, each rounded once. `dtype` must be a float of 16 bits or more.
    pub fn from_values(dtype: Dtype, shape: &[u64], values: &[f64]) -> Result<Self> {
        if !dtype.is_wide_float() {
            return Err(Error::unsupported(format!("cannot round floats to {dtype}")));
        }
        let exact: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        if dtype == Dtype::F64 {
            return Self::from_bytes(dtype, shape, exact);
        }
        let mut rounded = vec![0; values.len() * dtype.size() as usize];
        numbers::cast(Dtype::F64, &exact, dtype, &mut rounded);
        Self::from_bytes(dtype, shape, rounded)
    }

    /// The `len` indexes from `start` along one axis, as in `torch.narrow`.
    pub fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        self.check_axis(axis)?;
        let mut region = self.region();
        (region.offsets[axis], region.sizes[axis]) = (start, len);
        self.slice(&region)
    }

    /// Concatenates `parts` along one axis.
    pub fn concat(axis: usize, parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut chunks, mut end) = (Vec::new(), 0);
        for part in parts {
            part.check_axis(axis)?;
            let mut offsets = vec![0; part.shape.len()];
            offsets[axis] = end;
            end += part.shape[axis];
            chunks.push((offsets, part));
        }
        let (_, first) = chunks.first().ok_or_else(|| Error::usage("there is nothing to join"))?;
        let (dtype, mut shape) = (first.dtype, first.shape.to_vec());
        shape[axis] = end;
        Self::tiled(dtype, &shape, chunks)
    }

    /// The tensor at `index` of the first axis, as with `tensor[index]` in torch.
    pub fn at(&self, index: u64) -> Result<Self> {
        let source = self.narrow(0, index, 1)?;
        Self::new(self.dtype, &self.shape[1..], Reshaped(source))
    }

    /// This tensor with `count` axes of length one added in front.
    pub fn with_leading_axes(&self, count: usize) -> Result<Self> {
        let shape = [&vec![1; count][..], &self.shape].concat();
        Self::new(self.dtype, &shape, Reshaped(self.clone()))
    }

    /// The transpose of a matrix.
    pub fn transposed(&self) -> Result<Self> {
        let &[rows, columns] = self.shape() else {
            return Err(Error::bad_input(format!("{self} is not a matrix")));
        };
        let transposed = Transposed { source: self.clone(), held: Mutex::default() };
        Self::new(self.dtype, &[columns, rows], transposed)
    }

    /// The stored CRC-32 of each storage or chunk that holds this tensor. `None` if any lacks one.
    pub fn stored_checksums(&self) -> Result<Option<Vec<u32>>> {
        Ok(self.blobs()?.iter().map(Blob::stored_checksum).collect())
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        match axis < self.shape.len() {
            true => Ok(()),
            false => Err(Error::bad_input(format!("{self} has no axis {axis}"))),
        }
    }
}

/// The same elements, with leading axes of length one added or taken away.
struct Reshaped(Tensor);

impl Elements for Reshaped {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let fit = |own: &[u64], filler| {
            let mut axes: Vec<u64> = own.iter().rev().copied().collect();
            axes.resize(self.0.shape.len(), filler);
            axes.reverse();
            axes
        };
        self.0.read(&Region { offsets: fit(&region.offsets, 0), sizes: fit(&region.sizes, 1) }, out)
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.0.elements.blobs(found)
    }

    fn block_bytes(&self) -> u64 {
        self.0.elements.block_bytes()
    }

    fn is_computed(&self) -> bool {
        self.0.elements.is_computed()
    }
}

struct Transposed {
    source: Tensor,
    /// The cached source, and the number of bytes left to read before the cache is dropped.
    held: Mutex<Option<(Arc<Vec<u8>>, u64)>>,
}

impl Transposed {
    /// Returns the whole source, and caches it. The cache is dropped once the reads add up to the
    /// source's size.
    fn hold(&self, num_taken: u64) -> Result<Arc<Vec<u8>>> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let (bytes, num_left) = match held.take() {
            Some(kept) => kept,
            None => {
                let mut bytes = Vec::new();
                self.source.read_to(&self.source.region(), &mut bytes)?;
                (bytes.into(), self.source.num_bytes())
            }
        };
        *held = (num_left > num_taken).then(|| (bytes.clone(), num_left - num_taken));
        Ok(bytes)
    }
}

impl Elements for Transposed {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        const TILE: u64 = 32;
        let swapped = |axes: &[u64]| vec![axes[1], axes[0]];
        let wanted = Region { offsets: swapped(&region.offsets), sizes: swapped(&region.sizes) };
        let (bytes, start, row) = if self.source.num_bytes() <= MAX_HELD_BYTES {
            let row = self.source.shape[1];
            (self.hold(out.len() as u64)?, wanted.start(&[row, 1]), row)
        } else {
            let mut bytes = Vec::new();
            self.source.read_to(&wanted, &mut bytes)?;
            (bytes.into(), 0, wanted.sizes[1])
        };
        let (width, rows, columns) = (self.source.dtype.size(), region.sizes[0], region.sizes[1]);
        // Copying in tiles keeps both the source and the destination in cache.
        for top in (0..rows).step_by(TILE as usize) {
            for left in (0..columns).step_by(TILE as usize) {
                let sizes = [TILE.min(rows - top), TILE.min(columns - left)];
                let from = &bytes[((start + left * row + top) * width) as usize..];
                let to = &mut out[((top * columns + left) * width) as usize..];
                copy(&sizes, width as usize, (from, &[1, row]), (to, &[columns, 1]));
            }
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs(found)
    }

    fn block_bytes(&self) -> u64 {
        match self.source.num_bytes() <= MAX_HELD_BYTES {
            true => crate::BLOCK_BYTES,
            false => MAX_HELD_BYTES / 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(shape: &[u64]) -> Result<Tensor> {
        let values: Vec<f64> = (0..Region::whole(shape).volume()).map(|it| it as f64).collect();
        Tensor::from_values(Dtype::F32, shape, &values)
    }

    #[test]
    fn any_box_of_a_transposed_matrix_has_the_mirrored_elements() -> Result<()> {
        let transposed = counting(&[70, 45])?.transposed()?;
        let part = transposed.narrow(0, 3, 40)?.narrow(1, 1, 66)?;
        let expected = (3..43).flat_map(|row| (1..67).map(move |it| f64::from(it * 45 + row)));
        assert_eq!(part.values()?, expected.collect::<Vec<_>>());
        assert_eq!(transposed.transposed()?.values()?, counting(&[70, 45])?.values()?);
        Ok(())
    }

    #[test]
    fn stacking_and_indexing_undo_each_other() -> Result<()> {
        let layers = [counting(&[2, 2])?, Tensor::zeros(Dtype::F32, &[2, 2])?];
        let layers = layers.iter().map(|it| it.with_leading_axes(1));
        let stack = Tensor::concat(0, layers.collect::<Result<Vec<_>>>()?)?;
        assert_eq!(stack.values()?, [0.0, 1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0]);
        assert_eq!(stack.at(0)?.at(1)?.values()?, [2.0, 3.0]);
        assert!(stack.at(2).is_err());
        assert!(Tensor::concat(0, [counting(&[2, 2])?, counting(&[2, 3])?]).is_err());
        Ok(())
    }
}
