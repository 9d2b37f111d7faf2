//! The three trainers whose files and batches we speak.

use serde::{Deserialize, Serialize};

/// The layout of a packed file, or the style of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// NeMo: a `.npy` of dicts with `input_ids`, `loss_mask` and `seq_start_id`.
    #[default]
    Nemo,
    /// Megatron-Bridge: Parquet with NeMo's three lists as columns.
    Bridge,
    /// Hugging Face and TRL: Parquet with `input_ids`, `labels`, `seq_lengths` and `position_ids`.
    Hf,
}

impl Format {
    /// Whether inputs and labels are shifted before the model sees them, so that a sample of
    /// `n` tokens takes `n - 1` places in a batch rather than `n`.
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

    /// The places in a batch that a sample of `num_tokens` takes.
    pub fn cost(self, num_tokens: u32) -> u32 {
        num_tokens.saturating_sub(self.is_shifted().into())
    }
}

trainio_core::choice!(Format);
