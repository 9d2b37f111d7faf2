//! Low-rank adapters, merged into their base as its tensors are read.
//!
//! [`LowRank`] does the arithmetic for one weight, and works with adapters in any format. The other
//! modules read PEFT's format, for [`convert_merged`](crate::convert_merged).

mod changes;
mod classifier;
mod config;
mod experts;
mod low_rank;
mod merge;
mod names;
mod peft;
mod stored;
mod token_ids;
mod update;
mod vocabulary;

pub use low_rank::LowRank;
pub(crate) use merge::{Base, merge};
pub(crate) use peft::Peft;
