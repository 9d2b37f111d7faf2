//! The weighted mean of tensors of one shape.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use trainio_core::{Error, Result};
use trainio_cpu::vectorized;

use super::{Elements, Region, Tensor};
use crate::Dtype;
use crate::blob::Blob;
use crate::numbers::{self, BATCH};

/// The terms are added one after another, so memory depends on this and not on their number.
const BLOCK_ELEMENTS: u64 = 128 << 10;

/// The means that were not finite when they were read.
#[derive(Default)]
pub(crate) struct MeanCounts {
    /// Finite means that rounding made infinite.
    pub overflows: AtomicU64,
    /// Means of a NaN or an infinity.
    pub non_finite: AtomicU64,
}

struct Mean {
    terms: Vec<(Tensor, f64)>,
    to: Dtype,
    counts: Arc<MeanCounts>,
}

impl Tensor {
    /// The sum of each tensor times its weight, divided by the sum of the weights. The weights are
    /// finite and positive, and the tensors are floats of 16 bits or more.
    ///
    /// It is computed in float32, in the order of `terms`, and rounded once to `to`. Float64 is
    /// computed as such. An element that is the same in every term keeps its value.
    pub(crate) fn mean(
        mut terms: Vec<(Self, f64)>,
        to: Dtype,
        counts: &Arc<MeanCounts>,
    ) -> Result<Self> {
        let shape = terms.first().map(|(first, _)| first.shape.clone()).unwrap_or_default();
        let fits = |(it, _): &(Self, f64)| it.shape == shape && it.dtype.is_wide_float();
        if terms.is_empty() || !to.is_wide_float() || !terms.iter().all(fits) {
            return Err(Error::usage("a mean needs floats of one shape"));
        }
        // Scaling by a power of two changes no rounding. It brings the weights' sum below 1, so that
        // no sum of finite values overflows.
        let largest = terms.iter().map(|term| term.1).fold(0.0, f64::max);
        let exponent = (largest.to_bits() >> 52) as i32 - 1023;
        let unit = numbers::power_of_two(exponent.max(-1022));
        let count = (2 * terms.len().next_power_of_two()) as f64;
        terms.iter_mut().for_each(|term| term.1 = term.1 / unit / count);
        Self::new(to, &shape, Mean { terms, to, counts: counts.clone() })
    }
}

/// The running sums of one block.
#[derive(Default)]
struct Sums {
    stored: Vec<u8>,
    sums: Vec<f32>,
    /// The value that all terms so far have, or else NaN.
    common: Vec<f32>,
    tracks_common: bool,
}

impl Sums {
    fn add(&mut self, dtype: Dtype, weight: f32, is_first: bool) {
        let (mut values, tracks_common) = ([0.0; BATCH], self.tracks_common);
        let batches = self.sums.chunks_mut(BATCH).zip(self.common.chunks_mut(BATCH));
        let batches = batches.zip(self.stored.chunks(BATCH * dtype.size() as usize));
        vectorized(
            #[inline(always)]
            || {
                for ((sums, common), stored) in batches {
                    let values = &mut values[..sums.len()];
                    numbers::widen(dtype, stored, values);
                    if is_first {
                        // Negative zero is the one value whose addition changes nothing.
                        sums.fill(-0.0);
                    }
                    sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
                    if tracks_common && is_first {
                        common.copy_from_slice(values);
                    } else if tracks_common {
                        for (common, &value) in common.iter_mut().zip(&*values) {
                            *common = if *common == value { value } else { f32::NAN };
                        }
                    }
                }
            },
        );
    }

    /// Divides and rounds the sums.
    fn finish(&mut self, total: f32, to: Dtype, out: &mut [u8], counts: &MeanCounts) {
        let (mut means, tracks_common) = ([0.0; BATCH], self.tracks_common);
        let batches = self.sums.chunks_mut(BATCH).zip(self.common.chunks(BATCH));
        let batches = batches.zip(out.chunks_mut(BATCH * to.size() as usize));
        vectorized(
            #[inline(always)]
            || {
                for ((sums, common), out) in batches {
                    // A buffer of its own avoids masked stores, which are slow.
                    let means = &mut means[..sums.len()];
                    means.iter_mut().zip(sums.iter_mut()).for_each(|it| *it.0 = *it.1 / total);
                    if tracks_common {
                        for ((sum, &mean), &common) in sums.iter_mut().zip(&*means).zip(common) {
                            *sum = if common.is_nan() { mean } else { common };
                        }
                    }
                    let means = if tracks_common { &*sums } else { &*means };
                    let limit = half::f16::MAX.to_f32_const();
                    let is_small = means.iter().fold(true, |all, it| all & (it.abs() <= limit));
                    numbers::narrow(to, means, out);
                    if !is_small {
                        let before = means.iter().filter(|it| !it.is_finite()).count() as u64;
                        let (nans, infinities) = numbers::count_non_finite(to, out);
                        counts.non_finite.fetch_add(before, Ordering::Relaxed);
                        counts.overflows.fetch_add(nans + infinities - before, Ordering::Relaxed);
                    }
                }
            },
        );
    }
}

impl Mean {
    fn read_float64(&self, block: &Region, total: f64, out: &mut [u8]) -> Result<()> {
        let (mut stored, mut values, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        for (tensor, weight) in &self.terms {
            tensor.read_to(block, &mut stored)?;
            numbers::decode(tensor.dtype, &stored, &mut values);
            if sums.is_empty() {
                sums.extend(values.iter().map(|&value| (-0.0, Some(value))));
            }
            for ((sum, common), &value) in sums.iter_mut().zip(&values) {
                (*sum, *common) = (*sum + weight * value, common.filter(|&it| it == value));
            }
        }
        for (out, (sum, common)) in out.as_chunks_mut().0.iter_mut().zip(sums) {
            *out = common.unwrap_or(sum / total).to_le_bytes();
        }
        let (nans, infinities) = numbers::count_non_finite(Dtype::F64, out);
        self.counts.non_finite.fetch_add(nans + infinities, Ordering::Relaxed);
        Ok(())
    }
}

impl Elements for Mean {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        let total: f64 = self.terms.iter().map(|term| term.1).sum();
        // Rounding to 16 bits hides the error of the sum, and so gives back a common value by itself.
        let tracks_common = self.to.size() > 2 || self.terms.iter().any(|it| it.0.dtype != self.to);
        let mut sums = Sums { tracks_common, ..Sums::default() };
        for block in region.blocks(BLOCK_ELEMENTS) {
            let (count, part) = (block.volume() as usize, std::mem::take(&mut out));
            let (part, rest) = part.split_at_mut(count * self.to.size() as usize);
            out = rest;
            if self.to == Dtype::F64 {
                self.read_float64(&block, total, part)?;
                continue;
            }
            sums.sums.resize(count, 0.0);
            sums.common.resize(count, 0.0);
            for (number, (tensor, weight)) in self.terms.iter().enumerate() {
                tensor.read_to(&block, &mut sums.stored)?;
                sums.add(tensor.dtype, *weight as f32, number == 0);
            }
            sums.finish(total as f32, self.to, part, &self.counts);
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.terms.iter().try_for_each(|(tensor, _)| tensor.elements.blobs(found))
    }

    fn blobs_within(&self, region: &Region, found: &mut Vec<Blob>) -> Result<()> {
        self.terms.iter().try_for_each(|(tensor, _)| tensor.elements.blobs_within(region, found))
    }

    fn is_computed(&self) -> bool {
        true
    }
}
