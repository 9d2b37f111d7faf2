//! Plans sequence packing: given the samples' lengths, decides which samples share a pack.
//!
//! Samples of one length are interchangeable, so every [`Algorithm`] first decides which lengths
//! share a pack, and then assigns the samples of each length to those positions at random. A
//! [`PackPlan`] depends on the lengths, the pack size, the algorithm and the seed, and on nothing
//! else.
//!
//! ```
//! use trainio_packing::{Algorithm, plan_packs};
//!
//! let plan = plan_packs(&[5, 4, 4, 3, 2, 2], 10, Algorithm::Tight, 0)?;
//! assert_eq!((plan.num_packs(), plan.lower_bound), (2, 2));
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod algorithm;
mod bound;
mod copies;
mod first_fit;
mod histogram;
mod tight;

pub use algorithm::Algorithm;
pub use copies::plan_packs_of_copies;
use histogram::Histogram;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Progress, Result, Silent};

/// Which samples go in which pack. Each sample is in exactly one, and no pack is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackPlan {
    /// The sample indices of all packs, concatenated.
    pub indices: Vec<u32>,
    /// Where each pack starts in `indices`, and then where the last one ends.
    pub offsets: Vec<u32>,
    /// No plan for these lengths has fewer packs than this.
    pub lower_bound: u64,
}

impl PackPlan {
    /// The number of packs.
    pub fn num_packs(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The samples of one pack.
    ///
    /// # Panics
    /// If `number` is not below [`Self::num_packs`].
    pub fn pack(&self, number: usize) -> &[u32] {
        &self.indices[self.offsets[number] as usize..self.offsets[number + 1] as usize]
    }

    /// The samples of each pack in turn.
    pub fn packs(&self) -> impl ExactSizeIterator<Item = &[u32]> + Clone {
        (0..self.num_packs()).map(|number| self.pack(number))
    }
}

/// Groups samples into packs whose lengths add up to at most `pack_size`. A length may be 0.
pub fn plan_packs(
    lengths: &[u32],
    pack_size: u32,
    algorithm: Algorithm,
    seed: u64,
) -> Result<PackPlan> {
    plan_packs_cancellable(lengths, pack_size, algorithm, seed, &Silent)
}

/// As [`plan_packs`], but stops when `progress` is cancelled. It only checks for cancellation, and
/// reports no progress.
pub fn plan_packs_cancellable(
    lengths: &[u32],
    pack_size: u32,
    algorithm: Algorithm,
    seed: u64,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    if pack_size == 0 {
        return Err(Error::usage("`pack_size` must be at least 1"));
    }
    algorithm.check_seed(seed)?;
    if u32::try_from(lengths.len()).is_err() {
        let (found, most) = (grouped(lengths.len() as u64), grouped(u32::MAX.into()));
        return Err(Error::unsupported(format!("cannot plan {found} samples; the most is {most}"))
            .with_hint("pack the input in several parts"));
    }
    let Some(longest) = lengths.iter().copied().max() else {
        return Ok(PackPlan { indices: Vec::new(), offsets: vec![0], lower_bound: 0 });
    };
    if longest > pack_size {
        return Err(too_long(lengths, longest, pack_size));
    }
    let histogram = Histogram::new(lengths, longest);
    match algorithm {
        Algorithm::Tight => tight::plan(&histogram, pack_size, seed, progress),
        Algorithm::FirstFitShuffle => first_fit::shuffled(&histogram, pack_size, seed, progress),
        Algorithm::FirstFitDecreasing => {
            first_fit::decreasing(&histogram, pack_size, seed, progress)
        }
    }
}

fn too_long(lengths: &[u32], longest: u32, pack_size: u32) -> Error {
    let count = lengths.iter().filter(|&&length| length > pack_size).count();
    let place = lengths.iter().take_while(|&&length| length != longest).count();
    Error::bad_input(format!(
        "{} cannot fit in a pack of {}; the longest, at index {place}, has length {}",
        counted(count as u64, "sample"),
        grouped(pack_size.into()),
        grouped(longest.into()),
    ))
    .with_hint("raise `pack_size`, or first truncate, split or drop what is too long")
}
