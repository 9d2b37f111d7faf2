//! The choice of algorithm.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

/// How samples are grouped into packs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// Makes as few packs as a bounded search can find, in random order. The seed never changes the
    /// number of packs.
    #[default]
    Tight,
    /// NeMo's default algorithm. It gives the same packs as NeMo after `np.random.seed(seed)`.
    FirstFitShuffle,
    /// NeMo's other algorithm, which also gives the same packs as NeMo. Packs are ordered by their
    /// longest sample.
    FirstFitDecreasing,
}

trainio_core::choice!(Algorithm);

impl Algorithm {
    /// Every algorithm, the default first.
    pub const ALL: [Self; 3] = [Self::Tight, Self::FirstFitShuffle, Self::FirstFitDecreasing];

    /// Refuses a seed that planning would refuse, so that a job can fail before it reads anything.
    pub fn check_seed(self, seed: u64) -> Result<()> {
        if self == Self::Tight || u32::try_from(seed).is_ok() {
            return Ok(());
        }
        let message = format!("`{self}` uses NumPy's generator, which has no seed {seed}");
        Err(Error::usage(message).with_hint(format!("choose a seed from 0 to {}", u32::MAX)))
    }
}
