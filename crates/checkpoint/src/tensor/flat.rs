//! Tensors that are cut from flat vectors, as optimizers store their weights.

use std::sync::Arc;

use trainio_core::{Error, Result};

use super::region::{copy, is_contiguous, span};
use super::{Elements, Region, Tensor, dense_strides};
use crate::BLOCK_BYTES;
use crate::blob::Blob;

/// A vector that is read as a row-major tensor.
struct Unflattened {
    vector: Tensor,
    strides: Vec<u64>,
    num_elements: u64,
}

/// The same range of several vectors, one after another.
struct Striped {
    vectors: Arc<[Tensor]>,
    start: u64,
    len: u64,
}

impl Tensor {
    /// The start of this vector as a tensor of `shape`. The rest of the vector is padding.
    pub(crate) fn unflattened(&self, shape: &[u64]) -> Result<Self> {
        let num_elements = Region::whole(shape).volume();
        if !matches!(*self.shape, [len] if len >= num_elements) {
            return Err(Error::bad_input(format!("{self} is no vector that holds {shape:?}")));
        }
        let strides = dense_strides(shape);
        Self::new(self.dtype, shape, Unflattened { vector: self.clone(), strides, num_elements })
    }

    /// Joins the `len` elements from `start` of each of `vectors`. Unlike [`Tensor::concat`], it
    /// takes no memory for each vector.
    pub(crate) fn striped(vectors: &Arc<[Self]>, start: u64, len: u64) -> Result<Self> {
        let first = vectors.first().ok_or_else(|| Error::usage("there is nothing to join"))?;
        let fits = |it: &&Self| {
            it.dtype == first.dtype && matches!(*it.shape, [n] if n >= start.saturating_add(len))
        };
        if let Some(odd) = vectors.iter().find(|it| !fits(it)) {
            let dtype = first.dtype;
            return Err(Error::bad_input(format!("{odd} lacks {len} of {dtype} from {start}")));
        }
        let shape = [len.saturating_mul(vectors.len() as u64)];
        Self::new(first.dtype, &shape, Striped { vectors: vectors.clone(), start, len })
    }
}

fn range(start: u64, len: u64) -> Region {
    Region { offsets: vec![start], sizes: vec![len] }
}

impl Unflattened {
    /// Reads the range that spans `region`. The region is halved until few bytes are wasted.
    fn gather(&self, region: &Region, out: &mut [u8], buffer: &mut Vec<u8>) -> Result<()> {
        let (sizes, width) = (&region.sizes, self.vector.dtype.size());
        let spanned = range(region.start(&self.strides), span(sizes, &self.strides).unwrap_or(0));
        let worthwhile = (4 * out.len() as u64).clamp(4 << 10, BLOCK_BYTES);
        if is_contiguous(sizes, &self.strides) {
            return self.vector.read(&spanned, out);
        }
        let long_axis = sizes.iter().position(|&size| size > 1);
        let Some(axis) = long_axis.filter(|_| spanned.volume() * width > worthwhile) else {
            self.vector.read_to(&spanned, buffer)?;
            copy(sizes, width as usize, (buffer, &self.strides), (out, &dense_strides(sizes)));
            return Ok(());
        };
        let mut half = region.clone();
        half.sizes[axis] /= 2;
        let (first, second) = out.split_at_mut((half.volume() * width) as usize);
        self.gather(&half, first, buffer)?;
        half.offsets[axis] += half.sizes[axis];
        half.sizes[axis] = sizes[axis] - half.sizes[axis];
        self.gather(&half, second, buffer)
    }
}

impl Elements for Unflattened {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let mut buffer = Vec::new();
        self.gather(region, out, &mut buffer)?;
        // A storage's checksum is verified once all of it has been read, so the padding is read
        // with the last element.
        let end = region.start(&self.strides) + span(&region.sizes, &self.strides).unwrap_or(0);
        let padding = self.vector.shape[0] - self.num_elements;
        if end == self.num_elements && (1..BLOCK_BYTES).contains(&padding) {
            self.vector.read_to(&range(end, padding), &mut buffer)?;
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.vector.elements.blobs(found)
    }
}

impl Elements for Striped {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        let (mut at, end) = (region.offsets[0], region.end(0));
        while at < end {
            let (vector, skipped) = (&self.vectors[(at / self.len) as usize], at % self.len);
            let len = (self.len - skipped).min(end - at);
            let (head, rest) = out.split_at_mut((len * vector.dtype.size()) as usize);
            vector.read(&range(self.start + skipped, len), head)?;
            (out, at) = (rest, at + len);
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        let stripe = range(self.start, self.len);
        let mut vectors = self.vectors.iter().filter(|_| self.len > 0);
        vectors.try_for_each(|vector| vector.elements.blobs_within(&stripe, found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    #[test]
    fn every_region_of_a_striped_tensor_has_its_own_elements() -> Result<()> {
        let (shape, share) = ([7, 41, 53], 3803);
        let vector = |rank: u64| {
            let own = (rank * share..(rank + 1) * share).map(|it| it as f64);
            let values: Vec<_> = [-1.0; 5].into_iter().chain(own).collect();
            Tensor::from_values(Dtype::F32, &[share + 5], &values)
        };
        let vectors = (0..4).map(vector).collect::<Result<_>>()?;
        let ours = Tensor::striped(&vectors, 5, share)?.unflattened(&shape)?;
        let counting: Vec<_> = (0..7 * 41 * 53).map(f64::from).collect();
        let plain = Tensor::from_values(Dtype::F32, &shape, &counting)?;
        let regions = [([0; 3], shape), ([1, 2, 3], [5, 30, 2]), ([0, 40, 52], [7, 1, 1])];
        for (offsets, sizes) in regions {
            let region = Region { offsets: offsets.into(), sizes: sizes.into() };
            assert_eq!(ours.slice(&region)?.values()?, plain.slice(&region)?.values()?);
        }
        assert!(Tensor::striped(&vectors, 6, share).is_err());
        Ok(())
    }
}
