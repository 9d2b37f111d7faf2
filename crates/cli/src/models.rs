//! `import` and `export`.

use trainio_core::display::{grouped, shell_quoted};
use trainio_core::{Progress, Result};
use trainio_models::{AdapterOutput, ExportOptions, Framework, ImportOptions, Mtp, Report};
use trainio_report::{Outcome, Summary};
use trainio_store::Location;

/// Convert a Hugging Face model for NeMo, Megatron-Bridge or Megatron
#[derive(clap::Args)]
pub(crate) struct ImportArgs {
    /// hf://org/name[@revision], or a folder
    #[arg(value_name = "SRC")]
    source: String,

    /// The folder to write [default: one in the cache]
    #[arg(short, long, value_name = "DST")]
    output: Option<Location>,

    /// The framework. Most recent families import only for bridge, or for megatron too
    #[arg(long, default_value = "nemo")]
    to: Framework,

    /// Cast the weights to bf16, fp16 or fp32
    #[arg(long)]
    dtype: Option<String>,

    /// A Hub name, folder or file to use in place of the model's own tokenizer
    #[arg(long)]
    tokenizer: Option<String>,

    /// Whether to keep or drop a multi-token prediction head
    #[arg(long, default_value = "keep", hide_possible_values = true, value_name = "keep|drop")]
    mtp: Mtp,

    /// Convert again, and replace the earlier result. Other files in its folder stay
    #[arg(long)]
    overwrite: bool,
}

/// Convert a NeMo, Megatron-Bridge or Megatron checkpoint to a Hugging Face folder
#[derive(clap::Args)]
pub(crate) struct ExportArgs {
    /// A checkpoint's folder, or a run's
    #[arg(value_name = "SRC")]
    source: Location,

    /// The folder to write
    #[arg(short, long, value_name = "DST")]
    output: Location,

    /// The step of a run [default: the latest that was saved whole]
    #[arg(long, value_name = "N")]
    step: Option<u64>,

    /// Cast the weights to bf16, fp16 or fp32
    #[arg(long)]
    dtype: Option<String>,

    /// The model's config, for a source that has none: a Hub name, a folder or a file
    #[arg(long, value_name = "SRC")]
    config: Option<String>,

    /// A Hub name, folder or file to use in place of the source's tokenizer
    #[arg(long)]
    tokenizer: Option<String>,

    /// A Jinja file to use in place of the tokenizer's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<Location>,

    /// Merge a NeMo adapter into its base, or write it alone for PEFT
    #[arg(long, default_value = "merge")]
    adapter: AdapterOutput,

    /// An adapter's base checkpoint, if it has moved since training
    #[arg(long, value_name = "SRC")]
    base: Option<Location>,

    /// Keep a multi-token prediction head, drop it, or copy that of the model that --config names
    #[arg(long, default_value = "keep")]
    mtp: Mtp,

    /// The largest size of one file of weights [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<String>,

    /// Replace the earlier result. Other files in its folder stay
    #[arg(long)]
    overwrite: bool,
}

pub(crate) fn import(args: ImportArgs, progress: &dyn Progress) -> Result<Outcome> {
    let mut options = ImportOptions::default();
    (options.to, options.dtype, options.mtp) = (args.to, args.dtype, args.mtp);
    (options.tokenizer, options.overwrite) = (args.tokenizer, args.overwrite);
    outcome(
        "imported",
        &trainio_models::import(&args.source, args.output.as_ref(), &options, progress)?,
    )
}

pub(crate) fn export(args: ExportArgs, progress: &dyn Progress) -> Result<Outcome> {
    let mut options = ExportOptions::default();
    (options.step, options.dtype, options.config) = (args.step, args.dtype, args.config);
    (options.tokenizer, options.chat_template) = (args.tokenizer, args.chat_template);
    (options.adapter, options.base, options.mtp) = (args.adapter, args.base, args.mtp);
    (options.max_shard_size, options.overwrite) = (args.max_shard_size, args.overwrite);
    outcome(
        "exported",
        &trainio_models::export(&args.source, Some(&args.output), &options, progress)?,
    )
}

fn outcome(verb: &str, report: &Report) -> Result<Outcome> {
    let content = &report.content;
    let verb = match report.cached {
        true => format!("Already {verb}"),
        false => verb[..1].to_uppercase() + &verb[1..],
    };
    let mut summary = Summary::new(format!(
        "{verb} a {} model from {} to {}",
        content.family, content.from, content.to
    ));
    summary.field("output", &report.path);
    summary
        .field("parameters", format!("{} in {}", grouped(content.num_parameters), content.dtype));
    if let Some(step) = content.step {
        summary.field("step", step);
    }
    if let Some(reason) = &report.cache_miss {
        summary.field("not cached", reason);
    }
    for note in &content.notes {
        summary.field("note", note);
    }
    if !report.megatron_flags.is_empty() {
        summary.paragraph(format!(
            "Start Megatron-LM with these flags; --use-checkpoint-args does not restore them all:\n{}",
            as_shell_lines(&report.megatron_flags)
        ));
    }
    Outcome::new(report, summary)
}

/// Arguments to paste into a shell, on continued lines that keep each flag with its value.
fn as_shell_lines(arguments: &[String]) -> String {
    const WIDTH: usize = 92;
    let mut lines: Vec<String> = Vec::new();
    for group in arguments.chunk_by(|_, next| !next.starts_with("--")) {
        let text = group.iter().map(|it| shell_quoted(it)).collect::<Vec<_>>().join(" ");
        match lines.last_mut() {
            Some(line) if line.len() + text.len() < WIDTH => *line += &format!(" {text}"),
            _ => lines.push(format!("  {text}")),
        }
    }
    lines.join(" \\\n")
}
