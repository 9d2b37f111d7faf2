//! The jobs that turn rows into token files: [`pack`] for fine-tuning and [`tokenize`] for
//! pretraining.
//!
//! A job reads rows, encodes them, filters the result and writes it. Each kind implements one
//! trait, and one loop runs them all: on threads, as a `--shard`, or as a task of a [`cluster`].
//! So every job can be sharded and resumed, and its output never depends on how it was divided.

mod account;
pub mod cluster;
mod leaks;
mod merge;
pub mod pack;
mod pool;
mod run;
pub mod tokenize;
mod tokenizer_name;

pub use account::{FilterOptions, Findings};
pub use merge::{MergeOptions, MergeReport, merge};
pub use run::{InputHash, RunOptions, Shard, ShardRecord};
