//! The batch conventions of the three supported trainers.

use serde::{Deserialize, Serialize};

/// The keys and conventions of a batch. A file of any layout can be read in any style.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BatchStyle {
    /// NeMo: a row for each pack, with shifted labels and `cu_seqlens`.
    Nemo,
    /// Megatron-Bridge: NeMo's rows, with the boundary keys of Transformer Engine.
    Bridge,
    /// transformers and TRL: one row for all packs, with unshifted labels.
    Hf,
}

impl BatchStyle {
    /// Whether inputs and labels are shifted before the model sees them, so that a sample of
    /// `n` tokens takes `n - 1` positions in a batch rather than `n`.
    pub fn is_shifted(self) -> bool {
        self != Self::Hf
    }

    /// The keys of a dataset's item in this style.
    pub fn item_keys(self) -> [&'static str; 3] {
        match self {
            Self::Hf => ["input_ids", "labels", "seq_lengths"],
            _ => ["input_ids", "loss_mask", "seq_boundaries"],
        }
    }

    /// The positions in a batch that a sample of `num_tokens` takes.
    pub fn cost(self, num_tokens: u32) -> u32 {
        num_tokens.saturating_sub(self.is_shifted().into())
    }
}

trainio_core::choice!(BatchStyle);
