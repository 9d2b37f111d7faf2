//! Turns the stored tokens of samples into the arrays of a batch.

mod bert;
mod configure;
mod draws;
mod gpt;
mod gpt_hf;
mod masking;
mod t5;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, Sample};
use trainio_shuffle::{NumpyRandom, StableRandom};
use trainio_token_files::packed::IGNORED_LABEL;

pub(crate) use self::configure::check_options;
use self::draws::Draws;
pub use self::gpt_hf::flatten;
use crate::order::Shape;
use crate::split::Split;
use crate::vocabulary::Vocabulary;
use crate::{Batch, Counts, Field, Measure, PretrainingStyle};

/// An objective with every option and id resolved. Every field affects the samples, so all are part
/// of a dataset's identity, under their user-facing names.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Objective {
    Gpt(gpt::Gpt),
    Bert(bert::Bert),
    T5(t5::T5),
}

/// The column with the most tokens that a BERT or T5 row may keep.
pub(crate) const TARGET_LENGTH: &str = "target_length";
/// The column with the seed of a row's masks.
pub(crate) const MASK_SEED: &str = "mask_seed";
/// The column with the seed of NumPy's generator, which only Megatron's order has.
pub(crate) const NUMPY_SEED: &str = "numpy_seed";

/// The label that has no loss in transformers.
const NO_LOSS: i64 = IGNORED_LABEL as i64;

type Style = Option<PretrainingStyle>;

/// Appends `ids` in the type that batches hold.
#[inline]
fn extend_widened(array: &mut Vec<i64>, ids: &[u32]) {
    trainio_cpu::vectorized(|| array.extend(ids.iter().copied().map(i64::from)));
}

/// The random draws and the target length of a row.
#[inline]
fn open_row(sample: &Sample) -> (Draws, u32) {
    let ours = StableRandom::new(sample.count(MASK_SEED).unwrap_or(0));
    let draws = match sample.count(NUMPY_SEED) {
        Some(seed) => Draws::Megatron(NumpyRandom::new(seed as u32), ours),
        None => Draws::Stable(ours),
    };
    (draws, sample.count(TARGET_LENGTH).unwrap_or(0) as u32)
}

impl Objective {
    pub(crate) fn seq_length(&self) -> u32 {
        match self {
            Self::Gpt(gpt) => gpt.seq_length,
            Self::Bert(bert) => bert.seq_length,
            Self::T5(t5) => t5.seq_length,
        }
    }

    pub(crate) fn shape(&self, split: Split) -> Shape {
        match self {
            Self::Gpt(gpt) => Shape::Windows(gpt.shape(split)),
            Self::Bert(bert) => Shape::Rows(bert.shape()),
            Self::T5(t5) => Shape::Rows(t5.shape()),
        }
    }

    /// A low-memory variant for a trial run of one sample, or `None` if samples are very long.
    pub(crate) fn for_trial(&self) -> Option<Self> {
        const MAX_LENGTH: u32 = 1 << 20;
        let (trial, other_length) = match self.clone() {
            Self::Gpt(gpt) => (Self::Gpt(gpt::Gpt { create_attention_mask: false, ..gpt }), 0),
            Self::T5(t5) => (self.clone(), t5.seq_length_decoder),
            bert => (bert, 0),
        };
        (self.seq_length().max(other_length) <= MAX_LENGTH).then_some(trial)
    }

    /// Refuses a batch that cannot fit in memory, before its samples are read.
    pub(crate) fn check_memory(&self, num_samples: usize) -> Result<()> {
        const ALWAYS_FITS: usize = 1 << 24;
        let length = self.seq_length() as usize;
        match num_samples.saturating_mul(length) {
            ..ALWAYS_FITS => Ok(()),
            _ => room_for::<i64>(&[num_samples, length]).map(drop),
        }
    }

    pub(crate) fn batch(
        &self,
        vocabulary: &Vocabulary,
        style: Style,
        samples: &[Sample],
    ) -> Result<Batch> {
        let is_hf = style.is_some();
        match self {
            Self::Gpt(gpt) if is_hf => gpt.hf_batch(samples),
            Self::Gpt(gpt) => gpt.batch(samples),
            Self::Bert(bert) => bert.batch(vocabulary, is_hf, samples),
            Self::T5(t5) => t5.batch(vocabulary, is_hf, samples),
        }
    }

    /// Whether a batch is one row, in which each document is a sequence of its own.
    pub(crate) fn is_flattened(&self, style: Style) -> bool {
        matches!(self, Self::Gpt(gpt) if style.is_some() && gpt.separates_documents())
    }

    /// Samples are padded to one length, so they differ only if attention skips between documents.
    pub(crate) fn has_fixed_cost(&self, style: Style) -> bool {
        !(self.is_flattened(style) || matches!(self, Self::Gpt(gpt) if gpt.inter_document_masking))
    }

    pub(crate) fn fixed_counts(&self, split: Split, style: Style) -> Option<Counts> {
        let Self::Gpt(gpt) = self else { return None };
        gpt.fixed_counts(split, style.is_some())
    }

    pub(crate) fn measure(
        &self,
        vocabulary: &Vocabulary,
        style: Style,
        sample: Sample,
    ) -> Result<Measure> {
        if let Self::Gpt(gpt) = self {
            return Ok(gpt.measure(&sample, style.is_some()));
        }
        // Only masking the row tells how many tokens it masks. Both styles mask the same ones.
        let batch = self.batch(vocabulary, Some(PretrainingStyle::Hf), &[sample])?;
        let count = |key, left_out| match batch.get(key) {
            Some(Field::I64(values, _)) => values.iter().filter(|&&it| it != left_out).count(),
            _ => 0,
        };
        let num_tokens = count("attention_mask", 0) + count("decoder_attention_mask", 0);
        Ok(Measure { counts: Counts::of_one(count("labels", NO_LOSS), num_tokens), cost: 0 })
    }
}

/// Allocates an array. A batch that is too large gives an error instead of aborting the process.
pub(crate) fn room_for<T>(shape: &[usize]) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let count = shape.iter().fold(1, |count: usize, &length| count.saturating_mul(length));
    values.try_reserve_exact(count).map_err(|_| {
        Error::usage(format!("there is no memory for a batch with an array of shape {shape:?}"))
    })?;
    Ok(values)
}

/// The id that Megatron pads with. It then turns that id into 0, in the text too.
fn megatron_pad(pad: Option<u32>) -> i64 {
    pad.map_or(-1, i64::from)
}

/// Appends `values`, then `filling` up to `length` in all.
#[inline]
fn extend_padded(array: &mut Vec<i64>, values: &[i64], length: usize, filling: i64) {
    array.extend_from_slice(values);
    array.resize(array.len() + length - values.len(), filling);
}

#[inline]
fn replace_with_zero(values: &mut [i64], pad: i64) {
    values.iter_mut().for_each(|value| *value = if *value == pad { 0 } else { *value });
}
