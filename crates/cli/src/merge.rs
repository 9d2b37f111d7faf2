//! `trainio merge`.

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_jobs::{MergeOptions, MergeReport, merge};
use trainio_report::{Outcome, Summary};

/// Join the shards of `pack` or `tokenize`, or any token files that share a tokenizer
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    options: MergeOptions,
}

pub(crate) fn run(args: Args, progress: &dyn Progress) -> Result<Outcome> {
    let report = match merge(&args.options, progress)? {
        MergeReport::Packs(report) => {
            return Outcome::new(&report, crate::pack::summarise(&report));
        }
        MergeReport::Tokens(report) => report,
    };
    let verb = if report.cached { "Already merged" } else { "Merged" };
    let mut summary = Summary::new(format!("{verb} {}", counted(report.num_inputs, "token file")));
    summary.field("output", format!("{}.{{bin,idx}}", report.prefix));
    summary.field("documents", grouped(report.counts.num_documents));
    summary.field("tokens", grouped(report.counts.num_tokens));
    for note in &report.notes {
        summary.field("note", note);
    }
    Outcome::new(&report, summary)
}
