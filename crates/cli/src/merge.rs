//! `trainio merge`.

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_prepare::tokenize::merge;
use trainio_report::{Outcome, Summary};
use trainio_store::Location;

/// Join token files: the shards of one job, or any that share a tokenizer
#[derive(clap::Args)]
pub struct Args {
    /// Prefixes such as web_text_document, their .idx files, globs or folders
    #[arg(value_name = "PREFIX", required = true)]
    inputs: Vec<String>,

    /// Writes PREFIX.bin and PREFIX.idx
    #[arg(short, long, visible_alias = "output-prefix", value_name = "PREFIX")]
    output: Location,

    /// Replace an existing output
    #[arg(long)]
    overwrite: bool,
}

pub fn run(args: Args, progress: &dyn Progress) -> Result<Outcome> {
    let report = merge(&args.inputs, &args.output, args.overwrite, progress)?;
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
