//! A tensor that is a strided view of stored bytes.

use trainio_core::{Error, Result};

use super::region::{copy, is_contiguous, span};
use super::{Elements, Region, Tensor, dense_strides};
use crate::blob::Blob;
use crate::{BLOCK_BYTES, Dtype};

struct View {
    blob: Blob,
    width: u64,
    shape: Vec<u64>,
    /// The offset and the strides are in elements, not bytes.
    offset: u64,
    strides: Vec<u64>,
}

impl Tensor {
    pub(crate) fn view(
        dtype: Dtype,
        shape: &[u64],
        blob: Blob,
        offset: u64,
        strides: Vec<u64>,
    ) -> Result<Self> {
        let (width, num_stored) = (dtype.size(), blob.len / dtype.size());
        let fits = |span: u64| span == 0 || span.saturating_add(offset) <= num_stored;
        if strides.len() != shape.len() || !span(shape, &strides).is_some_and(fits) {
            return Err(Error::bad_input(format!(
                "a view of shape {shape:?}, with strides {strides:?} and offset {offset}, reaches \
                 past its storage of {num_stored} elements"
            )));
        }
        Self::new(dtype, shape, View { blob, width, shape: shape.to_vec(), offset, strides })
    }
}

impl View {
    /// Reads a non-contiguous region by reading the byte range that spans it. The region is halved
    /// recursively until that range is small and wastes few bytes.
    fn gather(
        &self,
        region: &Region,
        (out, out_strides): (&mut [u8], &[u64]),
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let num_bytes = span(&region.sizes, &self.strides).unwrap_or(0) * self.width;
        let worthwhile = (4 * region.volume() * self.width).clamp(4 << 10, BLOCK_BYTES / 4);
        let long_axes = (0..region.sizes.len()).filter(|&axis| region.sizes[axis] > 1);
        let widest = long_axes.max_by_key(|&axis| self.strides[axis]);
        let Some(axis) = widest.filter(|_| num_bytes > worthwhile) else {
            buffer.resize(num_bytes as usize, 0);
            self.blob.read_into(self.position(region), buffer)?;
            copy(&region.sizes, self.width as usize, (buffer, &self.strides), (out, out_strides));
            return Ok(());
        };
        let (mut half, first_size) = (region.clone(), region.sizes[axis] / 2);
        half.sizes[axis] = first_size;
        self.gather(&half, (out, out_strides), buffer)?;
        half.offsets[axis] += first_size;
        half.sizes[axis] = region.sizes[axis] - first_size;
        let out = &mut out[(first_size * out_strides[axis] * self.width) as usize..];
        self.gather(&half, (out, out_strides), buffer)
    }

    fn position(&self, region: &Region) -> u64 {
        (self.offset + region.start(&self.strides)) * self.width
    }
}

impl Elements for View {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        if is_contiguous(&region.sizes, &self.strides) {
            return self.blob.read_into(self.position(region), out);
        }
        self.gather(region, (out, &dense_strides(&region.sizes)), &mut Vec::new())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        found.push(self.blob.clone());
        Ok(())
    }

    fn in_memory(&self) -> Option<&[u8]> {
        let bytes = self.blob.in_memory().filter(|_| is_contiguous(&self.shape, &self.strides))?;
        let len = Region::whole(&self.shape).volume() * self.width;
        bytes.get(self.offset.checked_mul(self.width)? as usize..)?.get(..len as usize)
    }

    /// A transposed view needs a short read from every stored row for each block, so its blocks are
    /// larger.
    fn block_bytes(&self) -> u64 {
        if is_contiguous(&self.shape, &self.strides) { BLOCK_BYTES } else { 32 * BLOCK_BYTES }
    }
}
