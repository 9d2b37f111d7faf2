//! Statistics of every tensor's values, computed in one pass.

use trainio_core::{Progress, Result, Unit, parallel};
use trainio_store::Location;

use crate::contents::Contents;
use crate::damage::is_damage;
use crate::examine::{all_tensors, check_files, list};
use crate::numbers::{BATCH, decode};
use crate::{Inspection, Tensor, TensorInfo};

/// A value is an outlier if its magnitude is at least this many times its tensor's typical
/// magnitude; see [`Statistics::num_outliers`].
pub const OUTLIER_FACTOR: u64 = 128;
/// A tensor with fewer non-zero values is too small to have outliers.
const MIN_VALUES_FOR_OUTLIERS: u64 = 16;
const NUM_EXPONENTS: usize = 1 << 11;

/// The result of [`measure`].
#[derive(Clone, Debug)]
pub struct Measurement {
    /// What the checkpoint holds.
    pub inspection: Inspection,
    /// For each of [`Inspection::all_tensors`], its statistics, or the error if it is damaged.
    /// `None` for a tensor that is tied to an earlier one.
    pub statistics: Vec<Option<Result<Statistics>>>,
    /// The files beside the weights that are damaged or missing.
    pub faults: Vec<String>,
    /// What was not read, each with the reason.
    pub not_read: Vec<(String, String)>,
}

/// The values of one tensor. A complex number counts as two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Statistics {
    /// The number of NaNs.
    pub num_nan: u64,
    /// The number of infinities.
    pub num_infinite: u64,
    /// The least and the greatest finite value, if there is one.
    pub range: Option<[f64; 2]>,
    /// The root mean square of the finite values.
    pub rms: f64,
    /// The number of finite values whose magnitude is at least [`OUTLIER_FACTOR`] times the typical
    /// one. The typical magnitude is the smallest power of two above 90% of the non-zero
    /// magnitudes. Unlike a standard deviation, it is not affected by a few extreme values. For
    /// example, if nearly all values are 1.5, it is 2, and outliers start at 256.
    pub num_outliers: u64,
}

/// Like [`inspect`](crate::inspect), but also reads every tensor and computes its statistics.
pub fn measure(location: &Location, progress: &dyn Progress) -> Result<Measurement> {
    let contents = Contents::open(location)?;
    let (inspection, tensors, files) =
        (list(&contents), all_tensors(&contents), check_files(&contents)?);
    let untied = inspection.all_tensors().filter(|it| it.tied_to.is_none());
    progress.begin("reading tensors", Some(untied.map(|it| it.num_bytes).sum()), Unit::Bytes);
    let read = |(): &mut (), ((_, tensor), info): (&(String, Tensor), &TensorInfo)| {
        let found = info.tied_to.is_none().then(|| read_tensor(tensor, progress));
        match found {
            Some(Err(error)) if !is_damage(&error) => Err(error),
            other => Ok(other),
        }
    };
    let mut statistics = Vec::with_capacity(tensors.len());
    let keep = |found| {
        statistics.push(found);
        Ok(())
    };
    let items = tensors.iter().zip(inspection.all_tensors()).map(Ok);
    parallel::for_each_ordered(parallel::num_workers(None)?, items, || (), read, keep)?;
    Ok(Measurement { inspection, statistics, faults: files.faults, not_read: files.not_read })
}

fn read_tensor(tensor: &Tensor, progress: &dyn Progress) -> Result<Statistics> {
    let (mut tally, mut values) = (Tally::new(), Vec::new());
    tensor.stream(progress, |block| {
        for batch in block.chunks(BATCH * tensor.dtype().size() as usize) {
            decode(tensor.dtype(), batch, &mut values);
            tally.add(&values);
        }
        Ok(())
    })?;
    Ok(tally.finish())
}

struct Tally {
    /// A histogram of the binary exponents of the finite values. Zeros are counted at index 0.
    exponents: [u64; NUM_EXPONENTS],
    range: [f64; 2],
    sum_of_squares: f64,
    num_nan: u64,
    num_infinite: u64,
}

impl Tally {
    fn new() -> Self {
        let (exponents, range) = ([0; NUM_EXPONENTS], [f64::INFINITY, f64::NEG_INFINITY]);
        Self { exponents, range, sum_of_squares: 0.0, num_nan: 0, num_infinite: 0 }
    }

    fn add(&mut self, values: &[f64]) {
        let ([mut least, mut greatest], mut sum_of_squares) = (self.range, self.sum_of_squares);
        for &value in values {
            if value.is_finite() {
                self.exponents[(value.to_bits() >> 52) as usize % NUM_EXPONENTS] += 1;
                sum_of_squares += value * value;
                // `min` and `max` would look for NaNs again.
                least = if value < least { value } else { least };
                greatest = if value > greatest { value } else { greatest };
            } else if value.is_nan() {
                self.num_nan += 1;
            } else {
                self.num_infinite += 1;
            }
        }
        (self.range, self.sum_of_squares) = ([least, greatest], sum_of_squares);
    }

    fn finish(&self) -> Statistics {
        let num_finite: u64 = self.exponents.iter().sum();
        Statistics {
            num_nan: self.num_nan,
            num_infinite: self.num_infinite,
            range: (num_finite > 0).then_some(self.range),
            rms: (self.sum_of_squares / num_finite.max(1) as f64).sqrt(),
            num_outliers: self.count_outliers(),
        }
    }

    fn count_outliers(&self) -> u64 {
        let sizes = &self.exponents[1..];
        let (num_values, mut seen) = (sizes.iter().sum::<u64>(), 0);
        if num_values < MIN_VALUES_FOR_OUTLIERS {
            return 0;
        }
        let num_in_bulk = num_values - num_values.div_ceil(10);
        let bulk = sizes.iter().take_while(|&&count| {
            let is_needed = seen < num_in_bulk;
            seen += count;
            is_needed
        });
        sizes.iter().skip(bulk.count() + OUTLIER_FACTOR.ilog2() as usize).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(ordinary: f64, count: usize, others: &[f64]) -> Statistics {
        let mut tally = Tally::new();
        tally.add(&vec![ordinary; count]);
        tally.add(others);
        tally.finish()
    }

    #[test]
    fn values_that_are_not_finite_are_counted_and_left_out() {
        let found = of(3.0, 1, &[f64::NAN, -3.0, f64::INFINITY, f64::NEG_INFINITY]);
        let range = Some([-3.0, 3.0]);
        assert_eq!(
            found,
            Statistics { num_nan: 1, num_infinite: 2, range, rms: 3.0, num_outliers: 0 }
        );
        assert_eq!(of(f64::NAN, 2, &[]), Statistics { num_nan: 2, ..Statistics::default() });
    }

    #[test]
    fn an_outlier_is_measured_against_the_bulk() {
        // The least power of two above 1.5 is 2.
        assert_eq!(of(1.5, 1000, &[255.9, 256.0, -256.0]).num_outliers, 2);
        assert_eq!(of(1.5, 1000, &[1e300; 10]).num_outliers, 10);
        assert_eq!(of(1.5, 1000, &[1e300; 100]).num_outliers, 100);
        assert_eq!(of(1.5, 1000, &[1e300; 200]).num_outliers, 0);
        assert_eq!(of(1.5, 15, &[1e3]).num_outliers, 1);
        assert_eq!(of(1.5, 14, &[1e3]).num_outliers, 0);
        assert_eq!(of(0.0, 10_000, &[1.0; 20]).num_outliers, 0);
    }
}
