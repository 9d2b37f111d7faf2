//! Several datasets as one. Each sample comes from one of them, in shares that may change by stage.

mod stages;

use std::ops::Range;
use std::sync::Arc;

use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, ErrorKind, Progress, Result, Sample};
use trainio_store::{Fingerprint, Prefetch};

use crate::{
    Batch, Dataset, Field, Identity, Measure, Provenance, SourceSummary, Traits, megatron, stable,
};

/// A blend of datasets that have the same settings. Clones share the sources.
pub struct Blend<D> {
    pub(crate) sources: Arc<[Member<D>]>,
    pub(crate) order: BlendOrder,
    /// `u64::MAX` if it has no end.
    pub(crate) num_samples: u64,
    /// Whether batches have `dataset_id`, the number of each sample's source.
    pub(crate) has_source_numbers: bool,
    /// Whether any source is remote.
    pub(crate) is_remote: bool,
}

/// One source of a blend.
pub(crate) struct Member<D> {
    /// The path as the user gave it.
    pub path: String,
    /// The hash of its content, with `#2` and so on if the blend lists that content again.
    pub id: String,
    pub dataset: D,
}

impl<D> Member<D> {
    /// A source whose `content` the blend has listed `num_earlier` times before.
    pub(crate) fn new(
        path: String,
        (content, num_earlier): (Fingerprint, u64),
        dataset: D,
    ) -> Self {
        let id = match num_earlier {
            0 => content.to_string(),
            _ => format!("{content}#{}", num_earlier + 1),
        };
        Self { path, id, dataset }
    }
}

/// Which source each sample comes from.
#[derive(Clone)]
pub(crate) enum BlendOrder {
    Single,
    /// The weights are normalised, and `None` if the user gave none.
    Megatron(Arc<megatron::Blend>, Option<Vec<f64>>),
    Stable(Arc<stable::Schedule>),
}

impl<D> Clone for Blend<D> {
    fn clone(&self) -> Self {
        Self { sources: self.sources.clone(), order: self.order.clone(), ..*self }
    }
}

impl<D> Blend<D> {
    /// The source of a sample, and how many samples that source has given before.
    pub(crate) fn locate(&self, number: u64) -> Result<(usize, u64)> {
        if number >= self.num_samples {
            let (number, length) = (grouped(number), counted(self.num_samples, "sample"));
            let message = format!("no sample {number}: the dataset has {length}");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(match &self.order {
            BlendOrder::Single => (0, number),
            BlendOrder::Megatron(blend, _) => blend.locate(number),
            BlendOrder::Stable(schedule) => schedule.locate(number),
        })
    }

    /// How many of the first `num_samples` samples each source gives.
    pub(crate) fn counts(&self, num_samples: u64) -> Vec<u64> {
        match &self.order {
            BlendOrder::Single => vec![num_samples],
            BlendOrder::Megatron(blend, _) => blend.counts(num_samples),
            BlendOrder::Stable(schedule) => schedule.counts(num_samples),
        }
    }

    fn by_source(&self, numbers: &[u64]) -> Result<Vec<SourceRows>> {
        let located = numbers.iter().zip(0..).map(|(&it, row)| Ok((self.locate(it)?, row)));
        let mut located = located.collect::<Result<Vec<((usize, u64), usize)>>>()?;
        located.sort_by_key(|((source, _), _)| *source);
        let groups = located.chunk_by(|a, b| a.0.0 == b.0.0).map(|group| {
            let (samples, rows) = group.iter().map(|&((_, sample), row)| (sample, row)).unzip();
            (group[0].0.0, samples, rows)
        });
        Ok(groups.collect())
    }
}

/// A source's index, the numbers of its samples in a batch, and the rows that they fill.
type SourceRows = (usize, Vec<u64>, Vec<usize>);

impl<D: Dataset + 'static> Dataset for Blend<D> {
    fn num_samples(&self) -> u64 {
        self.num_samples
    }

    fn traits(&self) -> Traits {
        let first = self.sources[0].dataset.traits();
        Traits { is_one_epoch: false, is_remote: self.is_remote, padding_number: 0, ..first }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        // All remote samples are fetched concurrently, so the batch waits for one round trip.
        let fetched = self.prefetch(numbers);
        fetched.wait()?;
        let mut samples = vec![Sample::default(); numbers.len()];
        for (source, numbers, rows) in self.by_source(numbers)? {
            for (mut sample, row) in
                self.sources[source].dataset.read(&numbers)?.into_iter().zip(rows)
            {
                sample.origin.source = source as u32;
                samples[row] = sample;
            }
        }
        Ok(samples)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        let sources = self.has_source_numbers.then(|| {
            let sources = samples.iter().map(|sample| sample.origin.source as i16);
            ("dataset_id", Field::I16(sources.collect(), vec![samples.len()]))
        });
        let mut batch = self.sources[0].dataset.collate(samples)?;
        batch.fields.extend(sources);
        Ok(batch)
    }

    fn measure(&self, sample: Sample) -> Result<Measure> {
        self.sources[0].dataset.measure(sample)
    }

    fn prefetch(&self, numbers: &[u64]) -> Prefetch {
        let groups = self.is_remote.then(|| self.by_source(numbers).ok()).flatten();
        let groups = groups.into_iter().flatten();
        groups.map(|(source, numbers, _)| self.sources[source].dataset.prefetch(&numbers)).collect()
    }

    fn provenance(&self, number: u64) -> Result<Provenance> {
        let (source, number) = self.locate(number)?;
        Ok(Provenance { source, ..self.sources[source].dataset.provenance(number)? })
    }

    fn summary(
        &self,
        numbers: Range<u64>,
        run_length: u64,
        progress: &dyn Progress,
    ) -> Result<Vec<SourceSummary>> {
        let end = numbers.end.min(self.num_samples);
        let length = if self.num_samples == u64::MAX { run_length } else { self.num_samples };
        let [before, after, in_all] =
            [numbers.start.min(end), end, length].map(|edge| self.counts(edge));
        let mut summaries = Vec::new();
        for (at, source) in self.sources.iter().enumerate() {
            summaries.extend(source.dataset.summary(
                before[at]..after[at],
                in_all[at],
                progress,
            )?);
        }
        Ok(summaries)
    }

    fn identity(&self) -> Identity {
        let mut identity = self.sources[0].dataset.identity();
        identity.insert(stages::KEY.into(), json!(self.saved_stages()));
        identity
    }

    fn resumed(&self, saved: &Identity, num_consumed: u64) -> Result<Option<Arc<dyn Dataset>>> {
        Ok(Some(Arc::new(self.continuing(saved, num_consumed)?)))
    }
}
