//! A tensor that is assembled from chunks.

use std::hash::{BuildHasher, RandomState};

use trainio_core::{Error, Result};

use super::region::{copy, is_contiguous};
use super::region_index::RegionIndex;
use super::{Elements, Region, Tensor, dense_strides};
use crate::Dtype;
use crate::blob::Blob;

pub(super) struct Chunks {
    width: u64,
    places: Vec<Region>,
    chunks: Vec<Tensor>,
    index: RegionIndex,
    is_computed: bool,
    is_buffered: bool,
}

impl Chunks {
    fn new(dtype: Dtype, chunks: Vec<(Region, Tensor)>) -> Self {
        let (places, chunks): (Vec<_>, Vec<_>) = chunks.into_iter().unzip();
        Self {
            width: dtype.size(),
            index: RegionIndex::new(&places),
            is_computed: chunks.iter().any(|chunk| chunk.elements.is_computed()),
            is_buffered: chunks.iter().all(|chunk| chunk.elements.is_buffered()),
            places,
            chunks,
        }
    }

    /// The chunk that holds all of `region`, and where the region lies in it.
    pub(super) fn holding(&self, region: &Region) -> Option<(&Tensor, Region)> {
        let [only] = self.index.find(&self.places, region, 2)[..] else { return None };
        Some((&self.chunks[only], region.within(&self.places[only])))
    }

    /// Each chunk that overlaps `region`, with its place and the part that the two share.
    fn overlapping(&self, region: &Region) -> impl Iterator<Item = (&Tensor, &Region, Region)> {
        self.index.find(&self.places, region, usize::MAX).into_iter().filter_map(|number| {
            let place = &self.places[number];
            Some((&self.chunks[number], place, place.intersection(region)?))
        })
    }
}

impl Tensor {
    /// Joins chunks, each given with its offsets, that cover `shape` exactly once.
    pub fn tiled(dtype: Dtype, shape: &[u64], chunks: Vec<(Vec<u64>, Self)>) -> Result<Self> {
        let place = |(offsets, chunk): (_, Self)| {
            let region = Region { offsets, sizes: chunk.shape().to_vec() };
            if chunk.dtype() != dtype {
                return Err(Error::bad_input(format!("a chunk is {chunk}, not {dtype}")));
            }
            Ok((region, chunk))
        };
        let mut chunks = chunks.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        check_tiling(shape, chunks.iter().map(|(region, _)| region))?;
        chunks.retain(|(region, _)| region.volume() > 0);
        match &chunks[..] {
            [(_, only)] => Ok(only.clone()),
            _ => Self::new(dtype, shape, Chunks::new(dtype, chunks)),
        }
    }
}

/// Fails unless `boxes` cover `shape` exactly once.
pub(crate) fn check_tiling<'a>(
    shape: &[u64],
    boxes: impl Iterator<Item = &'a Region>,
) -> Result<()> {
    // Each index on each axis gets a random weight. The chunks' weights then add up to the whole
    // tensor's only if they cover it exactly once. This takes linear time, whereas comparing all
    // pairs of chunks would be quadratic.
    const PRIME: u128 = (1 << 61) - 1;
    let random = RandomState::new();
    let weight = |region: &Region| {
        (0..shape.len()).fold(1, |weight, axis| {
            let before = |place: u64| u128::from(random.hash_one((axis, place))) % PRIME;
            weight * (PRIME + before(region.end(axis)) - before(region.offsets[axis])) % PRIME
        })
    };
    let (whole, mut volume, mut sum) = (Region::whole(shape), 0_u64, 0);
    for region in boxes.filter(|region| region.volume() > 0) {
        if !region.fits(shape) {
            let Region { offsets, sizes } = region;
            let message = format!("a chunk of {sizes:?} at {offsets:?} lies outside {shape:?}");
            return Err(Error::bad_input(message));
        }
        volume = volume.saturating_add(region.volume());
        sum = (sum + weight(region)) % PRIME;
    }
    let fault = match volume.cmp(&whole.volume()) {
        std::cmp::Ordering::Less => "leave gaps",
        std::cmp::Ordering::Greater => "overlap",
        std::cmp::Ordering::Equal if sum != weight(&whole) => "overlap and leave gaps",
        std::cmp::Ordering::Equal => return Ok(()),
    };
    let total = whole.volume();
    Err(Error::bad_input(format!("its chunks {fault}: they hold {volume} elements of {total}")))
}

impl Elements for Chunks {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (strides, mut buffer) = (dense_strides(&region.sizes), Vec::new());
        for (chunk, place, shared) in self.overlapping(region) {
            let out = &mut out[(shared.within(region).start(&strides) * self.width) as usize..];
            let wanted = shared.within(place);
            if is_contiguous(&shared.sizes, &strides) {
                chunk.read(&wanted, &mut out[..(shared.volume() * self.width) as usize])?;
            } else {
                chunk.read_to(&wanted, &mut buffer)?;
                let from = (&buffer[..], &dense_strides(&shared.sizes)[..]);
                copy(&shared.sizes, self.width as usize, from, (out, &strides));
            }
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.chunks.iter().try_for_each(|chunk| chunk.elements.blobs(found))
    }

    fn blobs_within(&self, region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.overlapping(region).try_for_each(|(chunk, place, shared)| {
            chunk.elements.blobs_within(&shared.within(place), found)
        })
    }

    fn is_computed(&self) -> bool {
        self.is_computed
    }

    fn is_buffered(&self) -> bool {
        self.is_buffered
    }
}
