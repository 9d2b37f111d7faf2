//! The choice of algorithm.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

/// How samples are grouped into packs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// As few packs as a bounded search finds, in random order. The seed never changes how many.
    #[default]
    Tight,
    /// NeMo's default, with the packs that NeMo gives after `np.random.seed(seed)`.
    FirstFitShuffle,
    /// NeMo's other algorithm, likewise. Packs come out ordered by their longest sample.
    FirstFitDecreasing,
}

impl Algorithm {
    /// Every algorithm, the default first.
    pub const ALL: [Self; 3] = [Self::Tight, Self::FirstFitShuffle, Self::FirstFitDecreasing];

    /// The name in options and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tight => "tight",
            Self::FirstFitShuffle => "first_fit_shuffle",
            Self::FirstFitDecreasing => "first_fit_decreasing",
        }
    }

    /// Refuses a seed that planning would refuse, so that a job can fail before it reads anything.
    pub fn check_seed(self, seed: u64) -> Result<()> {
        if self == Self::Tight || u32::try_from(seed).is_ok() {
            return Ok(());
        }
        let message = format!("`{self}` uses NumPy's generator, which has no seed {seed}");
        Err(Error::usage(message).with_hint(format!("choose a seed from 0 to {}", u32::MAX)))
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|algorithm| algorithm.name() == name).ok_or_else(|| {
            Error::usage(format!("unknown packing algorithm `{}`", excerpt(name)))
                .with_hint(format!("choose one of {}", names(Self::ALL)))
        })
    }
}
