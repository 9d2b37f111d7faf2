//! `trainio pack`.

use serde_json::{Map, Value};
use trainio_chat::{SpecialTokensInText, TrainOn, Turns};
use trainio_core::display::{counted, grouped, percent};
use trainio_core::{Progress, Result};
use trainio_corpus::packed::Format;
use trainio_packing::Algorithm;
use trainio_prepare::pack::{Compat, FileTotals, Options, Overflow, Report, pack, pack_on};
use trainio_report::{Outcome, Summary};
use trainio_rows::{OnBadRow, TextRows};
use trainio_store::Location;
use trainio_text::Shape;

use crate::choice::choice;
use crate::ray::{Ray, run_on};

const EXAMPLES: &str = "\
Examples:
  # Pack chats for transformers or TRL
  trainio pack chats.jsonl --tokenizer Qwen/Qwen3-8B --pack-size 4096 -o train.parquet

  # Pack the training split of a data set, and name its columns
  trainio pack math/ --split train --columns user=problem,assistant=solution \\
      --tokenizer Qwen/Qwen3-8B --pack-size 4096 -o train.parquet

  # Teach a base model to chat, with the template of its chat model
  trainio pack chats.jsonl --tokenizer Qwen/Qwen3-8B-Base --chat-template Qwen/Qwen3-8B \\
      --pack-size 4096 -o train.parquet";

/// Tokenize fine-tuning data and pack it into sequences of one length
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Files, globs or folders of JSON, Parquet, CSV or text rows. Use - for standard input
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<String>,

    /// The model's tokenizer: a Hub name, a folder or a file
    #[arg(long)]
    tokenizer: String,

    /// The length of a pack in tokens, such as 4096
    #[arg(long, value_name = "P")]
    pack_size: u32,

    /// The packed file, ending in .npy or .parquet
    #[arg(short, long, value_name = "FILE")]
    output: String,

    /// Replace an existing output
    #[arg(long)]
    overwrite: bool,

    /// The number of threads. It does not change the output [default: one per core]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,

    /// Run on Ray: HOST:PORT for a cluster, `auto` for the one on this node, or `local` to start one.
    /// Each task then uses --workers threads, by default 1
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,

    /// The trainer that will read the output [default: nemo for .npy, hf for .parquet]
    #[arg(long, value_parser = choice::<Format>(), help_heading = "Packing")]
    format: Option<Format>,

    /// The most tokens in one sample [default: as many as fit in a pack]
    #[arg(long, value_name = "S", help_heading = "Packing")]
    max_length: Option<u32>,

    /// What to do with a sample that is too long
    #[arg(long, value_parser = choice::<Overflow>(), default_value_t, help_heading = "Packing")]
    overflow: Overflow,

    /// Pad each sample to a multiple of M, for context parallelism
    #[arg(long, value_name = "M", help_heading = "Packing")]
    pad_multiple: Option<u32>,

    /// How samples are put in packs [default: tight; first_fit_shuffle with --compat nemo]
    #[arg(long, value_parser = choice::<Algorithm>(), help_heading = "Packing")]
    algorithm: Option<Algorithm>,

    /// The seed for the order of the packs, and for which samples share a pack
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Packing")]
    seed: u64,

    /// The share of rows to hold out for validation, such as 0.01. Rows with the same first prompt
    /// stay on one side
    #[arg(long, value_name = "F", requires = "valid_output", help_heading = "Packing")]
    valid_fraction: Option<f64>,

    /// The packed file for validation
    #[arg(long, value_name = "FILE", requires = "valid_fraction", help_heading = "Packing")]
    valid_output: Option<Location>,

    /// Keep rows that have the same value in this column on one side of the validation split
    /// [default: the text of the first prompt]
    #[arg(long, value_name = "COLUMN", requires = "valid_fraction", help_heading = "Packing")]
    valid_key: Option<String>,

    /// Use this chat template instead of the tokenizer's: a Jinja file, a model's folder or a Hub name
    #[arg(long, value_name = "SOURCE", help_heading = "Chats")]
    chat_template: Option<String>,

    /// Variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "Chats")]
    template_kwargs: Option<Map<String, Value>>,

    /// Today's date, for templates that print it [default: a fixed day]
    #[arg(long, value_name = "YYYY-MM-DD", help_heading = "Chats")]
    date: Option<String>,

    /// A JSON file with a list of tools, for chats that define no tools of their own
    #[arg(long, value_name = "FILE", help_heading = "Chats")]
    tools: Option<String>,

    /// Train every reply, the last reply, or every token
    #[arg(long, value_parser = choice::<TrainOn>(), default_value_t, help_heading = "Chats")]
    train_on: TrainOn,

    /// Go on if the template leaves out part of a chat, such as tool calls or reasoning
    #[arg(long, help_heading = "Chats")]
    accept_omissions: bool,

    /// Add the tokenizer's EOS after the final reply if the template has no stop token
    #[arg(long, help_heading = "Chats")]
    append_stop_token: bool,

    /// How many samples a chat gives. With auto, a reply gets its own sample if the template prints
    /// it differently once the chat goes on, for example without its reasoning
    #[arg(long, value_parser = choice::<Turns>(), default_value_t, help_heading = "Chats")]
    turns: Turns,

    /// What to do when a message holds one of the template's own tokens, such as <|im_end|>: stop
    /// with an error, keep it as that token, or encode it as ordinary text
    #[arg(long, value_parser = choice::<SpecialTokensInText>(), default_value_t, help_heading = "Chats")]
    special_tokens_in_text: SpecialTokensInText,

    /// Make a chat from these columns, as in user=problem,assistant=solution. The other parts are
    /// messages, system, context and reasoning
    #[arg(long, value_name = "PART=COLUMN", value_delimiter = ',', value_parser = part_and_column, help_heading = "Rows")]
    columns: Vec<(String, String)>,

    /// Leave out these columns and message keys, even if they would change what is trained
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "Rows")]
    ignore_columns: Vec<String>,

    /// Join columns into plain text instead of a chat, as in 'Q: {title}\nA: {body}'
    #[arg(long, value_name = "TEMPLATE", allow_hyphen_values = true, help_heading = "Rows")]
    prompt_template: Option<String>,

    /// The column of --prompt-template where training starts [default: output, or else the last]
    #[arg(long, value_name = "COLUMN", help_heading = "Rows")]
    label_key: Option<String>,

    /// Read every row in this layout [default: found from each row's columns]
    #[arg(long, value_parser = choice::<Shape>(), help_heading = "Rows")]
    shape: Option<Shape>,

    /// Read every input file in this format [default: found from its content]
    #[arg(long, value_parser = choice::<trainio_rows::Format>(), help_heading = "Rows")]
    input_format: Option<trainio_rows::Format>,

    /// Whether a row of a plain text file is a line, a paragraph or the whole file
    #[arg(long, value_parser = choice::<TextRows>(), default_value_t, help_heading = "Rows")]
    text_rows: TextRows,

    /// The split to read from a folder that holds several, such as train
    #[arg(long, value_name = "NAME", help_heading = "Rows")]
    split: Option<String>,

    /// The subset to read from a folder that holds several, such as main
    #[arg(long, value_name = "NAME", help_heading = "Rows")]
    subset: Option<String>,

    /// The encoding of text files that have no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL", help_heading = "Rows")]
    encoding: Option<String>,

    /// Stop at a row that cannot be used, or skip and count it
    #[arg(long, value_parser = choice::<OnBadRow>(), default_value_t, help_heading = "Rows")]
    on_bad_row: OnBadRow,

    /// NeMo's metadata file [default: <output>_metadata.jsonl, except for the hf format]
    #[arg(long, value_name = "FILE", help_heading = "NeMo")]
    metadata: Option<Location>,

    /// Write exactly what NeMo would, its defects included
    #[arg(long, value_parser = choice::<Compat>(), help_heading = "NeMo")]
    compat: Option<Compat>,

    /// Make samples as NeMo does, with its dataset options, such as '{"add_bos": true}'
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "NeMo")]
    dataset_kwargs: Option<Map<String, Value>>,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

fn part_and_column(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (part, column) = text.split_once('=').ok_or("write it as in `user=problem`")?;
    Ok((part.trim().to_owned(), column.trim().to_owned()))
}

pub fn run(args: Args, ray: &dyn Ray, progress: &dyn Progress) -> Result<Outcome> {
    let options = Options {
        inputs: args.inputs,
        output: args.output,
        tokenizer: args.tokenizer,
        pack_size: args.pack_size,
        format: args.format,
        max_length: args.max_length,
        overflow: args.overflow,
        pad_multiple: args.pad_multiple,
        valid_fraction: args.valid_fraction,
        valid_output: args.valid_output,
        valid_key: args.valid_key,
        algorithm: args.algorithm,
        seed: args.seed,
        chat_template: args.chat_template,
        template_kwargs: args.template_kwargs.unwrap_or_default(),
        date: args.date,
        tools: args.tools.map(Value::String),
        train_on: args.train_on,
        accept_omissions: args.accept_omissions,
        append_stop_token: args.append_stop_token,
        turns: args.turns,
        special_tokens_in_text: args.special_tokens_in_text,
        columns: args.columns.into_iter().collect(),
        ignore_columns: args.ignore_columns,
        prompt_template: args.prompt_template,
        label_key: args.label_key,
        shape: args.shape,
        input_format: args.input_format,
        text_rows: args.text_rows,
        split: args.split,
        subset: args.subset,
        encoding: args.encoding,
        metadata: args.metadata,
        compat: args.compat,
        dataset_kwargs: args.dataset_kwargs,
        on_bad_row: args.on_bad_row,
        workers: args.workers,
        overwrite: args.overwrite,
    };
    let report = match &args.ray {
        None => pack(&options, progress)?,
        Some(address) => run_on(ray, address, |cluster| pack_on(cluster, &options, progress))?,
    };
    Outcome::new(&report, summarise(&report))
}

fn summarise(report: &Report) -> Summary {
    let Report { output, format, pack_size, totals, .. } = report;
    let counts = &totals.counts;
    let verb = if report.cached { "Up to date:" } else { "Wrote" };
    let mut summary = Summary::new(format!("{verb} {output} ({format} format)"));
    summary.field("read", trainio_rows::short_list(&report.files));
    summary.field("rows", format!("{}, {}", grouped(counts.num_rows), report.shape));
    summary.field("tokenizer", format!("{} ({})", report.tokenizer, report.engine));
    describe_file(&mut summary, &totals.train, *pack_size);
    let (num_truncated, num_split) = (grouped(counts.num_truncated), grouped(counts.num_split));
    let (num_dropped, num_skipped) =
        (grouped(counts.num_dropped), grouped(counts.skipped.num_rows));
    summary.field("changed", format!("{num_truncated} truncated, {num_split} split, {num_dropped} dropped, {num_skipped} skipped"));
    if let Some(metadata) = &report.metadata {
        summary.field("metadata", metadata);
    }
    if let (Some(output), Some(valid)) = (&report.valid_output, &totals.valid) {
        summary.paragraph(format!("{verb} {output} (validation)"));
        describe_file(&mut summary, valid, *pack_size);
    }
    if !report.notes.is_empty() {
        let lines: Vec<_> = report.notes.iter().map(|note| format!("note: {note}")).collect();
        summary.paragraph(lines.join("\n"));
    }
    summary.paragraph(format!(
        "Settings for {}:\n{}",
        report.trainer_settings.trainer, report.trainer_settings.text
    ));
    summary
}

fn describe_file(summary: &mut Summary, file: &FileTotals, pack_size: u32) {
    let FileTotals { num_samples, num_packs, lower_bound, num_tokens, num_trained_tokens, .. } =
        *file;
    let trained = percent(num_trained_tokens, num_tokens);
    summary.field("samples", grouped(num_samples));
    summary.field(
        "tokens",
        format!(
            "{}, of which {} trained ({trained})",
            grouped(num_tokens),
            grouped(num_trained_tokens)
        ),
    );
    let bound = match num_packs == lower_bound {
        true => "the fewest possible".to_owned(),
        false => format!("no plan has under {}", counted(lower_bound, "pack")),
    };
    summary.field(
        "packs",
        format!(
            "{} of {}, {:.2}% full; {bound}",
            grouped(num_packs),
            grouped(pack_size.into()),
            100.0 * file.fill
        ),
    );
}
