//! Fine-tuning rows to packed files.
//!
//! An encoder turns each row into samples, a filter applies the length limit and the validation
//! split, and what is kept goes to a spill on disk. Once all rows are there, duplicates are found
//! and the mix is drawn. Packs are then planned from the sizes alone, and each sample is copied from
//! the spill into its pack. A shard is a spill that is not packed yet.

mod checks;
mod counts;
mod draw;
mod filter;
mod job;
mod merge;
mod mix;
mod options;
mod outputs;
mod pairs;
mod plan;
mod preview;
mod report;
mod select;
mod settings;
mod shard;
mod spill;
#[cfg(test)]
mod tests;
mod trainer;
mod write;

use trainio_core::{Progress, Result};
pub use trainio_token_files::packed::Layout;

pub use self::counts::{Counts, FileTotals, SourceTotals, Totals};
pub(crate) use self::job::PackJob;
pub(crate) use self::merge::{find_shards, merge};
pub use self::mix::{MixOptions, Source};
pub use self::options::{Compat, OtherOutputs, Overflow, PackOptions, PackingOptions};
pub use self::preview::{Preview, preview};
pub use self::report::PackReport;
pub use self::trainer::TrainerSettings;
use crate::run::{Job, Run, execute};

/// Tokenizes and packs the input, unless the output is already this job's finished result.
pub fn pack(options: &PackOptions, progress: &dyn Progress) -> Result<PackReport> {
    let options = &options.with_mix_read()?;
    let job = PackJob::new(options, false, progress)?;
    let run = Run::new(job.parts(), &options.output, &options.running, progress)?;
    PackReport::of_run(&job, options, &run, execute(&job, &run, &options.running)?)
}
