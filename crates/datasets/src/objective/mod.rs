//! From the stored tokens of samples to the arrays of a batch.

mod bert;
mod configure;
mod draws;
mod gpt;
mod masking;
mod t5;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

pub use self::configure::check_options;
pub use self::draws::Draws;
use crate::Batch;
use crate::source::{Located, Shape};
use crate::split::Split;
use crate::vocabulary::Vocabulary;

/// An objective with every option and id settled. All of it decides what samples hold, so its
/// fields are those of a dataset's identity, under the names that users know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Objective {
    Gpt(gpt::Gpt),
    Bert(bert::Bert),
    T5(t5::T5),
}

/// One sample on its way into a batch.
#[derive(Default)]
pub struct Text {
    pub located: Located,
    /// The tokens of all runs, each known to be in the vocabulary.
    pub ids: Vec<i64>,
    /// Whether the sample only fills a batch, and must have no loss.
    pub is_filler: bool,
}

/// Hands out the samples of one batch in order.
pub trait Reader {
    fn num_samples(&self) -> usize;

    /// Reads the next sample.
    fn read(&mut self, text: &mut Text) -> Result<()>;

    /// The random draws of the sample just read.
    fn draws(&self) -> Draws;
}

impl Objective {
    pub fn seq_length(&self) -> u32 {
        match self {
            Self::Gpt(gpt) => gpt.seq_length,
            Self::Bert(bert) => bert.seq_length,
            Self::T5(t5) => t5.seq_length,
        }
    }

    pub fn shape(&self, split: Split) -> Shape {
        match self {
            Self::Gpt(gpt) => Shape::Windows(gpt.shape(split)),
            Self::Bert(bert) => Shape::Rows(bert.shape()),
            Self::T5(t5) => Shape::Rows(t5.shape()),
        }
    }

    /// One whose samples fail as these do, in little memory. There is none for very long samples.
    pub fn for_trial(&self) -> Option<Self> {
        const MAX_LENGTH: u32 = 1 << 20;
        let (trial, other_length) = match self.clone() {
            Self::Gpt(gpt) => (Self::Gpt(gpt::Gpt { create_attention_mask: false, ..gpt }), 0),
            Self::T5(t5) => (self.clone(), t5.seq_length_decoder),
            bert => (bert, 0),
        };
        (self.seq_length().max(other_length) <= MAX_LENGTH).then_some(trial)
    }

    pub fn batch(&self, vocabulary: &Vocabulary, reader: &mut impl Reader) -> Result<Batch> {
        match self {
            Self::Gpt(gpt) => gpt.batch(reader),
            Self::Bert(bert) => bert.batch(vocabulary, reader),
            Self::T5(t5) => t5.batch(vocabulary, reader),
        }
    }
}

/// Room for an array. A batch that is too large is an error, not the end of the process.
fn room_for<T>(shape: &[usize]) -> Result<Vec<T>> {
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
