//! The jobs that turn rows into token files: [`pack`] for fine-tuning and [`tokenize`] for
//! pretraining.
//!
//! A job is three plain functions over serialisable values: plan, run a shard, merge. Its output
//! depends on the input, the options and the seed, never on how the work was divided.

pub mod pack;
pub mod tokenize;
