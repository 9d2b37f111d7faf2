//! One lazily dequantised matrix. A read fetches only the codes and scales of its region.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use trainio_core::Result;

use super::kernel::{Codes, Kernel};
use crate::blob::Blob;
use crate::tensor::Elements;
use crate::{Dtype, Region, Tensor, numbers};

/// See [`Weight`](super::weight::Weight), which has checked that the parts fit each other.
pub(super) struct Matrix {
    pub codes: Codes,
    /// Rows on the first axis and columns on the second. A third axis holds a block of columns.
    pub stored: Tensor,
    pub tile: [u64; 2],
    pub scales: Tensor,
    pub zero_points: Option<ZeroPoints>,
    pub divisor: Option<Tensor>,
    pub to: Dtype,
    pub num_overflows: Arc<AtomicU64>,
}

pub(super) struct ZeroPoints {
    pub tensor: Tensor,
    /// Set if each int32 holds the points of several rows.
    pub bits_per_point: Option<u64>,
}

impl Elements for Matrix {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let [rows, columns] = [0, 1].map(|axis| region.offsets[axis]..region.end(axis));
        let tiles = [covering(&rows, self.tile[0]), covering(&columns, self.tile[1])];
        let (codes, num_skipped) = self.read_codes(&rows, &columns)?;
        let scales = self.read_scales(&tiles)?;
        let zero_points = self.zero_points.as_ref().map(|it| it.read(&tiles)).transpose()?;

        let (num_rows, num_tiles) = (len(&rows), len(&tiles[1]));
        let codes = codes.chunks_exact(codes.len() / num_rows);
        let out = out.chunks_exact_mut(out.len() / num_rows);
        let mut kernel = Kernel::new(self.codes, self.to, columns, self.tile[1], num_skipped);
        let (mut next_tile, mut next_change) = (0, rows.start);
        for ((row, codes), out) in rows.zip(codes).zip(out) {
            if row == next_change {
                let own = next_tile..next_tile + num_tiles;
                kernel.set_tiles(&scales[own.clone()], zero_points.as_ref().map(|it| &it[own]));
                next_tile += num_tiles;
                next_change = (row / self.tile[0] + 1) * self.tile[0];
            }
            kernel.row(codes, out);
        }
        self.num_overflows.fetch_add(kernel.num_overflows, Ordering::Relaxed);
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        let zero_points = self.zero_points.as_ref().map(|it| &it.tensor);
        let mut parts =
            [&self.stored, &self.scales].into_iter().chain(zero_points).chain(&self.divisor);
        parts.try_for_each(|part| part.blobs().map(|blobs| found.extend(blobs)))
    }

    fn is_computed(&self) -> bool {
        true
    }
}

impl Matrix {
    /// The stored bytes that hold a region, and how many codes precede the region in each row.
    fn read_codes(&self, rows: &Range<u64>, columns: &Range<u64>) -> Result<(Vec<u8>, usize)> {
        let mut region = self.stored.region();
        let unit_bytes = region.sizes[2..].iter().product::<u64>() * self.stored.dtype().size();
        let codes_per_unit = unit_bytes * 8 / self.codes.bits();
        let units = covering(columns, codes_per_unit);
        region.offsets[..2].copy_from_slice(&[rows.start, units.start]);
        region.sizes[..2].copy_from_slice(&[rows.end - rows.start, units.end - units.start]);
        let mut bytes = Vec::new();
        self.stored.read_to(&region, &mut bytes)?;
        Ok((bytes, (columns.start % codes_per_unit) as usize))
    }

    fn read_scales(&self, tiles: &[Range<u64>; 2]) -> Result<Vec<f32>> {
        let mut scales = read_grid(&self.scales, tiles)?;
        if self.scales.dtype() == Dtype::U8 {
            scales.iter_mut().for_each(|it| *it = numbers::power_of_two(*it as i32 - 127));
        }
        if let Some(divisor) = &self.divisor {
            let divisor = divisor.values()?[0] as f32;
            scales.iter_mut().for_each(|it| *it = (*it as f32 / divisor).into());
        }
        let unit = self.codes.unit();
        Ok(scales.into_iter().map(|it| narrowed(it * unit)).collect())
    }
}

impl ZeroPoints {
    fn read(&self, [rows, columns]: &[Range<u64>; 2]) -> Result<Vec<f32>> {
        let Some(bits) = self.bits_per_point else {
            let points = read_grid(&self.tensor, &[rows.clone(), columns.clone()])?;
            return Ok(points.into_iter().map(narrowed).collect());
        };
        let (per_word, width) = (32 / bits, len(columns));
        let words = read_grid(&self.tensor, &[covering(rows, per_word), columns.clone()])?;
        let mut points = Vec::with_capacity(len(rows) * width);
        for row in rows.clone() {
            let start = (row / per_word - rows.start / per_word) as usize * width;
            let shift = row % per_word * bits;
            let point = |word: i32| (word >> shift & ((1 << bits) - 1)) - (1 << (bits - 1));
            points.extend(words[start..][..width].iter().map(|&word| point(word as i32) as f32));
        }
        Ok(points)
    }
}

/// Reads these rows and columns of a tensor that may lack trailing axes of length one.
fn read_grid(tensor: &Tensor, ranges: &[Range<u64>; 2]) -> Result<Vec<f64>> {
    let mut region = tensor.region();
    for (axis, range) in ranges.iter().enumerate().take(region.sizes.len()) {
        (region.offsets[axis], region.sizes[axis]) = (range.start, range.end - range.start);
    }
    let (mut bytes, mut values) = (Vec::new(), Vec::new());
    tensor.read_to(&region, &mut bytes)?;
    numbers::decode(tensor.dtype(), &bytes, &mut values);
    Ok(values)
}

/// `value` as float32. A NaN loses its payload, as [`Kernel`] requires.
fn narrowed(value: f64) -> f32 {
    if value.is_nan() { f32::NAN } else { value as f32 }
}

/// The groups of `size` indexes that `range` touches.
fn covering(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start / size..range.end.div_ceil(size)
}

fn len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}
