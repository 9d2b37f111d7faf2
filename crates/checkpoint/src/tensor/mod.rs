//! Lazy tensors. The basic operation is reading any rectangular region into a buffer.

mod ahead;
mod arrange;
mod chunks;
mod deferred;
mod flat;
mod mean;
mod region;
mod region_index;
mod select;
#[cfg(test)]
mod tests;
mod transpose;
mod view;
mod window;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use trainio_core::{Error, Progress, Result, parallel};
use trainio_store::{Fingerprint, Hasher};

pub(crate) use self::chunks::check_tiling;
pub(crate) use self::mean::MeanCounts;
pub use self::region::Region;
pub(crate) use self::region::dense_strides;
use crate::blob::Blob;
use crate::{BLOCK_BYTES, Dtype, numbers};

/// The most axes that a tensor may have, as in torch.
const MAX_AXES: usize = 64;

/// Where a tensor's elements come from.
pub(crate) trait Elements: Any + Send + Sync {
    /// Fills `out` with a region, in row-major order. The region is in bounds and not empty.
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()>;

    /// Checks that the elements can be located, and adds the blobs that store them to `found`.
    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()>;

    /// [`Elements::blobs`], which may leave out those that store no part of `region`.
    fn blobs_within(&self, _region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.blobs(found)
    }

    /// All elements, if they are in memory in row-major order.
    fn in_memory(&self) -> Option<&[u8]> {
        None
    }

    /// The preferred size of one read, in bytes.
    fn block_bytes(&self) -> u64 {
        BLOCK_BYTES
    }

    /// Whether reading takes enough arithmetic to be worth spreading over threads.
    fn is_computed(&self) -> bool {
        false
    }

    /// Whether reads are served from a buffer, so that many short ones cost no more than a long one.
    fn is_buffered(&self) -> bool {
        false
    }
}

/// A shape and a dtype, with elements that are read on demand. A clone shares storage, and is saved
/// as a tied weight.
#[derive(Clone)]
pub struct Tensor {
    dtype: Dtype,
    shape: Arc<[u64]>,
    elements: Arc<dyn Elements>,
}

impl Tensor {
    pub(crate) fn new(dtype: Dtype, shape: &[u64], of: impl Elements + 'static) -> Result<Self> {
        let times = |bytes: u64, &size: &u64| bytes.checked_mul(size.max(1));
        let num_bytes = shape.iter().try_fold(dtype.size(), times);
        if shape.len() > MAX_AXES || num_bytes.is_none_or(|bytes| bytes >= 1 << 62) {
            let start = &shape[..shape.len().min(8)];
            return Err(Error::bad_input(format!("a shape that starts {start:?} is too large")));
        }
        Ok(Self { dtype, shape: shape.into(), elements: Arc::new(of) })
    }

    /// A tensor whose elements are `bytes`, in row-major order.
    pub fn from_bytes(dtype: Dtype, shape: &[u64], bytes: impl Into<Bytes>) -> Result<Self> {
        Self::dense(dtype, shape, Blob::memory(bytes.into()))
    }

    pub(crate) fn dense(dtype: Dtype, shape: &[u64], blob: Blob) -> Result<Self> {
        let len = blob.len;
        if Region::whole(shape).volume().checked_mul(dtype.size()) != Some(len) {
            return Err(Error::bad_input(format!("{len} bytes do not make {dtype} {shape:?}")));
        }
        Self::view(dtype, shape, blob, 0, dense_strides(shape))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The region that covers the whole tensor.
    pub fn region(&self) -> Region {
        Region::whole(&self.shape)
    }

    /// The size of all elements.
    pub fn num_bytes(&self) -> u64 {
        self.region().volume() * self.dtype.size()
    }

    /// An id that tied tensors share. It may be reused once they have all been dropped.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.elements).addr()
    }

    /// Whether reading takes enough arithmetic to be worth spreading over threads.
    pub(crate) fn is_computed(&self) -> bool {
        self.elements.is_computed()
    }

    /// The elements, if they are a `T`.
    fn kind<T: Elements>(&self) -> Option<&T> {
        (&*self.elements as &dyn Any).downcast_ref()
    }

    /// Fails now if a read would fail, for any reason except a wrong checksum or a failing disk.
    pub fn check(&self) -> Result<()> {
        self.blobs().map(drop)
    }

    pub(crate) fn blobs(&self) -> Result<Vec<Blob>> {
        let mut found = Vec::new();
        self.elements.blobs(&mut found).map(|()| found)
    }

    /// Fills `out` with a region of the tensor, in row-major order.
    pub fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.check_request(region, out)?;
        if out.is_empty() { Ok(()) } else { self.elements.read(region, out) }
    }

    fn check_request(&self, region: &Region, out: &[u8]) -> Result<()> {
        if region.fits(&self.shape) && region.volume() * self.dtype.size() == out.len() as u64 {
            return Ok(());
        }
        Err(Error::usage(format!("cannot read {region:?} of {self} into {} bytes", out.len())))
    }

    /// [`Tensor::read`] in blocks, on several threads.
    pub fn read_parallel(&self, region: &Region, out: &mut [u8], num_workers: usize) -> Result<()> {
        self.check_request(region, out)?;
        let num_workers = num_workers.min(1 + out.len() / BLOCK_BYTES as usize);
        let mut rest = out;
        let blocks = self.blocks(region).map(|block| {
            let len = (block.volume() * self.dtype.size()) as usize;
            let (head, tail) = std::mem::take(&mut rest).split_at_mut(len);
            rest = tail;
            Ok((block, head))
        });
        let read = |(): &mut (), (block, out): (Region, &mut [u8])| self.read(&block, out);
        parallel::for_each_ordered(num_workers, blocks, || (), read, Ok)
    }

    fn blocks(&self, region: &Region) -> impl Iterator<Item = Region> + Send + use<> {
        region.blocks(self.elements.block_bytes() / self.dtype.size())
    }

    /// Gives all elements to `sink`, a block at a time.
    pub fn stream(
        &self,
        progress: &dyn Progress,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut give =
            |block: &[u8]| sink(block).and_then(|()| progress.advance(block.len() as u64));
        if let Some(bytes) = self.elements.in_memory() {
            return bytes.chunks(BLOCK_BYTES as usize).try_for_each(give);
        } else if self.elements.is_computed() && self.num_bytes() > self.elements.block_bytes() {
            return ahead::stream(self, give);
        }
        let mut buffer = Vec::new();
        self.blocks(&self.region()).try_for_each(|block| {
            self.read_to(&block, &mut buffer)?;
            give(&buffer)
        })
    }

    /// Reads a region into `buffer`, which is resized to fit.
    pub(crate) fn read_to(&self, region: &Region, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize((region.volume() * self.dtype.size()) as usize, 0);
        self.read(region, buffer)
    }

    /// The hash of the elements.
    pub fn fingerprint(&self, progress: &dyn Progress) -> Result<Fingerprint> {
        let mut hasher = Hasher::new();
        self.stream(progress, |block| {
            hasher.update(block);
            Ok(())
        })?;
        Ok(hasher.finish())
    }

    /// The values as floats. A complex number gives two.
    pub fn values(&self) -> Result<Vec<f64>> {
        let (mut bytes, mut values) = (Vec::new(), Vec::new());
        self.read_to(&self.region(), &mut bytes)?;
        numbers::decode(self.dtype, &bytes, &mut values);
        Ok(values)
    }

    /// The exact values of a real float type of up to 32 bits, as `float32`.
    pub fn widened(&self) -> Result<Self> {
        let is_real = numbers::values_per_element(self.dtype) == 1 && self.dtype != Dtype::F64;
        if !is_real || !self.dtype.name().contains("float") {
            return Err(Error::unsupported(format!("{} does not fit float32", self.dtype)));
        }
        let cast = Cast { source: self.clone(), to: Dtype::F32, num_overflows: Arc::default() };
        Self::new(Dtype::F32, &self.shape, cast)
    }

    /// Casts to another float dtype of 16 bits or more, with torch's rounding. Finite values that
    /// become infinite are counted in `num_overflows` as they are read.
    pub fn cast(&self, to: Dtype, num_overflows: &Arc<AtomicU64>) -> Result<Self> {
        if !self.dtype.is_wide_float() || !to.is_wide_float() {
            return Err(Error::unsupported(format!("cannot cast {} to {to}", self.dtype)));
        } else if to == self.dtype {
            return Ok(self.clone());
        }
        let cast = Cast { source: self.clone(), to, num_overflows: num_overflows.clone() };
        Self::new(to, &self.shape, cast)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

struct Cast {
    source: Tensor,
    to: Dtype,
    num_overflows: Arc<AtomicU64>,
}

impl Cast {
    /// The same cast of a part of the source. Casting after selecting means that elements which are
    /// read and thrown away are not counted as overflows.
    fn of(&self, part: Tensor) -> Result<Tensor> {
        let (shape, num_overflows) = (part.shape.clone(), self.num_overflows.clone());
        Tensor::new(self.to, &shape, Self { source: part, to: self.to, num_overflows })
    }
}

impl Elements for Cast {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let mut input = Vec::new();
        self.source.read_to(region, &mut input)?;
        let count = numbers::cast(self.source.dtype, &input, self.to, out);
        self.num_overflows.fetch_add(count, Ordering::Relaxed);
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs(found)
    }

    fn blobs_within(&self, region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs_within(region, found)
    }

    fn is_buffered(&self) -> bool {
        self.source.elements.is_buffered()
    }

    fn block_bytes(&self) -> u64 {
        self.source.elements.block_bytes() * self.to.size() / self.source.dtype.size()
    }

    fn is_computed(&self) -> bool {
        self.source.elements.is_computed()
    }
}
