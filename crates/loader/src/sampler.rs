//! Which samples each rank gets in each micro batch.
//!
//! A step is a contiguous range of the stream. Except under the cyclic sampler, the sample at a
//! position depends on neither the ranks nor the batch sizes, which only decide who gets it.

use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_core::options::to_table;
use trainio_core::{Error, Result};
use trainio_datasets::{Dataset, Identity};
use trainio_shuffle::keyed::Key;
use trainio_shuffle::{EpochOrder, torch_randperm};

use crate::schedule::check_size;
use crate::{LoaderOptions, SamplerKind, Schedule};

/// The version of the shuffle of packs. A release that changes it refuses older states.
const SHUFFLE_VERSION: u32 = 1;
const DEFAULT_SEED: u64 = 1234;
/// No run gets this far, and sums of positions below it cannot overflow.
pub(crate) const MAX_POSITION: u64 = 1 << 62;

/// The sample numbers of one micro batch. `None` is a padding sample.
pub type Samples = Vec<Option<u64>>;

/// A position in the run, the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    /// The samples in the steps before this one.
    pub consumed: u64,
    /// The micro batch within the step.
    pub micro_batch: u64,
}

#[derive(Clone, Debug)]
enum Stream {
    /// The samples in order, as far as they fill a step.
    Once,
    /// The samples in order, without end. An epoch has the dataset's length.
    Endless,
    /// The samples in order, with padding up to the end of the last step.
    Evaluation,
    /// Endless epochs, each shuffled if there is a seed. A step may span two.
    Epochs { seed: Option<u64> },
    /// Megatron's cyclic sampler, with the shuffle of the epoch last asked for.
    Cyclic { seed: u64, latest: Option<(u64, Vec<u32>)> },
}

/// Divides a stream of samples among the ranks of a data-parallel group.
#[derive(Clone, Debug)]
pub struct Sampler {
    stream: Stream,
    schedule: Schedule,
    num_samples: u64,
    micro_batch_size: u64,
    dp_size: u64,
    is_strided: bool,
}

impl Sampler {
    /// Checks the options against each other and against the dataset.
    pub fn new(dataset: &dyn Dataset, options: &LoaderOptions) -> Result<Self> {
        let (micro_batch_size, dp_size) = (options.micro_batch_size, options.dp_size.unwrap_or(1));
        check_size("micro_batch_size", micro_batch_size)?;
        check_size("dp_size", dp_size)?;
        let stream = Self::stream(dataset, options)?;
        let schedule = options.batch_sizes().schedule(dataset.traits().seq_length)?;
        let schedule = match (schedule, &stream) {
            (Some(schedule), Stream::Evaluation) => Schedule::constant(schedule.last_size())?,
            (Some(schedule), _) => schedule,
            (None, _) => Schedule::constant(micro_batch_size * dp_size)?,
        };
        let (num_samples, is_strided) =
            (dataset.num_samples(), options.sampler == SamplerKind::Batch);
        let sampler = Self { stream, schedule, num_samples, micro_batch_size, dp_size, is_strided };
        // Earlier sizes are checked once the position is known: a resumed run may be past them.
        sampler.check_divides(sampler.schedule.last_size(), None)?;
        sampler.check_length()?;
        Ok(sampler)
    }

    fn stream(dataset: &dyn Dataset, options: &LoaderOptions) -> Result<Stream> {
        let is_cyclic = options.sampler == SamplerKind::Cyclic;
        // Asking to shuffle a file of packs says that it is training data, whichever file it is.
        let shuffles_packs =
            dataset.traits().is_one_epoch && (is_cyclic || options.shuffle == Some(true));
        let is_evaluation = options
            .evaluation
            .unwrap_or_else(|| !shuffles_packs && dataset.traits().is_for_evaluation);
        let refuse = |message: &str, hint: &str| Err(Error::usage(message).with_hint(hint));
        if is_evaluation {
            if is_cyclic || options.shuffle == Some(true) {
                let message =
                    "an evaluation reads each sample once, in order, so it cannot shuffle";
                return refuse(message, "set `evaluation` to false to read this as training data");
            }
            return Ok(Stream::Evaluation);
        }
        if is_cyclic {
            if options.shuffle == Some(false) {
                return refuse("the cyclic sampler always shuffles", "use the sampler `single`");
            }
            return Ok(Stream::Cyclic { seed: options.seed.unwrap_or(0), latest: None });
        }
        if dataset.traits().is_one_epoch {
            let seed = options.seed.unwrap_or(DEFAULT_SEED);
            return Ok(Stream::Epochs { seed: options.shuffle.unwrap_or(true).then_some(seed) });
        }
        if options.shuffle.is_some() || options.seed.is_some() {
            let message = "`shuffle` and `seed` do nothing here: this dataset shuffles itself";
            return refuse(message, "give the seed to `build_datasets` or `PackedDataset`");
        }
        Ok(if dataset.traits().is_endless { Stream::Endless } else { Stream::Once })
    }

    fn check_length(&self) -> Result<()> {
        let needed = match self.stream {
            Stream::Once => self.schedule.size_at(0),
            Stream::Cyclic { .. } => self.round_size(),
            Stream::Endless | Stream::Evaluation | Stream::Epochs { .. } => 1,
        };
        if self.num_samples < needed {
            let found = counted(self.num_samples, "sample");
            return Err(Error::bad_input(format!(
                "the dataset has {found}, too few for one batch of {needed}"
            ))
            .with_hint("raise `num_samples`, or lower the batch size"));
        }
        let is_cyclic = matches!(self.stream, Stream::Cyclic { .. });
        if is_cyclic && self.epoch_size() / self.dp_size > u32::MAX.into() {
            return Err(Error::unsupported("the cyclic sampler takes under 2^32 samples a rank")
                .with_hint("use the sampler `single`"));
        }
        Ok(())
    }

    fn check_divides(&self, size: u64, first_sample: Option<u64>) -> Result<()> {
        let Self { micro_batch_size, dp_size, .. } = self;
        if size.is_multiple_of(self.round_size()) {
            return Ok(());
        }
        let what = match first_sample {
            None => format!("`global_batch_size` {size}"),
            Some(at) => format!("the global batch size {size}, due at sample {},", grouped(at)),
        };
        Err(Error::usage(format!(
            "{what} is not divisible by `micro_batch_size` {micro_batch_size} x `dp_size` {dp_size}"
        ))
        .with_hint(format!("make every global batch size a multiple of {}", self.round_size())))
    }

    /// Checks that a run can continue from `consumed` samples to its end.
    pub fn check_position(&self, consumed: u64) -> Result<()> {
        let limit = self.end().map_or(MAX_POSITION, |_| self.num_samples);
        if consumed > limit {
            let (consumed, limit) = (grouped(consumed), counted(limit, "sample"));
            return Err(Error::bad_input(format!(
                "cannot go on from sample {consumed}: the dataset has {limit}"
            ))
            .with_hint("build it with a larger `num_samples`"));
        }
        let is_cyclic = matches!(self.stream, Stream::Cyclic { .. });
        if is_cyclic && !consumed.is_multiple_of(self.round_size()) {
            return Err(Error::bad_input(format!(
                "the cyclic sampler cannot go on from sample {consumed}, which is not a multiple of \
                 `micro_batch_size` x `dp_size` = {}",
                self.round_size()
            ))
            .with_hint("restore the micro batch size"));
        }
        let end = self.end().unwrap_or(u64::MAX);
        let mut phases = self.schedule.phases_within(consumed, end.saturating_add(self.slack()));
        phases.try_for_each(|at| self.check_divides(at.global_batch_size, Some(at.first_sample)))
    }

    /// The global batch sizes.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The number of ranks.
    pub fn dp_size(&self) -> u64 {
        self.dp_size
    }

    /// Whether every pass starts over and visits each sample once.
    pub fn is_evaluation(&self) -> bool {
        matches!(self.stream, Stream::Evaluation)
    }

    /// The samples in one micro batch of all ranks together.
    pub fn round_size(&self) -> u64 {
        self.micro_batch_size * self.dp_size
    }

    /// The micro batches on each rank in the step after `consumed` samples.
    pub fn num_micro_batches(&self, consumed: u64) -> u64 {
        self.schedule.size_at(consumed) / self.round_size()
    }

    /// The samples in an epoch. The cyclic sampler never serves the rest.
    pub fn epoch_size(&self) -> u64 {
        match self.stream {
            Stream::Cyclic { .. } => self.num_samples - self.num_samples % self.round_size(),
            _ => self.num_samples,
        }
    }

    /// The length of the stream, or `None` if it repeats epochs without end.
    pub fn end(&self) -> Option<u64> {
        matches!(self.stream, Stream::Once | Stream::Evaluation).then_some(self.num_samples)
    }

    /// How far past the end of the stream a step may reach.
    fn slack(&self) -> u64 {
        if self.is_evaluation() { self.schedule.last_size() - 1 } else { 0 }
    }

    /// Whether a step starts after `consumed` samples.
    pub fn has_step(&self, consumed: u64) -> bool {
        self.end()
            .is_none_or(|end| consumed + self.schedule.size_at(consumed) <= end + self.slack())
    }

    /// The samples consumed at the end of a pass that begins after `consumed`. It ends with the
    /// stream, or with the step that holds the last sample of the current epoch.
    pub fn end_of_pass(&self, consumed: u64) -> u64 {
        match self.end() {
            Some(end) => self.schedule.round_down(consumed, end + self.slack()),
            None => {
                let end_of_epoch = (consumed + 1).next_multiple_of(self.epoch_size());
                self.schedule.round_up(consumed, end_of_epoch)
            }
        }
    }

    /// The samples that all ranks together have been served at `cursor`.
    pub(crate) fn position(&self, Cursor { consumed, micro_batch }: Cursor) -> u64 {
        consumed + micro_batch * self.round_size()
    }

    /// The position after `cursor`.
    pub fn after(&self, Cursor { consumed, micro_batch }: Cursor) -> Cursor {
        let size = self.schedule.size_at(consumed);
        if (micro_batch + 1) * self.round_size() < size {
            Cursor { consumed, micro_batch: micro_batch + 1 }
        } else {
            Cursor { consumed: consumed + size, micro_batch: 0 }
        }
    }

    /// The micro batch of `dp_rank` at `cursor`.
    pub fn samples(&mut self, cursor: Cursor, dp_rank: u64) -> Samples {
        let Self { num_samples, micro_batch_size, dp_size, is_strided, .. } = *self;
        let epoch_size = self.epoch_size();
        let round = self.position(cursor);
        let (first, stride) =
            if is_strided { (dp_rank, dp_size) } else { (dp_rank * micro_batch_size, 1) };
        let positions = (0..micro_batch_size).map(|row| round + first + row * stride);
        match &mut self.stream {
            Stream::Once | Stream::Endless => positions.map(Some).collect(),
            Stream::Evaluation => self.evaluation_samples(round / micro_batch_size + dp_rank),
            Stream::Epochs { seed } => {
                let shuffled = |seed| EpochOrder::Keyed(num_samples, Key::new(seed));
                let order = seed.map_or(EpochOrder::Stored(num_samples), shuffled);
                positions.map(|at| Some(order.get(at))).collect()
            }
            Stream::Cyclic { seed, latest } => {
                let (epoch, block_size) = (round / epoch_size, epoch_size / dp_size);
                latest.take_if(|(shuffled_for, _)| *shuffled_for != epoch);
                let shuffle =
                    || (epoch, torch_randperm(block_size as u32, seed.wrapping_add(epoch)));
                let order = &latest.get_or_insert_with(shuffle).1;
                let rows =
                    &order[(round % epoch_size / dp_size) as usize..][..micro_batch_size as usize];
                rows.iter().map(|&row| Some(dp_rank * block_size + u64::from(row))).collect()
            }
        }
    }

    /// The samples of all ranks in the step after `consumed`, in the order of the stream.
    pub fn step(&mut self, consumed: u64) -> Samples {
        let takes_turns = match self.stream {
            Stream::Cyclic { .. } => true,
            Stream::Evaluation => false,
            _ => self.is_strided,
        };
        let mut step = Vec::new();
        for micro_batch in 0..self.num_micro_batches(consumed) {
            let cursor = Cursor { consumed, micro_batch };
            let round: Vec<_> = (0..self.dp_size).map(|rank| self.samples(cursor, rank)).collect();
            if takes_turns {
                let rows = 0..self.micro_batch_size as usize;
                step.extend(rows.flat_map(|row| round.iter().map(move |samples| samples[row])));
            } else {
                step.extend(round.into_iter().flatten());
            }
        }
        step
    }

    /// Micro batch `number` of an evaluation, counted over all ranks. The mean loss over padding
    /// alone is NaN, so one sample is reserved for each later micro batch, while there are enough.
    fn evaluation_samples(&self, number: u64) -> Samples {
        let Self { num_samples, micro_batch_size, .. } = *self;
        let num_batches = self.end_of_pass(0) / micro_batch_size;
        let start = |number: u64| {
            let latest = (num_samples + number).saturating_sub(num_batches).max(number);
            (number * micro_batch_size).min(latest).min(num_samples)
        };
        let mut samples: Samples = (start(number)..start(number + 1)).map(Some).collect();
        samples.resize(micro_batch_size as usize, None);
        samples
    }

    /// The sampler's part of the stream's identity. `single` and `batch` make the same steps.
    pub fn identity(&self) -> Identity {
        to_table(&match self.stream {
            Stream::Once | Stream::Endless | Stream::Epochs { seed: None } => {
                json!({"sampler": "in order"})
            }
            Stream::Evaluation => json!({"sampler": "evaluation"}),
            Stream::Epochs { seed: Some(seed) } => {
                json!({"sampler": "shuffled", "order_version": SHUFFLE_VERSION, "seed": seed})
            }
            Stream::Cyclic { seed, .. } => json!({
                "sampler": "cyclic",
                "seed": seed,
                "dp_size": self.dp_size,
                "num_samples_per_epoch": self.epoch_size(),
            }),
        })
    }
}
