//! `trainio average`.

use trainio_checkpoint::{AverageOptions, ConvertOptions, Target, average};
use trainio_core::display::counted;
use trainio_core::{Progress, Result};
use trainio_report::{Outcome, Summary};
use trainio_store::Location;

/// Write the weighted mean of checkpoints of one model, or of a run's last steps
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Checkpoints of any formats, or hf://org/name; with --last, the folder of a run
    #[arg(value_name = "SRC", required = true)]
    sources: Vec<String>,

    /// A folder, NAME.safetensors or NAME.pt
    #[arg(short, long, value_name = "DST")]
    output: Location,

    /// A weight for each input, oldest step first; they need not add up to 1 [default: equal]
    #[arg(long, value_name = "W", num_args = 1.., value_delimiter = ',', allow_negative_numbers = true)]
    weights: Option<Vec<f64>>,

    /// Average the run's newest N whole steps
    #[arg(long, value_name = "N")]
    last: Option<usize>,

    /// The format [default: by the extension; for a folder safetensors, or a step of Megatron's]
    #[arg(long)]
    to: Option<Target>,

    /// Round the means to bf16, fp16, fp32 or fp64 [default: the types of the last input]
    #[arg(long)]
    dtype: Option<String>,

    /// Take FP8, MXFP4 or compressed-tensors inputs as the floats that they stand for
    #[arg(long)]
    dequantize: bool,

    /// Average this subtree of each input, and name its tensors relative to it
    #[arg(long, value_name = "PREFIX")]
    select: Option<String>,

    /// Leave out the values whose names start with these components; may be repeated
    #[arg(long, value_name = "PREFIX")]
    exclude: Vec<String>,

    /// The result's config and tokenizer: a folder, a config.json or a Hub name [default: those of the inputs]
    #[arg(long, value_name = "SRC")]
    config: Option<String>,

    /// The most in one file of a safetensors folder [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<String>,

    /// Replace an existing checkpoint
    #[arg(long)]
    overwrite: bool,
}

pub(crate) fn run(args: Args, progress: &dyn Progress) -> Result<Outcome> {
    let Args { to, dtype, dequantize, select, exclude, config, max_shard_size, overwrite, .. } =
        args;
    let mut options = AverageOptions::default();
    (options.weights, options.last) = (args.weights, args.last);
    options.convert = ConvertOptions {
        to,
        dtype,
        dequantize,
        select,
        exclude,
        config,
        max_shard_size,
        overwrite,
        ..ConvertOptions::default()
    };
    let located = args.sources.iter().map(|it| trainio_models::locate_with_note(it, progress));
    let (sources, notes): (Vec<_>, Vec<_>) = located.collect::<Result<_>>()?;
    let mut report = average(&sources, &args.output, &options, progress)?;
    report.converted.notes.extend(notes.into_iter().flatten());

    let written = &report.converted;
    let verb = if written.cached { "Already averaged" } else { "Averaged" };
    let (tensors, count) = (counted(report.num_averaged as u64, "tensor"), report.inputs.len());
    let mut summary = Summary::new(format!("{verb} {tensors} over {count} checkpoints"));
    let inputs = report.inputs.iter().map(|it| format!("{:.4} of {}", it.weight, it.source));
    summary.list("input", &inputs.collect::<Vec<_>>());
    summary.field("output", &written.output);
    let files = counted(written.files.len() as u64, "file");
    summary.field("size", format!("{} in {files}", counted(written.num_bytes, "byte")));
    summary.list("note", &written.notes);
    Outcome::new(&report, summary)
}
