//! `trainio explain`.

use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Progress, Result};
use trainio_loader::{Explanation, Passage, RunFile, SampleOrigin};
use trainio_report::Summary;
use trainio_store::Location;

use crate::Printout;

/// List the documents in one step of a training run, with their text
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The arguments of `build_datasets` and `Loader`, as TOML
    #[arg(value_name = "RUN.toml")]
    run: Location,

    /// The optimiser step, counted from 0 (Megatron's log counts from 1)
    #[arg(long, value_name = "N")]
    step: u64,
}

pub(crate) fn run(args: Args, as_json: bool, progress: &dyn Progress) -> Result<Printout> {
    let explanation = trainio_loader::explain(&RunFile::read(&args.run)?, args.step, progress)?;
    // An `Outcome` would hold each id as a JSON value, in twenty times the memory.
    let text = match as_json {
        true => {
            serde_json::to_string(&explanation).map_err(|it| Error::bad_input(it.to_string()))?
        }
        false => describe(&explanation).into(),
    };
    Ok(Printout { text, is_success: true })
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
    for Passage { file, document, tokens, ids, row, text } in documents {
        let row = row.as_ref().map(|row| format!(", from {row}")).unwrap_or_default();
        lines.push(format!("  {file}, document {document}, tokens {tokens:?}{row}"));
        let text = text.clone().unwrap_or_else(|| format!("{ids:?}"));
        // The bar keeps a document's lines from being mistaken for the report's.
        lines.extend(text.lines().map(|line| format!("  | {line}")));
    }
    lines.join("\n")
}
