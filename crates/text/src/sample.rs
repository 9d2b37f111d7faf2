//! The training examples of one row.

use std::ops::Range;

/// Token ids, and which of them the model learns to predict.
///
/// A chat can give several samples, one for each reply. They then lie end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// The tokens, in order.
    pub ids: Vec<u32>,
    /// Whether the token at the same position is a target. Not shifted.
    pub trained: Vec<bool>,
    /// Where each sample of a chat ends in `ids`. Empty for a row that is not a chat.
    pub ends: Vec<usize>,
    /// What decides the row's side of the validation split. Empty unless the encoder was asked.
    pub split_key: Vec<u8>,
}

impl Sample {
    /// Empties the sample and keeps its memory.
    pub fn clear(&mut self) {
        self.ids.clear();
        self.trained.clear();
        self.ends.clear();
        self.split_key.clear();
    }

    /// Appends tokens that are all trained, or all not.
    pub fn extend(&mut self, ids: &[u32], is_trained: bool) {
        self.ids.extend_from_slice(ids);
        self.trained.resize(self.ids.len(), is_trained);
    }

    /// Where each of the row's samples lies in `ids`. There is always at least one.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let ends = self.ends.iter().copied().chain(self.ends.is_empty().then_some(self.ids.len()));
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
    }

    /// White space around a prompt does not make it another prompt.
    pub(crate) fn set_split_key(&mut self, text: &str) {
        self.split_key.clear();
        self.split_key.extend_from_slice(text.trim().as_bytes());
    }
}
