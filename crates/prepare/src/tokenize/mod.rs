//! Pretraining text to Megatron token files.
//!
//! [`plan`] finds the input, loads the tokenizer and cuts the input into parts. [`run_shard`]
//! encodes a run of those parts, or all of them, straight into its output files. [`merge`] joins
//! shards into the files that one run would have written. [`tokenize`] is the first two in one.
//!
//! The input is hashed part by part while it is encoded, so no process reads more than its share.

mod encode;
mod existing;
mod journal;
mod merge;
mod options;
mod plan;
mod report;
mod run;
mod sentences;
mod spread;
mod vocabulary;

pub use merge::{MergeReport, merge};
pub use options::{RunOptions, Shard, TokenizeOptions};
pub use plan::{Plan, Recipe, plan};
pub use report::{JobRecord, OutputReport, ShardRecord, Tally, TokenizeReport, Totals};
pub use run::run_shard;
pub(crate) use spread::SpreadJob;
pub use spread::tokenize_on;
use trainio_core::{Progress, Result};
use trainio_store::Location;
pub use trainio_tokenizer::{TokenizerOptions, TokenizerType};
pub use vocabulary::Vocabulary;

pub use crate::parts::InputHash;

/// Tokenizes `inputs` into `OUTPUT_KEY_document.bin` and `.idx` for each key, or into
/// `OUTPUT_KEY_sentence` when splitting sentences.
pub fn tokenize(
    inputs: &[String],
    output: &Location,
    options: &TokenizeOptions,
    run_options: &RunOptions,
    progress: &dyn Progress,
) -> Result<TokenizeReport> {
    run_options.check()?;
    run_shard(&plan(inputs, options)?, output, run_options, progress)
}
