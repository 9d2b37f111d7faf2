//! The second step: tokenize some of the rows, and write their samples out.

use std::io::Write;

use serde::{Deserialize, Serialize};
use trainio_chat::ChatEncoder;
use trainio_core::{Error, Progress, Result, parallel};
use trainio_rows::{Batch, Part, RawRow};
use trainio_store::Fingerprint;
use trainio_text::nemo::NemoEncoder;
use trainio_text::{Sample, SampleEncoder};
use trainio_tokenizer::{Encoder, Tokenizer};

use super::{Counts, Overflow, Plan, Settings, spill};
use crate::pool::Pool;

/// Describes the samples that a shard wrote, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub(super) lengths: Vec<u32>,
    pub(super) is_valid: Vec<bool>,
    pub(super) counts: Counts,
    /// Where the longest sample is, if it is too long and that is an error.
    pub(super) longest_place: Option<String>,
}

impl Shard {
    pub(super) fn append(&mut self, later: Self) {
        self.lengths.extend(later.lengths);
        self.is_valid.extend(later.is_valid);
        if later.counts.longest_sample > self.counts.longest_sample {
            self.longest_place = later.longest_place;
        }
        self.counts += later.counts;
    }
}

/// Tokenizes `parts` of the plan's input on `num_workers` threads, and writes them to `tokens`.
pub fn run_shard(
    plan: &Plan,
    tokenizer: &Tokenizer,
    parts: &[Part],
    tokens: &mut (dyn Write + Send),
    num_workers: usize,
    progress: &dyn Progress,
) -> Result<Shard> {
    ShardEncoder::new(plan, tokenizer)?.run(plan, parts, tokens, num_workers, progress)
}

/// The templates and word caches that the shards of one plan share.
pub(super) struct ShardEncoder {
    tokenizer: Tokenizer,
    rows: RowEncoder,
    encoders: Pool<Encoder>,
}

impl ShardEncoder {
    pub fn new(plan: &Plan, tokenizer: &Tokenizer) -> Result<Self> {
        if tokenizer.fingerprint() != plan.tokenizer_fingerprint {
            return Err(Error::bad_input(format!(
                "`{}` is not the tokenizer of the plan",
                tokenizer.name()
            )));
        }
        let rows = RowEncoder::new(&plan.settings, tokenizer)?;
        Ok(Self { tokenizer: tokenizer.clone(), rows, encoders: Pool::default() })
    }

    pub fn run(
        &self,
        plan: &Plan,
        parts: &[Part],
        tokens: &mut (dyn Write + Send),
        num_workers: usize,
        progress: &dyn Progress,
    ) -> Result<Shard> {
        let mut shard = Shard::default();
        let eos = self.tokenizer.special_tokens().eos.as_ref();
        let trained_eos = eos.map(|eos| spill::word(eos.id, true));
        parallel::for_each_ordered(
            num_workers,
            plan.input.batches_of(parts),
            || self.encoders.lend(|| self.tokenizer.encoder()),
            |encoder, batch| {
                let mut spilled = encode_batch(&plan.settings, &self.rows, encoder, &batch)?;
                spilled.shard.counts.trains_eos =
                    trained_eos.is_some_and(|eos| spilled.words.contains(&eos));
                progress.advance(batch.num_input_bytes())?;
                Ok(spilled)
            },
            |Spilled { shard: later, words }| {
                shard.append(later);
                let written = tokens.write_all(bytemuck::cast_slice(&words));
                written
                    .map_err(|cause| Error::io("spill tokens beside", &plan.outputs.train, cause))
            },
        )?;
        Ok(shard)
    }
}

/// Our own way to make samples, or NeMo's.
pub(super) enum RowEncoder {
    Own(Box<SampleEncoder>),
    Nemo(Box<NemoEncoder>),
}

impl RowEncoder {
    pub fn new(settings: &Settings, tokenizer: &Tokenizer) -> Result<Self> {
        let is_split = settings.valid_fraction.is_some();
        let Some(dataset) = &settings.dataset_kwargs else {
            let own = SampleEncoder::new(tokenizer, &settings.samples)?;
            return Ok(Self::Own(own.with_split_keys(is_split).into()));
        };
        let (max_length, keep_defects) = (settings.nemo_max_length(), settings.compat.is_some());
        let nemo =
            NemoEncoder::new(tokenizer, dataset, &settings.samples, max_length, keep_defects)?;
        Ok(Self::Nemo(nemo.with_split_keys(is_split).into()))
    }

    pub fn chat_encoder(&self) -> Result<&ChatEncoder> {
        match self {
            Self::Own(own) => own.chat_encoder(),
            Self::Nemo(nemo) => nemo.chat_encoder(),
        }
    }

    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut Counts,
    ) -> Result<()> {
        match self {
            Self::Own(own) => own.encode(row, encoder, sample, &mut counts.samples),
            Self::Nemo(nemo) => {
                let details = nemo.encode(row, encoder, sample, &mut counts.samples)?;
                counts.num_truncated += u64::from(details.num_cut_tokens > 0);
                counts.num_lost_tokens += details.num_cut_tokens;
                counts.num_lost_trained_tokens += details.num_cut_answer_tokens;
                let uncut_length = longest_length(sample) as u64 + details.num_cut_tokens;
                counts.longest_sample = counts.longest_sample.max(uncut_length);
                Ok(())
            }
        }
    }
}

fn encode_batch(
    settings: &Settings,
    rows: &RowEncoder,
    encoder: &mut Encoder,
    batch: &Batch,
) -> Result<Spilled> {
    let mut spilled = Spilled::default();
    let mut sample = Sample::default();
    let mut longest: Option<(usize, RawRow)> = None;
    for row in batch.rows() {
        let counts = &mut spilled.shard.counts;
        match rows.encode(&row, encoder, &mut sample, counts) {
            Ok(()) => {
                let length = longest_length(&sample);
                if longest.is_none_or(|(longest, _)| length > longest) {
                    longest = Some((length, row));
                }
                spilled.add_row(settings, &sample);
            }
            Err(error) => counts.skipped.handle(settings.on_bad_row, &row, error)?,
        }
    }
    if settings.overflow == Overflow::Error && spilled.shard.counts.num_too_long > 0 {
        spilled.shard.longest_place = longest.map(|(_, row)| row.place().to_string());
    }
    Ok(spilled)
}

/// The samples of one batch of rows.
#[derive(Default)]
struct Spilled {
    shard: Shard,
    words: Vec<u32>,
}

impl Spilled {
    /// Adds the samples of one row, all on the same side of the validation split.
    fn add_row(&mut self, settings: &Settings, row: &Sample) {
        let is_valid = settings
            .valid_fraction
            .is_some_and(|fraction| position_in_unit_range(&row.split_key) < fraction);
        self.shard.counts.num_rows += 1;
        for (number, range) in row.ranges().enumerate() {
            self.shard.counts.num_extra_samples += u64::from(number > 0);
            self.add(settings, &row.ids[range.clone()], &row.trained[range], is_valid);
        }
    }

    /// Applies the overflow policy to one sample, and keeps what can be trained on.
    fn add(&mut self, settings: &Settings, ids: &[u32], trained: &[bool], is_valid: bool) {
        let limit = settings.longest_sample() as usize;
        let num_targets = count_targets(trained);
        let counts = &mut self.shard.counts;
        counts.longest_sample = counts.longest_sample.max(ids.len() as u64);

        let (length, mut end) = (ids.len(), ids.len());
        if ids.len() > limit {
            counts.num_too_long += 1;
            match settings.overflow {
                Overflow::Error => return,
                Overflow::Truncate => {
                    (counts.num_truncated, end) = (counts.num_truncated + 1, limit)
                }
                Overflow::Drop => (counts.num_dropped, end) = (counts.num_dropped + 1, 0),
                Overflow::Split => counts.num_split += 1,
            }
        } else if ids.is_empty() {
            counts.num_untrained += 1;
            counts.num_dropped += 1;
        }

        let (mut num_kept_tokens, mut num_kept_targets) = (0, 0);
        for (ids, trained) in ids[..end].chunks(limit).zip(trained[..end].chunks(limit)) {
            let num_targets =
                if ids.len() == length { num_targets } else { count_targets(trained) };
            if num_targets == 0 {
                counts.num_untrained += 1;
                if settings.compat.is_none() {
                    counts.num_dropped += 1;
                    continue;
                }
            }
            self.words.push(spill::word(ids[0], false));
            spill::append(&mut self.words, &ids[1..], &trained[1..]);
            self.shard.lengths.push(ids.len() as u32);
            self.shard.is_valid.push(is_valid);
            num_kept_tokens += ids.len();
            num_kept_targets += num_targets;
        }
        counts.num_lost_tokens += (ids.len() - num_kept_tokens) as u64;
        counts.num_lost_trained_tokens += num_targets - num_kept_targets;
    }
}

/// Nothing comes before a sample's first token, so it is never a target.
fn count_targets(trained: &[bool]) -> u64 {
    trained.iter().skip(1).map(|&is_trained| u64::from(is_trained)).sum()
}

fn longest_length(row: &Sample) -> usize {
    row.ranges().map(|range| range.len()).max().unwrap_or(0)
}

/// A number in `[0, 1)` that depends on the key alone, so that rows with one key stay together.
fn position_in_unit_range(key: &[u8]) -> f64 {
    (Fingerprint::of(key).0 >> (128 - f64::MANTISSA_DIGITS)) as f64
        / (1u64 << f64::MANTISSA_DIGITS) as f64
}
