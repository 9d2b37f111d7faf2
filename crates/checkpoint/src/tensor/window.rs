//! A part of another tensor, with leading axes of length one added or taken away.

use trainio_core::{Error, Result};

use super::chunks::Chunks;
use super::deferred::Deferred;
use super::region::is_contiguous;
use super::{Cast, Elements, Region, Tensor, dense_strides};
use crate::blob::Blob;

struct Window {
    source: Tensor,
    place: Region,
}

impl Tensor {
    /// A region of this tensor, as a lazy tensor.
    pub fn slice(&self, region: &Region) -> Result<Self> {
        self.window(region, &region.sizes)
    }

    /// The `len` indexes from `start` along one axis, as in `torch.narrow`.
    pub fn narrow(&self, axis: usize, start: u64, len: u64) -> Result<Self> {
        self.slice(&self.band(axis, start, len)?)
    }

    /// The tensor at `index` of the first axis, as with `tensor[index]` in torch.
    pub fn at(&self, index: u64) -> Result<Self> {
        self.window(&self.band(0, index, 1)?, &self.shape[1..])
    }

    /// This tensor with `count` axes of length one added in front.
    pub fn with_leading_axes(&self, count: usize) -> Result<Self> {
        let shape = [&vec![1; count][..], &self.shape].concat();
        Self::new(self.dtype, &shape, Window { source: self.clone(), place: self.region() })
    }

    fn band(&self, axis: usize, start: u64, len: u64) -> Result<Region> {
        self.check_axis(axis)?;
        let mut region = self.region();
        (region.offsets[axis], region.sizes[axis]) = (start, len);
        Ok(region)
    }

    /// Refers to the innermost tensor that holds all of `region`, so that one expert of a stack of
    /// thousands costs no more to read or to check than that expert alone.
    fn window(&self, region: &Region, shape: &[u64]) -> Result<Self> {
        if !region.fits(&self.shape) {
            return Err(Error::usage(format!("{region:?} lies outside {self}")));
        }
        let (mut source, mut place) = (self, region.clone());
        while *source.shape != *shape || place.sizes != shape {
            let inner = match source.kind::<Window>() {
                _ if place.volume() == 0 => None,
                Some(window) => Some((&window.source, window.in_source(&place))),
                None if let Some(deferred) = source.kind::<Deferred>() => {
                    Some((deferred.tensor()?, place.clone()))
                }
                None => source.kind::<Chunks>().and_then(|chunks| chunks.holding(&place)),
            };
            match (inner, source.kind::<Cast>()) {
                (Some(inner), _) => (source, place) = inner,
                (None, Some(cast)) => return cast.of(cast.source.window(&place, shape)?),
                (None, None) => {
                    return Self::new(self.dtype, shape, Window { source: source.clone(), place });
                }
            }
        }
        Ok(source.clone())
    }
}

impl Window {
    fn in_source(&self, region: &Region) -> Region {
        let mut place = self.place.clone();
        let (offsets, sizes) = (place.offsets.iter_mut().rev(), place.sizes.iter_mut().rev());
        offsets.zip(region.offsets.iter().rev()).for_each(|(offset, own)| *offset += own);
        sizes.zip(region.sizes.iter().rev()).for_each(|(size, own)| *size = *own);
        place
    }
}

impl Elements for Window {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.source.elements.read(&self.in_source(region), out)
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs_within(&self.place, found)
    }

    fn blobs_within(&self, region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs_within(&self.in_source(region), found)
    }

    fn in_memory(&self) -> Option<&[u8]> {
        let bytes = self.source.elements.in_memory()?;
        let (strides, width) = (dense_strides(&self.source.shape), self.source.dtype.size());
        let rest = bytes.get((self.place.start(&strides) * width) as usize..)?;
        let part = rest.get(..(self.place.volume() * width) as usize);
        part.filter(|_| is_contiguous(&self.place.sizes, &strides))
    }

    fn block_bytes(&self) -> u64 {
        self.source.elements.block_bytes()
    }

    fn is_computed(&self) -> bool {
        self.source.elements.is_computed()
    }

    fn is_buffered(&self) -> bool {
        self.source.elements.is_buffered()
    }
}
