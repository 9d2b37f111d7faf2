//! Turns a dataset in stored order into the stream of a whole run, shuffled epoch by epoch.

use std::ops::Range;

use serde_json::json;
use trainio_core::display::counted;
use trainio_core::options::to_table;
use trainio_core::{Error, ErrorKind, Progress, Result, Sample};
use trainio_shuffle::EpochOrder;
use trainio_shuffle::keyed::Key;
use trainio_store::Prefetch;

use crate::{Batch, Dataset, Identity, Measure, Provenance, SourceSummary, Traits, stable};

/// Shuffled epochs of a dataset. Without a length, it passes the dataset through unchanged, and a
/// loader makes the epochs.
#[derive(Clone)]
pub struct Shuffled<D> {
    inner: D,
    order: EpochOrder,
    num_samples: u64,
    seed: Option<u32>,
}

impl<D: Dataset> Shuffled<D> {
    /// Epochs without end, as one source of a blend with `seed`. `inner` must not be empty.
    pub(crate) fn endless(inner: D, seed: u32, key: Key) -> Self {
        let order = EpochOrder::Keyed(inner.num_samples(), key);
        Self { inner, order, num_samples: u64::MAX, seed: Some(seed) }
    }

    /// The first `length` samples of epochs of `inner`, shuffled as NeMo shuffles them.
    pub(crate) fn epochs(inner: D, length: Option<u64>, seed: u32) -> Result<Self> {
        let epoch = inner.num_samples();
        let Some(num_samples) = length else {
            return Ok(Self {
                inner,
                order: EpochOrder::Stored(epoch),
                num_samples: epoch,
                seed: None,
            });
        };
        let Some(epoch) = u32::try_from(epoch).ok().filter(|&epoch| epoch > 0) else {
            return Err(Error::bad_input(format!(
                "cannot draw `max_num_samples` from {epoch} packs"
            )));
        };
        let order = num_samples.try_into().ok().and_then(|it| EpochOrder::numpy(epoch, it, seed));
        let too_large = || Error::usage(format!("`max_num_samples` of {num_samples} is too large"));
        Ok(Self { inner, order: order.ok_or_else(too_large)?, num_samples, seed: Some(seed) })
    }

    fn stored(&self, numbers: &[u64]) -> Result<Vec<u64>> {
        let stored = |&number: &u64| match number < self.num_samples {
            true => Ok(self.order.get(number)),
            false => Err(out_of_range(number.into(), self.num_samples)),
        };
        numbers.iter().map(stored).collect()
    }
}

pub(crate) fn out_of_range(index: i128, length: u64) -> Error {
    Error::new(
        ErrorKind::OutOfRange,
        format!("index {index} is outside {}", counted(length, "item")),
    )
}

impl<D: Dataset> Dataset for Shuffled<D> {
    fn num_samples(&self) -> u64 {
        self.num_samples
    }

    fn traits(&self) -> Traits {
        let (inner, is_one_epoch) = (self.inner.traits(), self.seed.is_none());
        Traits {
            is_one_epoch,
            // A user who gives a length has asked for epochs, even of a validation file.
            is_for_evaluation: is_one_epoch && inner.is_for_evaluation,
            padding_number: self.num_samples.saturating_sub(1),
            // NeMo marks padding by a negative index, and loses the sign when it shuffles.
            trains_padding: !is_one_epoch && inner.trains_padding,
            ..inner
        }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        self.inner.read(&self.stored(numbers)?)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        self.inner.collate(samples)
    }

    fn measure(&self, sample: Sample) -> Result<Measure> {
        self.inner.measure(sample)
    }

    fn prefetch(&self, numbers: &[u64]) -> Prefetch {
        self.stored(numbers).map(|stored| self.inner.prefetch(&stored)).unwrap_or_default()
    }

    fn provenance(&self, number: u64) -> Result<Provenance> {
        let found = self.inner.provenance(self.stored(&[number])?[0])?;
        Ok(match self.order {
            EpochOrder::Keyed(length, _) => {
                Provenance { sample_in_source: number, epoch: Some(number / length), ..found }
            }
            _ => found,
        })
    }

    fn summary(
        &self,
        numbers: Range<u64>,
        run_length: u64,
        progress: &dyn Progress,
    ) -> Result<Vec<SourceSummary>> {
        self.inner.summary(numbers, run_length, progress)
    }

    fn identity(&self) -> Identity {
        let seed = self.seed.map(|seed| ("seed".to_owned(), seed.into()));
        let own = match self.order {
            // A blend records the content of its sources stage by stage.
            EpochOrder::Keyed(..) => {
                to_table(&json!({"kind": "blend", "order_version": stable::VERSION}))
            }
            _ => self.inner.identity(),
        };
        own.into_iter().chain(seed).collect()
    }
}
