//! One pack in memory, and its two stored forms.
//!
//! NeMo and Bridge store each sample's start and a mask that is shifted: entry `i` says whether
//! predicting token `i + 1` counts. Hugging Face stores each sample's length and unshifted labels.

use std::iter;
use std::ops::Range;

use trainio_core::display::counted;
use trainio_core::{Error, Result};

use super::Format;

/// The label of a token that is not trained.
pub const IGNORED_LABEL: i32 = -100;
/// Offsets and ids are 32-bit signed integers in files and batches.
const MAX_VALUE: u32 = i32::MAX as u32;

/// Samples end to end. There is at least one, none is empty, and the first token of each is
/// untrained, since nothing in its own sample comes before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pack {
    ids: Vec<u32>,
    trained: Vec<bool>,
    boundaries: Vec<u32>,
}

impl Pack {
    /// From ids, whether each is a target, and the number of tokens in each sample.
    pub fn new(ids: Vec<u32>, trained: Vec<bool>, sample_lengths: &[u32]) -> Result<Self> {
        let total: u64 = sample_lengths.iter().copied().map(u64::from).sum();
        if total != ids.len() as u64 {
            let tokens = counted(ids.len() as u64, "token");
            return Err(Error::bad_input(format!(
                "it has {tokens}, but its sample lengths add up to {total}"
            )));
        }
        let ends = sample_lengths.iter().scan(0u32, |end, &length| {
            *end = end.saturating_add(length);
            Some(*end)
        });
        Self::from_boundaries(ids, trained, iter::once(0).chain(ends).collect())
    }

    /// From NeMo's form: ids, the shifted mask, and each sample's start.
    pub fn from_shifted(ids: Vec<u32>, mut mask: Vec<bool>, mut starts: Vec<u32>) -> Result<Self> {
        if !mask.is_empty() {
            mask.rotate_right(1);
        }
        starts.push(u32::try_from(ids.len()).unwrap_or(u32::MAX));
        Self::from_boundaries(ids, mask, starts)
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

    /// From the three lists of `format`, in the order of [`Format::item_keys`]. NeMo's offsets may
    /// end with the number of tokens, as in a dataset's items.
    pub fn from_item(format: Format, lists: [&[i64]; 3]) -> Result<Self> {
        let ([ids, marks, offsets], keys) = (lists, format.item_keys());
        let (ids, mut offsets) = (as_counts(ids, keys[0])?, as_counts(offsets, keys[2])?);
        if format == Format::Hf {
            return Self::from_labels(ids, marks, &offsets);
        }
        offsets.pop_if(|end| *end as usize == ids.len());
        Self::from_shifted(ids, as_flags(marks, keys[1])?, offsets)
    }

    /// Makes every token before `ends[sample]` a target, or with no `ends`, none at all.
    pub(super) fn retrain(&mut self, ends: Option<&[usize]>) {
        self.trained.fill(false);
        for (&start, &end) in self.boundaries.iter().zip(ends.unwrap_or_default()) {
            self.trained[start as usize + 1..end].fill(true);
        }
    }

    fn from_boundaries(
        ids: Vec<u32>,
        mut trained: Vec<bool>,
        boundaries: Vec<u32>,
    ) -> Result<Self> {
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
        if boundaries[0] != 0 {
            return refuse("no sample starts at its first token".to_owned());
        }
        if let Some(sample) = boundaries.windows(2).position(|pair| pair[0] >= pair[1]) {
            let (start, end) = (boundaries[sample], boundaries[sample + 1]);
            return refuse(format!("sample {sample} starts at token {start} and ends at {end}"));
        }
        for &start in &boundaries[..boundaries.len() - 1] {
            trained[start as usize] = false;
        }
        Ok(Self { ids, trained, boundaries })
    }

    /// The tokens of all samples.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Whether each token is a target.
    pub fn trained(&self) -> &[bool] {
        &self.trained
    }

    /// Where each sample starts, then where the last one ends.
    pub fn boundaries(&self) -> &[u32] {
        &self.boundaries
    }

    /// Where each sample starts.
    pub fn starts(&self) -> &[u32] {
        &self.boundaries[..self.num_samples()]
    }

    /// The number of samples.
    pub fn num_samples(&self) -> usize {
        self.boundaries.len() - 1
    }

    /// The place of each sample among the tokens.
    pub fn samples(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.boundaries.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// The number of tokens in each sample.
    pub fn sample_lengths(&self) -> impl Iterator<Item = u32> + '_ {
        self.boundaries.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The position of each token within its sample.
    pub fn positions(&self) -> impl Iterator<Item = u32> + '_ {
        self.sample_lengths().flat_map(|length| 0..length)
    }

    /// The places that this takes in a batch of the given style.
    pub fn cost(&self, style: Format) -> u32 {
        (self.ids.len() - if style.is_shifted() { self.num_samples() } else { 0 }) as u32
    }

    /// NeMo's mask: whether the token after each one is a target.
    pub fn shifted_mask(&self) -> impl Iterator<Item = bool> + '_ {
        self.trained[1..].iter().copied().chain([false])
    }

    /// Hugging Face's labels: each token's id if it is a target, else [`IGNORED_LABEL`].
    pub fn labels(&self) -> impl Iterator<Item = i32> + '_ {
        let label = |(&id, &is_trained)| if is_trained { id as i32 } else { IGNORED_LABEL };
        self.ids.iter().zip(&self.trained).map(label)
    }
}

/// The stored list `name` as ids, offsets or lengths.
pub(super) fn as_counts(values: &[i64], name: &str) -> Result<Vec<u32>> {
    check_bits(values, MAX_VALUE, name)?;
    Ok(values.iter().map(|&value| value as u32).collect())
}

/// The stored list `name` as a mask.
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
