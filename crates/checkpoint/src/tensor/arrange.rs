//! Tensors that are made from values, or by joining other tensors.

use trainio_core::{Error, Result};

use super::Tensor;
use crate::blob::Blob;
use crate::{Dtype, numbers};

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

    /// Joins `parts` along a new first axis. [`Tensor::at`] gives back each part itself.
    pub fn stack(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let parts = parts.into_iter().map(|part| part.with_leading_axes(1));
        Self::concat(0, parts.collect::<Result<Vec<_>>>()?)
    }

    /// The stored CRC-32 of each storage or chunk that holds this tensor. `None` if any lacks one.
    pub fn stored_checksums(&self) -> Result<Option<Vec<u32>>> {
        Ok(self.blobs()?.iter().map(Blob::stored_checksum).collect())
    }

    pub(super) fn check_axis(&self, axis: usize) -> Result<()> {
        match axis < self.shape.len() {
            true => Ok(()),
            false => Err(Error::bad_input(format!("{self} has no axis {axis}"))),
        }
    }
}
