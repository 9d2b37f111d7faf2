//! The unit of training data, from a row to a batch.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// One or more sequences of tokens, typed columns, and where they came from.
///
/// A chat is a sample of one sequence, and a preference pair is a sample of two. A pack has the
/// sequences of all samples in it, and a GPT window has one for each document that it touches.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// The tokens of all sequences, end to end.
    pub ids: Vec<u32>,
    /// Whether the model learns to predict the token at the same position. It is empty for
    /// pretraining text, where the objective chooses the targets.
    pub trained: Vec<bool>,
    /// Where each sequence ends in `ids`.
    pub ends: Vec<usize>,
    /// Named values that go with the tokens.
    pub columns: Vec<(Cow<'static, str>, Column)>,
    /// Where the sample came from.
    pub origin: Origin,
}

/// One named value of a [`Sample`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of the types")]
pub enum Column {
    Flag(bool),
    Count(u64),
    Bytes(Vec<u8>),
    Text(String),
    Flags(Vec<bool>),
    Floats(Vec<f32>),
}

/// The row that a sample was made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The index of its source in a blend.
    pub source: u32,
    /// The index of its file in that source.
    pub file: u32,
    /// Its line in that file, or its row in Parquet, counted from 1. It is 0 if it is not known.
    pub line: u64,
}

const IS_PADDING: &str = "is_padding";
const MARGINS: &str = "margins";
const DESIRABLE: &str = "desirable";
const ROW: &str = "row";

impl Sample {
    /// Empties the sample and keeps its memory.
    pub fn clear(&mut self) {
        self.ids.clear();
        self.trained.clear();
        self.ends.clear();
        self.columns.clear();
        self.origin = Origin::default();
    }

    /// Appends tokens that are either all trained or all untrained.
    pub fn extend(&mut self, ids: &[u32], is_trained: bool) {
        self.ids.extend_from_slice(ids);
        self.trained.resize(self.ids.len(), is_trained);
    }

    /// The position of each sequence in `ids`.
    pub fn sequences(&self) -> impl Iterator<Item = Range<usize>> + Clone + '_ {
        self.ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end)..end))
    }

    /// Adds a column.
    pub fn set(&mut self, name: &'static str, value: Column) {
        self.columns.push((name.into(), value));
    }

    /// Removes the column `name` and returns its value.
    pub fn take(&mut self, name: &str) -> Option<Column> {
        let number = self.columns.iter().position(|(own, _)| own == name)?;
        Some(self.columns.remove(number).1)
    }

    /// The value of the column `name`, if that is a count.
    pub fn count(&self, name: &str) -> Option<u64> {
        self.columns.iter().find_map(|column| match column {
            (own, Column::Count(count)) if own == name => Some(*count),
            _ => None,
        })
    }

    /// Adds the margins of preference pairs. A pair is a chosen sequence, then a rejected one.
    pub fn add_margins(&mut self, more: &[f32]) {
        match self.columns.iter_mut().find(|(name, _)| name == MARGINS) {
            Some((_, Column::Floats(margins))) => margins.extend(more),
            _ => self.set(MARGINS, Column::Floats(more.into())),
        }
    }

    /// The margin of each pair, if the sequences are preference pairs.
    pub fn margins(&self) -> Option<&[f32]> {
        self.columns.iter().find_map(|column| match column {
            (name, Column::Floats(margins)) if name == MARGINS => Some(&margins[..]),
            _ => None,
        })
    }

    /// Adds the labels of sequences that end in a good or a bad reply.
    pub fn add_desirable(&mut self, more: &[bool]) {
        match self.columns.iter_mut().find(|(name, _)| name == DESIRABLE) {
            Some((_, Column::Flags(labels))) => labels.extend(more),
            _ => self.set(DESIRABLE, Column::Flags(more.into())),
        }
    }

    /// Whether the reply of each sequence is a good one, if the replies are labelled.
    pub fn desirable(&self) -> Option<&[bool]> {
        self.columns.iter().find_map(|column| match column {
            (name, Column::Flags(labels)) if name == DESIRABLE => Some(&labels[..]),
            _ => None,
        })
    }

    /// Makes the sample carry a row, as JSON text, that is written out with its tokens.
    pub fn set_row(&mut self, json: String) {
        self.set(ROW, Column::Text(json));
    }

    /// The row that the sample carries.
    pub fn row(&self) -> Option<&str> {
        self.columns.iter().find_map(|column| match column {
            (name, Column::Text(json)) if name == ROW => Some(json.as_str()),
            _ => None,
        })
    }

    /// Appends the margins, labels or row of `later`, whose sequences follow in the same pack.
    pub fn append_columns(&mut self, later: &mut Self) {
        later.margins().into_iter().for_each(|margins| self.add_margins(margins));
        later.desirable().into_iter().for_each(|labels| self.add_desirable(labels));
        later.take(ROW).into_iter().for_each(|row| self.set(ROW, row));
    }

    /// The number of preference pairs. Each is two of the sequences.
    pub fn num_pairs(&self) -> usize {
        self.margins().map_or(0, <[f32]>::len)
    }

    /// Turns this into a padding sample, which fills a batch and has no loss.
    pub fn make_padding(&mut self) {
        self.trained.fill(false);
        self.set(IS_PADDING, Column::Flag(true));
    }

    /// Whether this is a padding sample.
    pub fn is_padding(&self) -> bool {
        self.columns.iter().any(|(name, _)| name == IS_PADDING)
    }
}
