//! `trainio explain`.

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_loader::{Explanation, Passage, RunFile, SampleOrigin};
use trainio_report::{Outcome, Summary};
use trainio_store::Location;

/// List the documents in one step of a training run, with their text
#[derive(clap::Args)]
pub struct Args {
    /// The arguments of `build_datasets` and `Loader`, as TOML
    #[arg(value_name = "RUN.toml")]
    run: Location,

    /// The optimiser step, counted from 0 (Megatron's log counts from 1)
    #[arg(long, value_name = "N")]
    step: u64,
}

pub fn run(args: Args, progress: &dyn Progress) -> Result<Outcome> {
    let explanation = trainio_loader::explain(&RunFile::read(&args.run)?, args.step, progress)?;
    Outcome::new(&explanation, describe(&explanation))
}

fn describe(explanation: &Explanation) -> Summary {
    let Explanation { step, first_sample, global_batch_size, samples, notes } = explanation;
    let (step, size) = (grouped(*step), counted(*global_batch_size, "sample"));
    let mut summary =
        Summary::new(format!("Step {step} reads {size}, after {}", grouped(*first_sample)));
    for note in notes {
        summary.paragraph(format!("note: {note}"));
    }
    for origin in samples {
        summary.paragraph(describe_sample(origin));
    }
    summary
}

fn describe_sample(origin: &SampleOrigin) -> String {
    let SampleOrigin { sample, dp_rank, micro_batch, source, epoch, documents } = origin;
    let epoch = epoch.map(|epoch| format!(", epoch {epoch}")).unwrap_or_default();
    let mut lines = vec![format!(
        "sample {sample} (rank {dp_rank}, micro batch {micro_batch}): {source}{epoch}"
    )];
    for Passage { file, document, tokens, ids, text } in documents {
        lines.push(format!("  {file}, document {document}, tokens {tokens:?}"));
        let text = text.clone().unwrap_or_else(|| format!("{ids:?}"));
        // The bar keeps a document's own lines from passing for ours.
        lines.extend(text.lines().map(|line| format!("  | {line}")));
    }
    lines.join("\n")
}
