//! Pretraining text to Megatron token files.
//!
//! The input is hashed part by part while it is encoded, so no process reads more than its share.
//! A shard is an ordinary token file, and [`merge`](crate::merge) joins shards into the files that
//! one run would have written.

mod encode;
mod existing;
mod job;
mod merge;
mod options;
mod output;
mod record;
mod report;
mod row_log;
mod sentences;
mod vocabulary;

pub(crate) use job::TokenizeJob;
pub use merge::MergedTokens;
pub(crate) use merge::merge;
pub use options::{DocumentOptions, TokenizeOptions};
pub use record::{JobRecord, Recipe, Tally};
pub use report::{OutputReport, TokenizeReport, Totals};
use trainio_core::{Progress, Result};
pub use trainio_tokenizer::{TokenizerOptions, TokenizerType};
pub use vocabulary::Vocabulary;

use crate::run::{Run, execute};

/// Tokenizes the input into `OUTPUT_KEY_document.bin` and `.idx` for each key, or into
/// `OUTPUT_KEY_sentence` when splitting sentences.
pub fn tokenize(options: &TokenizeOptions, progress: &dyn Progress) -> Result<TokenizeReport> {
    let job = TokenizeJob::new(options, progress)?;
    let run = Run::new(&job.parts, &options.output, &options.running, progress)?;
    TokenizeReport::new(&job, &run, execute(&job, &run, &options.running)?)
}
