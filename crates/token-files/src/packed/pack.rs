//! One pack in memory, and its two stored forms.
//!
//! NeMo and Bridge store each sample's start and a mask that is shifted: entry `i` says whether
//! predicting token `i + 1` counts. Hugging Face stores each sample's length and unshifted labels.

use std::ops::Range;

use trainio_core::display::counted;
use trainio_core::{Error, Result, Sample, Task};

use super::{BatchStyle, Layout};

/// The label of a token that is not trained.
pub const IGNORED_LABEL: i32 = -100;
/// Offsets and ids are 32-bit signed integers in files and batches.
const MAX_VALUE: u32 = i32::MAX as u32;

/// Fine-tuning samples end to end, as the sequences of one [`Sample`].
///
/// A chat is one sequence, and a preference pair is two. There is at least one sequence and none is
/// empty. The first token of each is untrained, because nothing in its own sequence comes before it.
#[derive(Clone, Debug, PartialEq)]
pub struct Pack(Sample);

impl From<Pack> for Sample {
    fn from(pack: Pack) -> Self {
        pack.0
    }
}

impl TryFrom<Sample> for Pack {
    type Error = Error;

    fn try_from(mut sample: Sample) -> Result<Self> {
        let Sample { ids, trained, ends, .. } = &sample;
        let refuse = |cause: String| Err(Error::bad_input(cause));
        let tokens = || counted(ids.len() as u64, "token");
        if ids.is_empty() || ids.len() > MAX_VALUE as usize {
            return refuse(format!("it has {}", tokens()));
        }
        if trained.len() != ids.len() {
            return refuse(format!("it has {}, but a mask of length {}", tokens(), trained.len()));
        }
        if ids.iter().fold(0, |bits, id| bits | id) > MAX_VALUE {
            return refuse(format!("it has a token id above {MAX_VALUE}"));
        }
        if let Some((Range { start, end }, at)) =
            sample.sequences().zip(0..).find(|it| it.0.is_empty())
        {
            return refuse(format!("sample {at} starts at token {start} and ends at {end}"));
        }
        if let total = ends.last().copied().unwrap_or(0)
            && total != ids.len()
        {
            return refuse(format!(
                "it has {}, but its sample lengths add up to {total}",
                tokens()
            ));
        }
        let sequences = || counted(ends.len() as u64, "sequence");
        if let Some(margins) = sample.margins().filter(|it| 2 * it.len() != ends.len()) {
            let margins = counted(margins.len() as u64, "margin");
            return refuse(format!("it has {margins} and {}, but a pair has two", sequences()));
        }
        if let Some(labels) = sample.desirable().filter(|it| it.len() != ends.len()) {
            let labels = counted(labels.len() as u64, "label");
            return refuse(format!("it has {}, but {labels}", sequences()));
        }
        for &start in [0].iter().chain(&sample.ends[..sample.ends.len() - 1]) {
            sample.trained[start] = false;
        }
        Ok(Self(sample))
    }
}

impl Pack {
    /// From ids, whether each is a target, and the number of tokens in each sample.
    pub fn new(ids: Vec<u32>, trained: Vec<bool>, sample_lengths: &[u32]) -> Result<Self> {
        let ends = sample_lengths.iter().scan(0, |end, &length| {
            *end += length as usize;
            Some(*end)
        });
        Sample { ids, trained, ends: ends.collect(), ..Sample::default() }.try_into()
    }

    /// From NeMo's form: ids, the shifted mask, and each sample's start.
    pub fn from_shifted(ids: Vec<u32>, mut mask: Vec<bool>, starts: Vec<u32>) -> Result<Self> {
        if !mask.is_empty() {
            mask.rotate_right(1);
        }
        if starts.first() != Some(&0) && !ids.is_empty() {
            return Err(Error::bad_input("no sample starts at its first token"));
        }
        let ends = starts.iter().skip(1).map(|&start| start as usize).chain([ids.len()]).collect();
        Sample { ids, trained: mask, ends, ..Sample::default() }.try_into()
    }

    /// From Hugging Face's form: ids, labels, and the number of tokens in each sample.
    pub fn from_labels(ids: Vec<u32>, labels: &[i64], sample_lengths: &[u32]) -> Result<Self> {
        let is_trained = |label: i64| label != i64::from(IGNORED_LABEL);
        let is_foreign = |(&id, &label): (&u32, &i64)| is_trained(label) && label != i64::from(id);
        if let Some(at) = ids.iter().zip(labels).position(is_foreign) {
            let (id, label) = (ids[at], labels[at]);
            return Err(Error::bad_input(format!("token {at} has id {id}, but label {label}"))
                .with_hint("a label must be its own token's id or -100; labels are not shifted"));
        }
        Self::new(ids, labels.iter().copied().map(is_trained).collect(), sample_lengths)
    }

    /// From the three lists of an item, in the order of [`BatchStyle::item_keys`]. NeMo's offsets
    /// may end with the number of tokens, as those of [`Pack::to_item`] do.
    pub fn from_item(style: BatchStyle, lists: [&[i64]; 3]) -> Result<Self> {
        let ([ids, marks, offsets], keys) = (lists, style.item_keys());
        let (ids, mut offsets) = (as_counts(ids, keys[0])?, as_counts(offsets, keys[2])?);
        if style == BatchStyle::Hf {
            return Self::from_labels(ids, marks, &offsets);
        }
        offsets.pop_if(|end| *end as usize == ids.len());
        Self::from_shifted(ids, as_flags(marks, keys[1])?, offsets)
    }

    /// The lists that a dataset gives for this pack in `style`, with their keys.
    pub fn to_item(&self, layout: Layout, style: BatchStyle) -> Vec<(&'static str, Vec<i64>)> {
        fn widen(values: impl Iterator<Item = impl Into<i64>>) -> Vec<i64> {
            values.map(Into::into).collect()
        }
        let ids = widen(self.ids().iter().copied());
        let scored = |ids, last| {
            let (mask, lengths) = (self.trained().iter().copied(), self.sequence_lengths());
            vec![ids, widen(mask), widen(lengths), last, widen(self.positions())]
        };
        let lists = match style {
            _ if layout.task() == Task::Preference => scored(ids, widen(self.margin_bits())),
            _ if layout.task() == Task::Feedback => {
                scored(ids, widen(self.desirable().iter().copied()))
            }
            // Other collators than trainio's separate the samples only by their `position_ids`.
            BatchStyle::Hf => {
                vec![
                    ids,
                    widen(self.labels()),
                    widen(self.sequence_lengths()),
                    widen(self.positions()),
                ]
            }
            _ => {
                let boundaries = self.starts().chain([self.ids().len() as u32]);
                vec![ids, widen(self.shifted_mask()), widen(boundaries)]
            }
        };
        layout.item_keys(style).into_iter().chain(["position_ids"]).zip(lists).collect()
    }

    /// The tokens of all samples.
    pub fn ids(&self) -> &[u32] {
        &self.0.ids
    }

    /// Whether each token is a target.
    pub fn trained(&self) -> &[bool] {
        &self.0.trained
    }

    /// Where each sequence starts.
    pub fn starts(&self) -> impl Iterator<Item = u32> + '_ {
        self.sequences().map(|sample| sample.start as u32)
    }

    /// The number of samples. A pair counts once.
    pub fn num_samples(&self) -> usize {
        self.num_sequences() - self.0.num_pairs()
    }

    /// The number of sequences.
    pub fn num_sequences(&self) -> usize {
        self.0.ends.len()
    }

    /// The margin of each preference pair. It is empty for other tasks.
    pub fn margins(&self) -> &[f32] {
        self.0.margins().unwrap_or_default()
    }

    /// The margins as they are stored, since every column holds integers.
    pub(super) fn margin_bits(&self) -> impl Iterator<Item = i32> + '_ {
        self.margins().iter().map(|margin| margin.to_bits().cast_signed())
    }

    /// Whether each labelled reply is a good one. It is empty for other tasks.
    pub fn desirable(&self) -> &[bool] {
        self.0.desirable().unwrap_or_default()
    }

    /// The row of a prompt that is being written.
    pub(super) fn row(&self) -> Option<&str> {
        self.0.row()
    }

    /// The token range of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.0.sequences()
    }

    /// The number of tokens in each sequence.
    pub fn sequence_lengths(&self) -> impl Iterator<Item = u32> + '_ {
        self.sequences().map(|sample| sample.len() as u32)
    }

    /// The position of each token within its sequence.
    pub fn positions(&self) -> impl Iterator<Item = u32> + '_ {
        self.sequence_lengths().flat_map(|length| 0..length)
    }

    /// The number of positions that this pack takes in a batch of the given style.
    pub fn cost(&self, style: BatchStyle) -> u32 {
        (self.0.ids.len() - if style.is_shifted() { self.num_sequences() } else { 0 }) as u32
    }

    /// NeMo's mask: whether the token after each one is a target.
    pub fn shifted_mask(&self) -> impl Iterator<Item = bool> + '_ {
        self.0.trained[1..].iter().copied().chain([false])
    }

    /// Hugging Face's labels: each token's id if it is a target, else [`IGNORED_LABEL`].
    pub fn labels(&self) -> impl Iterator<Item = i32> + '_ {
        let label = |(&id, &is_trained)| if is_trained { id as i32 } else { IGNORED_LABEL };
        self.0.ids.iter().zip(&self.0.trained).map(label)
    }
}

/// Converts the stored list `name` to ids, offsets or lengths.
pub(super) fn as_counts(values: &[i64], name: &str) -> Result<Vec<u32>> {
    check_bits(values, MAX_VALUE, name)?;
    Ok(values.iter().map(|&value| value as u32).collect())
}

/// Converts the stored list `name` to a mask.
pub(super) fn as_flags(values: &[i64], name: &str) -> Result<Vec<bool>> {
    check_bits(values, 1, name)?;
    Ok(values.iter().map(|&value| value == 1).collect())
}

/// Checks that values lie from 0 to `max`, which is one less than a power of two.
fn check_bits(values: &[i64], max: u32, name: &str) -> Result<()> {
    let is_outside = |value: &i64| value & !i64::from(max) != 0;
    if !is_outside(&values.iter().fold(0, |bits, value| bits | value)) {
        return Ok(());
    }
    let at = values.iter().position(is_outside).unwrap_or(0);
    Err(Error::bad_input(format!("`{name}[{at}]` is {}, outside 0 to {max}", values[at])))
}
