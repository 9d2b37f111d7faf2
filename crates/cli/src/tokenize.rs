//! `trainio tokenize`.

mod megatron;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_corpus::indexed::TokenType;
use trainio_prepare::tokenize::{
    RunOptions, Shard, TokenizeOptions, TokenizeReport, tokenize, tokenize_on,
};
use trainio_report::{Outcome, Summary};
use trainio_rows::{Format, OnBadRow, TextRows, short_list};
use trainio_store::Location;

use crate::choice::choice;
use crate::ray::{Ray, run_on};

/// Tokenize pretraining text into Megatron's .bin and .idx files
#[derive(clap::Args)]
pub struct Args {
    /// Files, globs or folders, or - for standard input
    #[arg(value_name = "INPUT", required_unless_present = "input", conflicts_with = "input")]
    inputs: Vec<String>,

    /// Writes PREFIX_KEY_document.bin and .idx for each key
    #[arg(short, long, visible_alias = "output-prefix", value_name = "PREFIX")]
    output: Location,

    /// Hub name, folder or file
    #[arg(long, conflicts_with_all = ["tokenizer_model", "vocab_file"])]
    tokenizer: Option<String>,

    /// The keys that hold a text or a list of sentences
    #[arg(long, alias = "json-key", num_args = 1.., default_value = "text", value_name = "KEY")]
    json_keys: Vec<String>,

    /// End each document with the tokenizer's EOS token, or its SEP if it has none
    #[arg(long)]
    append_eod: bool,

    /// End documents with this token instead
    #[arg(long, requires = "append_eod", value_name = "TOKEN")]
    eod_token: Option<String>,

    /// Wrap each sequence in the tokenizer's special tokens, such as BOS
    #[arg(long, visible_alias = "tokenizer-hf-include-special-tokens")]
    add_special_tokens: bool,

    /// Store each sentence as a sequence, in PREFIX_KEY_sentence, as BERT and T5 need
    #[arg(long)]
    split_sentences: bool,

    /// The language of the sentences, as a name or a two-letter code
    #[arg(long, default_value = "english")]
    lang: String,

    /// How to store a token [default: uint16 below 65,500 ids, else int32]
    #[arg(long)]
    dtype: Option<TokenType>,

    /// What to do with a row that cannot be used
    #[arg(long, value_parser = choice::<OnBadRow>(), default_value = "error")]
    on_bad_row: OnBadRow,

    /// The format of every input [default: detected]
    #[arg(long, value_parser = choice::<Format>(), value_name = "FORMAT")]
    input_format: Option<Format>,

    /// What makes a document in plain text
    #[arg(long, value_parser = choice::<TextRows>(), default_value = "line", value_name = "UNIT")]
    text_rows: TextRows,

    /// The split to read from a folder that holds several, such as train
    #[arg(long, value_name = "NAME")]
    split: Option<String>,

    /// The subset to read from a folder that holds several, such as main
    #[arg(long, value_name = "NAME")]
    subset: Option<String>,

    /// The encoding of text files that have no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,

    /// Encode only share I of N, counted from 0, for `trainio merge`; give each its own PREFIX
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,

    /// Threads [default: one for each core]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,

    /// Run on the Ray cluster at HOST:PORT, or `auto` for this node's, or `local` for a new one;
    /// --workers is then the threads of each task [default there: 1]
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,

    /// How often to save the progress, which a rerun goes on from [default: from 1 up to 30]
    #[arg(long, value_name = "SECONDS")]
    save_every: Option<f64>,

    /// Replace an existing output
    #[arg(long)]
    overwrite: bool,

    #[command(flatten)]
    megatron: megatron::Flags,
}

pub fn run(args: Args, ray: &dyn Ray, progress: &dyn Progress) -> Result<Outcome> {
    let Args { shard, workers, overwrite, save_every, megatron, .. } = args;
    let (megatron_tokenizer, tokenizer_options) = megatron.tokenizer();
    let options = TokenizeOptions {
        tokenizer: args.tokenizer.or(megatron_tokenizer).unwrap_or_default(),
        tokenizer_options,
        json_keys: args.json_keys,
        append_eod: args.append_eod,
        eod_token: args.eod_token,
        add_special_tokens: args.add_special_tokens,
        split_sentences: args.split_sentences,
        lang: args.lang,
        dtype: args.dtype,
        on_bad_row: args.on_bad_row,
        input_format: args.input_format,
        text_rows: args.text_rows,
        split: args.split,
        subset: args.subset,
        encoding: args.encoding,
    };
    let inputs = [args.inputs, megatron.input.clone()].concat();
    let run_options = RunOptions { shard, workers, overwrite, save_every };
    let mut report = match &args.ray {
        None => tokenize(&inputs, &args.output, &options, &run_options, progress)?,
        Some(address) => run_on(ray, address, |cluster| {
            tokenize_on(cluster, &inputs, &args.output, &options, &run_options, progress)
        })?,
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
    if report.num_resumed_rows > 0 {
        summary.field("resumed", format!("after {}", counted(report.num_resumed_rows, "row")));
    }
    for note in &report.notes {
        summary.field("note", note);
    }
    summary
}
