//! Fine-tuning rows to packed files.
//!
//! [`plan`] checks the options and fixes the job's identity. [`run_shard`] tokenizes any parts of
//! the input and spills the tokens to disk. [`merge`] plans packs from the lengths alone, and
//! copies each sample from the spill into its pack. [`pack`] does all three on this machine.

mod counts;
mod merge;
mod options;
mod outputs;
mod plan;
mod report;
mod settings;
mod shard;
mod spill;
mod spread;
#[cfg(test)]
mod tests;

use trainio_core::{Progress, Result, Unit, parallel};
use trainio_store::Scratch;

pub use self::counts::Counts;
pub use self::merge::merge;
pub use self::options::{Compat, Options, Overflow};
pub use self::outputs::Claim;
pub use self::plan::{Plan, plan};
pub use self::report::{FileTotals, Report, Totals};
use self::settings::Settings;
pub use self::shard::{Shard, run_shard};
pub(crate) use self::spread::SpreadJob;
pub use self::spread::pack_on;

/// Packs the input of `options`, unless the output is already this job's finished result.
pub fn pack(options: &Options, progress: &dyn Progress) -> Result<Report> {
    let num_workers = parallel::num_workers(options.workers)?;
    let (plan, tokenizer) = plan(options, progress)?;
    let claim = Claim::new(&plan, progress)?;
    if let Some(totals) = claim.finished_totals(&plan)? {
        return Report::new(&plan, &tokenizer, totals, true);
    }

    progress.begin("tokenizing", plan.input.num_bytes(), Unit::Bytes);
    let mut tokens = Scratch::beside(&plan.outputs.train)?;
    let parts = plan.input.parts(u64::MAX)?;
    let shard = run_shard(&plan, &tokenizer, &parts, &mut tokens, num_workers, progress)?;
    let shards = vec![(shard, tokens.into_source()?)];
    let totals = merge(&plan, &tokenizer, shards, claim, num_workers, progress)?;
    Report::new(&plan, &tokenizer, totals, false)
}
