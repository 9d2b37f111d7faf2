//! The jobs that turn rows into token files: [`pack`] for fine-tuning and [`tokenize`] for
//! pretraining.
//!
//! A job is three plain functions over serialisable values: plan, run a shard, merge. Its output
//! depends on the input, the options and the seed, never on how the work was divided.
//! [`cluster`] calls the same functions from many processes.

pub mod cluster;
pub mod pack;
mod parts;
mod pool;
pub mod tokenize;
mod tokenizer_name;
