//! One training example.

/// Token ids, and which of them the model learns to predict.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// The tokens, in order.
    pub ids: Vec<u32>,
    /// Whether the token at the same place is a target. Not shifted.
    pub trained: Vec<bool>,
}

impl Sample {
    /// Empties the sample and keeps its memory.
    pub fn clear(&mut self) {
        self.ids.clear();
        self.trained.clear();
    }

    /// Appends tokens that are all trained, or all not.
    pub fn extend(&mut self, ids: &[u32], is_trained: bool) {
        self.ids.extend_from_slice(ids);
        self.trained.resize(self.ids.len(), is_trained);
    }
}
