//! Rectangular regions of a tensor, and copies between strided layouts.

use serde::{Deserialize, Serialize};

/// A rectangular region of a tensor, given by an offset and a size on each axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Region {
    /// The first index on each axis.
    pub offsets: Vec<u64>,
    /// The length on each axis.
    pub sizes: Vec<u64>,
}

impl Region {
    /// All of a tensor of this shape.
    pub fn whole(shape: &[u64]) -> Self {
        Self { offsets: vec![0; shape.len()], sizes: shape.to_vec() }
    }

    /// The number of elements.
    pub fn volume(&self) -> u64 {
        self.sizes.iter().fold(1, |volume, &size| size.saturating_mul(volume))
    }

    /// Whether this lies within a tensor of this shape.
    pub fn fits(&self, shape: &[u64]) -> bool {
        [self.offsets.len(), self.sizes.len()] == [shape.len(); 2]
            && (0..shape.len()).all(|axis| self.end(axis) <= shape[axis])
    }

    /// Splits this region into blocks of at most `max_elements`, in row-major order.
    pub fn blocks(&self, max_elements: u64) -> impl Iterator<Item = Self> + Send + use<> {
        let (whole, mut room) = (self.clone(), max_elements.max(1));
        let mut steps = whole.sizes.clone();
        for step in steps.iter_mut().rev() {
            let taken = room.min(*step).max(1);
            room = if taken == *step { room / taken } else { 1 };
            *step = taken;
        }
        let mut next = (whole.volume() > 0).then(|| whole.offsets.clone());
        std::iter::from_fn(move || {
            let offsets = next.take()?;
            let axes = 0..offsets.len();
            let size = |axis: usize| steps[axis].min(whole.end(axis) - offsets[axis]);
            let sizes: Vec<u64> = axes.clone().map(size).collect();
            let open = axes.rev().find(|&axis| offsets[axis] + sizes[axis] < whole.end(axis));
            next = open.map(|axis| {
                let moved = [offsets[axis] + sizes[axis]];
                [&offsets[..axis], &moved, &whole.offsets[axis + 1..]].concat()
            });
            Some(Self { offsets, sizes })
        })
    }

    pub(crate) fn end(&self, axis: usize) -> u64 {
        self.offsets[axis].saturating_add(self.sizes[axis])
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (0..self.sizes.len()).all(|axis| {
            self.offsets[axis].max(other.offsets[axis]) < self.end(axis).min(other.end(axis))
        })
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let axes = 0..self.sizes.len();
        let start = |axis: usize| self.offsets[axis].max(other.offsets[axis]);
        let size = |axis| self.end(axis).min(other.end(axis)) - start(axis);
        self.overlaps(other).then(|| Self {
            offsets: axes.clone().map(start).collect(),
            sizes: axes.map(size).collect(),
        })
    }

    /// This region, with offsets relative to `outer`, which contains it.
    pub(crate) fn within(&self, outer: &Self) -> Self {
        let offsets = self.offsets.iter().zip(&outer.offsets).map(|(own, outer)| own - outer);
        Self { offsets: offsets.collect(), sizes: self.sizes.clone() }
    }

    /// The offset of the first element, in a layout with these strides.
    pub(crate) fn start(&self, strides: &[u64]) -> u64 {
        self.offsets.iter().zip(strides).map(|(offset, stride)| offset * stride).sum()
    }
}

/// The strides of a dense row-major layout, in elements.
pub(crate) fn dense_strides(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1_u64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

/// Whether a region with these sizes and strides is contiguous in row-major order.
pub(crate) fn is_contiguous(sizes: &[u64], strides: &[u64]) -> bool {
    sizes.iter().zip(strides).zip(dense_strides(sizes)).all(|((&n, &a), b)| n == 1 || a == b)
}

/// The number of stored elements from a region's first element to its last, including the gaps.
/// `None` if that overflows.
pub(crate) fn span(sizes: &[u64], strides: &[u64]) -> Option<u64> {
    if sizes.contains(&0) {
        return Some(0);
    }
    let add = |span: u64, (size, stride): (&u64, &u64)| {
        span.checked_add((size - 1).checked_mul(*stride)?)
    };
    sizes.iter().zip(strides).try_fold(1, add)
}

/// Copies a region from one strided layout to another. Each element has `width` bytes.
pub(crate) fn copy(sizes: &[u64], width: usize, from: (&[u8], &[u64]), to: (&mut [u8], &[u64])) {
    let ((input, steps_in), (output, steps_out)) = (from, to);
    let Some((&count, inner)) = sizes.split_first() else {
        return output[..width].copy_from_slice(&input[..width]);
    };
    let count = count as usize;
    // The stride of an axis of length one is never used, and may be anything.
    let [step_in, step_out] =
        [steps_in[0], steps_out[0]].map(|step| if count > 1 { step as usize * width } else { 0 });
    if !inner.is_empty() {
        for index in 0..count {
            let from = (&input[index * step_in..], &steps_in[1..]);
            copy(inner, width, from, (&mut output[index * step_out..], &steps_out[1..]));
        }
    } else if [step_in, step_out] == [width; 2] {
        output[..count * width].copy_from_slice(&input[..count * width]);
    } else {
        let row = match width {
            1 => copy_row::<1>,
            2 => copy_row::<2>,
            4 => copy_row::<4>,
            8 => copy_row::<8>,
            _ => copy_row::<16>,
        };
        row(count, input, step_in, output, step_out);
    }
}

fn copy_row<const N: usize>(count: usize, from: &[u8], step_in: usize, to: &mut [u8], step: usize) {
    for index in 0..count {
        to[index * step..][..N].copy_from_slice(&from[index * step_in..][..N]);
    }
}
