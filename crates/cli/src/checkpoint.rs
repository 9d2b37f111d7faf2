//! `trainio convert` and `trainio diff`.

use trainio_checkpoint::{self as checkpoint, ConvertOptions, ConvertReport, DiffOptions, Target};
use trainio_core::display::{counted, grouped, names};
use trainio_core::{Progress, Result};
use trainio_report::{Outcome, Summary};
use trainio_store::Location;

/// Write a checkpoint in another format, type or number of shards
#[derive(clap::Args)]
pub(crate) struct ConvertArgs {
    /// A checkpoint file or folder of any format, or hf://org/name
    #[arg(value_name = "SRC")]
    source: String,

    /// NAME.safetensors, NAME.pt (or .pth, .bin, .ckpt), or a folder
    #[arg(value_name = "DST")]
    output: Location,

    /// The format [default: by the extension; safetensors for a folder]
    #[arg(long)]
    to: Option<Target>,

    /// Cast floats to bf16, fp16, fp32 or fp64; routers, quantisation scales and step counters keep their type
    #[arg(long)]
    dtype: Option<String>,

    /// Turn FP8, MXFP4 or compressed-tensors weights into floats of --dtype or the config's type, and mend the config
    #[arg(long)]
    dequantize: bool,

    /// Keep this subtree, and name its tensors relative to it
    #[arg(long, value_name = "PREFIX")]
    select: Option<String>,

    /// Leave out the values whose names start with these components; may be repeated
    #[arg(long, value_name = "PREFIX")]
    exclude: Vec<String>,

    /// Take these leading components off the names that have them
    #[arg(long, value_name = "PREFIX")]
    strip_prefix: Option<String>,

    /// Replace the leading components OLD of names with NEW; may be repeated
    #[arg(long, value_name = "OLD=NEW")]
    rename: Vec<String>,

    /// Make a folder for from_pretrained with this config and tokenizer: a folder, a config.json or a Hub name [default: those of the save]
    #[arg(long, value_name = "SRC")]
    config: Option<String>,

    /// Merge this LoRA, rsLoRA or DoRA adapter of PEFT's: a folder or hf://org/name
    #[arg(long, value_name = "ADAPTER")]
    merge_adapter: Option<String>,

    /// The most in one file of a safetensors folder [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<String>,

    /// Replace an existing checkpoint
    #[arg(long)]
    overwrite: bool,
}

/// Compare two checkpoints of any formats; exits with 1 if they differ
#[derive(clap::Args)]
pub(crate) struct DiffArgs {
    /// A checkpoint file or folder
    a: Location,

    /// Another
    b: Location,

    /// Compare only this subtree of both
    #[arg(long, value_name = "PREFIX", conflicts_with_all = ["select_a", "select_b"])]
    select: Option<String>,

    /// Compare only this subtree of A
    #[arg(long, value_name = "PREFIX")]
    select_a: Option<String>,

    /// Compare only this subtree of B
    #[arg(long, value_name = "PREFIX")]
    select_b: Option<String>,

    /// Accept differences up to this size, and other types [default: bit for bit]
    #[arg(long)]
    tolerance: Option<f64>,

    /// Leave out the other files of a folder, such as the config and the optimizer
    #[arg(long)]
    weights_only: bool,
}

pub(crate) fn convert(args: ConvertArgs, progress: &dyn Progress) -> Result<Outcome> {
    let ConvertArgs {
        source,
        output,
        to,
        dtype,
        dequantize,
        select,
        exclude,
        strip_prefix,
        rename,
        config,
        merge_adapter,
        max_shard_size,
        overwrite,
    } = args;
    let options = ConvertOptions {
        to,
        dequantize,
        select,
        exclude,
        strip_prefix,
        rename,
        config,
        dtype,
        max_shard_size,
        overwrite,
    };
    let (source, note) = trainio_models::locate_with_note(&source, progress)?;
    let Some(adapter) = merge_adapter else {
        let mut report = checkpoint::convert(&source, &output, &options, progress)?;
        report.notes.extend(note);
        return Outcome::new(&report, summarise(&report));
    };
    let mut report = checkpoint::convert_merged(&source, &adapter, &output, &options, progress)?;
    report.converted.notes.extend(note);
    let mut summary = summarise(&report.converted);
    summary.field("merged", counted(report.num_merged as u64, "weight"));
    if report.num_replaced > 0 {
        summary.field("replaced", counted(report.num_replaced as u64, "tensor"));
    }
    Outcome::new(&report, summary)
}

fn summarise(report: &ConvertReport) -> Summary {
    let verb = if report.cached { "Already converted" } else { "Converted" };
    let tensors = counted(report.num_tensors as u64, "tensor");
    let mut summary =
        Summary::new(format!("{verb} {tensors} from {} to {}", report.from, report.to));
    summary.field("output", &report.output);
    let files = counted(report.files.len() as u64, "file");
    summary.field("size", format!("{} in {files}", counted(report.num_bytes, "byte")));
    if report.num_dequantized > 0 {
        summary.field("dequantised", counted(report.num_dequantized as u64, "tensor"));
    }
    if report.num_cast > 0 {
        summary.field("cast", counted(report.num_cast as u64, "tensor"));
    }
    if !report.kept.is_empty() {
        summary.field("not cast", counted(report.kept.len() as u64, "tensor"));
    }
    summary.list("note", &report.notes);
    summary
}

pub(crate) fn diff(args: DiffArgs, progress: &dyn Progress) -> Result<Outcome> {
    let options = DiffOptions {
        select_a: args.select_a.or(args.select.clone()),
        select_b: args.select_b.or(args.select),
        tolerance: args.tolerance,
        weights_only: args.weights_only,
    };
    let report = checkpoint::diff(&args.a, &args.b, &options, progress)?;
    let mut summary = Summary::new(match (report.equal, report.not_read.is_empty()) {
        (true, true) if report.unmatched_values.is_empty() => "The checkpoints are equal",
        (true, true) => "The checkpoints are equal, apart from values that only one has",
        (true, false) => "The checkpoints are equal, apart from what was not read",
        (false, _) => "The checkpoints differ",
    });
    summary.field("equal", counted(report.num_equal as u64, "tensor"));
    for (label, files) in
        [("equal files", &report.equal_files), ("files differ", &report.different_files)]
    {
        if !files.is_empty() {
            summary.field(label, names(files));
        }
    }
    if report.max_difference > 0.0 {
        summary.field("largest gap", format!("{:.3e}", report.max_difference));
    }
    for (label, only) in [("only in A", &report.only_in_a), ("only in B", &report.only_in_b)] {
        if !only.is_empty() {
            summary.field(label, names(only));
        }
    }
    let mut different: Vec<_> = report.different.iter().collect();
    let size = |it: &checkpoint::Difference| it.max_difference.unwrap_or(f64::INFINITY);
    different.sort_by(|a, b| size(b).total_cmp(&size(a)));
    let lines = different.iter().map(|it| {
        let mut parts =
            Vec::from_iter((it.a != it.b).then(|| format!("{} against {}", it.a, it.b)));
        if let (Some(count @ 1..), Some(gap)) = (it.num_different, it.max_difference) {
            parts.push(format!("{}, by up to {gap:.3e}", counted(count, "element")));
        }
        if it.num_non_finite > 0 {
            parts.push(format!("{} not finite on one side", grouped(it.num_non_finite)));
        }
        format!("{}: {}", it.name, parts.join("; "))
    });
    let values =
        report.different_values.iter().map(|(name, a, b)| format!("{name}: {a} against {b}"));
    summary.list("differs", &lines.chain(values).collect::<Vec<_>>());
    if !report.unmatched_values.is_empty() {
        summary.field(
            "note",
            format!("other values that only one has: {}", names(&report.unmatched_values)),
        );
    }
    summary.not_read(&report.not_read).list("note", &report.notes);
    Ok(Outcome { is_success: report.equal, ..Outcome::new(&report, summary)? })
}
