//! The three trainers whose files and batches we speak.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

/// The layout of a packed file, or the style of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// NeMo: a `.npy` of dicts with `input_ids`, `loss_mask` and `seq_start_id`.
    #[default]
    Nemo,
    /// Megatron-Bridge: Parquet with NeMo's three lists as columns.
    Bridge,
    /// Hugging Face and TRL: Parquet with `input_ids`, `labels` and `seq_lengths`.
    Hf,
}

impl Format {
    /// Whether inputs and labels are shifted before the model sees them, so that a sample of
    /// `n` tokens takes `n - 1` places in a batch rather than `n`.
    pub fn is_shifted(self) -> bool {
        self != Self::Hf
    }

    /// The places in a batch that a sample of `num_tokens` takes.
    pub fn cost(self, num_tokens: u32) -> u32 {
        num_tokens.saturating_sub(self.is_shifted().into())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nemo => "nemo",
            Self::Bridge => "bridge",
            Self::Hf => "hf",
        })
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Nemo, Self::Bridge, Self::Hf];
        all.into_iter().find(|format| format.to_string() == name).ok_or_else(|| {
            Error::usage(format!("unknown format `{}`", excerpt(name)))
                .with_hint("choose `nemo`, `bridge` or `hf`")
        })
    }
}
