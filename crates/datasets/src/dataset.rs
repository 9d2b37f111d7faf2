//! The dataset trait: a pure function from sample number to sample.

use std::ops::Range;
use std::sync::Arc;

use trainio_core::{Progress, Result, Sample};
use trainio_store::Prefetch;

use crate::identity::{Identity, check_same};
use crate::{Batch, Counts, Measure, Provenance, SourceSummary};

/// Reads samples by number, and collates them into batches.
///
/// [`Blend`](crate::Blend) and [`Shuffled`](crate::Shuffled) wrap any dataset, and are datasets
/// themselves. Any thread or forked process may use one.
pub trait Dataset: Send + Sync {
    /// How many samples there are.
    fn num_samples(&self) -> u64;

    /// What a loader must know in order to serve them.
    fn traits(&self) -> Traits;

    /// The samples with these numbers.
    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>>;

    /// Joins samples into the arrays that a trainer expects.
    fn collate(&self, samples: Vec<Sample>) -> Result<Batch>;

    /// What a batch will hold of this sample, and what it costs a model.
    fn measure(&self, sample: Sample) -> Result<Measure> {
        Ok(Measure::of(&sample))
    }

    /// Starts to fetch these samples if they are remote. It does not wait, and it leaves any error
    /// for [`Dataset::read`] to report.
    fn prefetch(&self, numbers: &[u64]) -> Prefetch;

    /// The documents in a sample.
    fn provenance(&self, number: u64) -> Result<Provenance>;

    /// Summarises what these samples take from each source, in a run of `run_length` samples.
    fn summary(
        &self,
        numbers: Range<u64>,
        run_length: u64,
        progress: &dyn Progress,
    ) -> Result<Vec<SourceSummary>>;

    /// Everything that decides the samples, and nothing that depends on a path.
    fn identity(&self) -> Identity;

    /// Checks that this dataset can continue one with the identity `saved`, which has served
    /// `num_consumed` samples. Returns the dataset to continue with, if that is not this one.
    fn resumed(&self, saved: &Identity, _num_consumed: u64) -> Result<Option<Arc<dyn Dataset>>> {
        check_same(saved, &self.identity()).map(|()| None)
    }

    /// The batch of these samples. `None` stands for a padding sample, which has no loss.
    fn batch(&self, numbers: &[Option<u64>]) -> Result<Batch> {
        self.collate(read_padded(self, numbers)?)
    }

    /// The measure of each of these samples. `None` stands for a padding sample, which counts only
    /// where a reproduced defect gives it a loss.
    fn measures(&self, numbers: &[Option<u64>]) -> Result<Vec<Measure>> {
        let measure = |(sample, number): (Sample, &Option<u64>)| {
            let mut measure = self.measure(sample)?;
            if number.is_none() {
                let Counts { num_trained_tokens, .. } = measure.counts;
                measure.counts = Counts { num_trained_tokens, ..Counts::default() };
            }
            Ok(measure)
        };
        read_padded(self, numbers)?.into_iter().zip(numbers).map(measure).collect()
    }
}

fn read_padded(dataset: &(impl Dataset + ?Sized), numbers: &[Option<u64>]) -> Result<Vec<Sample>> {
    let traits = dataset.traits();
    let mut samples = dataset.read(&traits.with_padding(numbers))?;
    for (sample, _) in samples.iter_mut().zip(numbers).filter(|(_, it)| it.is_none()) {
        traits.make_padding(sample);
    }
    Ok(samples)
}

/// How a dataset is to be served.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// The tokens in a sample, by which a step schedule turns tokens into samples.
    pub seq_length: Option<u64>,
    /// Whether the samples are in stored order, so that the loader makes epochs and shuffles them.
    /// Otherwise they are already the stream of a whole run.
    pub is_one_epoch: bool,
    /// Whether the numbers go on past the length. A loader's second epoch then reads the next ones.
    pub is_endless: bool,
    /// Whether this is a validation or test split.
    pub is_for_evaluation: bool,
    /// Whether sample numbers mean what they mean in Megatron and NeMo.
    pub has_megatron_order: bool,
    /// Whether samples are read over a network, so that they are worth fetching ahead.
    pub is_remote: bool,
    /// The number of the sample whose tokens are copied into padding samples.
    pub padding_number: u64,
    /// Whether a padding sample is trained on. That is a defect of NeMo, kept only on request.
    pub trains_padding: bool,
    /// The counts of every sample, if they are known without reading it.
    pub fixed_counts: Option<Counts>,
    /// Whether all samples cost a model the same, so that there is nothing to balance.
    pub has_fixed_cost: bool,
}

impl Traits {
    /// The numbers of the samples to read for a batch, in which `None` is padding.
    pub fn with_padding(&self, numbers: &[Option<u64>]) -> Vec<u64> {
        numbers.iter().map(|number| number.unwrap_or(self.padding_number)).collect()
    }

    pub(crate) fn make_padding(&self, sample: &mut Sample) {
        if !self.trains_padding {
            sample.make_padding();
        }
    }
}
