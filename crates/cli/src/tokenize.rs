//! `trainio tokenize`.

mod megatron;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_jobs::cluster::tokenize_on;
use trainio_jobs::tokenize::{TokenizeOptions, TokenizeReport, tokenize};
use trainio_report::{Outcome, Summary};
use trainio_rows::short_list;

use crate::ray::{Ray, RayFlag, run_on};

/// Tokenize pretraining text into Megatron's .bin and .idx files
#[derive(clap::Args)]
#[command(mut_arg("inputs", |it| it.required_unless_present("input").conflicts_with("input")))]
pub(crate) struct Args {
    #[command(flatten)]
    options: TokenizeOptions,

    #[command(flatten)]
    on: RayFlag,

    #[command(flatten)]
    megatron: megatron::Flags,
}

pub(crate) fn run(args: Args, ray: &dyn Ray, progress: &dyn Progress) -> Result<Outcome> {
    let Args { mut options, on, megatron } = args;
    options.inputs.extend_from_slice(&megatron.input);
    if let Some(name) = megatron.tokenizer(options.tokenizer_options.tokenizer_type) {
        options.tokenizer.clone_from(name);
    }
    let mut report = match &on.ray {
        None => tokenize(&options, progress)?,
        Some(address) => run_on(ray, address, |cluster| tokenize_on(cluster, &options, progress))?,
    };
    report.notes.extend(megatron.notes(&options));
    Outcome::new(&report, summary(&report))
}

fn summary(report: &TokenizeReport) -> Summary {
    let verb = if report.cached { "Already tokenized" } else { "Tokenized" };
    let num_rows = report.outputs.first().map_or(0, |output| output.totals.counts.num_documents);
    let shard = report.shard.map(|shard| format!(" as shard {shard}")).unwrap_or_default();
    let mut summary = Summary::new(format!("{verb} {}{shard}", counted(num_rows, "document")));
    summary.field("read", short_list(&report.files));
    for output in &report.outputs {
        let counts = output.totals.counts;
        let sequences = counted(counts.num_sequences, "sequence");
        summary.field("output", format!("{}.{{bin,idx}}", output.prefix));
        summary.field("tokens", format!("{} in {sequences}", grouped(counts.num_tokens)));
    }
    summary.field("stored as", report.dtype).field("engine", &report.engine);
    if let Some(rejects) = &report.rejects {
        summary.field("rejects", rejects);
    }
    if report.num_resumed_rows > 0 {
        summary.field("resumed", format!("after {}", counted(report.num_resumed_rows, "row")));
    }
    for note in &report.notes {
        summary.field("note", note);
    }
    summary
}
