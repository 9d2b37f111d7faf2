//! `show`: one pack, one document or one raw row, with its trained tokens marked.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Progress, Result};
use trainio_jobs::pack::{Preview, preview};
use trainio_rows::{ReadOptions, is_named_as_rows};
use trainio_samples::SampleOptions;
use trainio_store::{Location, expand_location};
use trainio_token_files::indexed::find_prefixes;
use trainio_token_files::packed::{IGNORED_LABEL, PackedFile, RowOrigin};
use trainio_tokenizer::Tokenizer;

use super::{not_data, tokens};
use crate::{Decoder, Outcome, Subject};

/// Everything that `show` can be told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct ShowOptions {
    /// Which pack, document or row, counted from 0
    #[arg(long, default_value_t = 0)]
    pub index: u64,

    /// Hub name, folder or file. Raw rows need one [default: the one recorded with the data]
    #[arg(long)]
    pub tokenizer: Option<String>,

    /// How a raw row becomes samples.
    #[command(flatten)]
    #[serde(flatten)]
    pub samples: SampleOptions,

    /// How raw rows are read.
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: ReadOptions,
}

/// One pack or document as text, or the samples that `pack` would make of one raw row.
pub fn show(path: &str, options: &ShowOptions, progress: &dyn Progress) -> Result<Outcome> {
    let (index, tokenizer) = (options.index, options.tokenizer.as_deref());
    // A workbook is a zip archive, like a file of `torch.save`.
    let is_rows = |file: Location| is_named_as_rows(&file) && file.exists() && !file.is_folder();
    let subject = match path == "-"
        || path.starts_with("hf://datasets/")
        || tokenizer.is_some() && Location::parse(path).is_ok_and(is_rows)
    {
        true => None,
        false => Some(Subject::of(path)?),
    };
    let holds_rows = match &subject {
        None => true,
        Some(Subject::Checkpoint(found)) => {
            let has_rows = |files: Vec<Location>| files.iter().any(is_named_as_rows);
            let is_data = |file: &Location| file.extension().is_none_or(|it| it != "json");
            trainio_checkpoint::open(found).is_err()
                && expand_location(found, &mut |it| is_data(it)).is_ok_and(has_rows)
        }
        Some(Subject::Packs) => !PackedFile::looks_packed(path),
        Some(Subject::Tokens) => path.contains(['*', '?']) && find_prefixes(path).is_err(),
        Some(_) => false,
    };
    if let Some(tokenizer) = tokenizer.filter(|_| holds_rows) {
        return show_row(path, Tokenizer::load(tokenizer)?, options, progress);
    }
    let has_row_options = (&options.samples, &options.reading)
        != (&SampleOptions::default(), &ReadOptions::default());
    let shown = match subject {
        None => Err(Error::usage("raw rows have no tokens yet")),
        Some(_) if has_row_options && !holds_rows => {
            Err(Error::usage("the options for rows and chats apply only to raw rows")
                .with_hint("leave them out; this data is tokenized already"))
        }
        Some(Subject::Tokens) => tokens::show(path, index, tokenizer),
        Some(Subject::Packs) => show_pack(path, index, tokenizer),
        Some(Subject::Checkpoint(location)) => trainio_checkpoint::open(&location).and_then(|_| {
            Err(Error::usage(format!("`{location}` is a checkpoint, which has no text to show"))
                .with_hint("use `trainio inspect`"))
        }),
        Some(Subject::Run(location)) => {
            Err(not_data(&location, "`trainio explain` shows what a step reads"))
        }
    };
    shown.map_err(|error| match holds_rows {
        true => error
            .with_hint("if it holds raw rows, pass `--tokenizer` to see how one would be packed"),
        false => error,
    })
}

fn show_pack(path: &str, index: u64, tokenizer: Option<&str>) -> Result<Outcome> {
    let file = PackedFile::open_to_inspect(&[path], &trainio_core::Silent)?;
    let (pack, origins) = (file.pack(index)?, file.origins(index)?.unwrap_or_default());
    let decoder = Decoder::for_packs(tokenizer, file.record())?;
    let (num_samples, whole) = (counted(pack.num_samples() as u64, "sample"), size(pack.trained()));
    let mut text =
        format!("pack {index} of {}: {num_samples}, {whole}\n", grouped(file.num_packs()));
    let samples = pack.samples().enumerate().map(|(number, span)| {
        let tokens = (&pack.ids()[span.clone()], &pack.trained()[span]);
        describe(number, tokens, origins.get(number), &decoder, &mut text)
    });
    let samples = samples.collect::<Result<Vec<_>>>()?;
    if let Some(note) = decoder.note() {
        let _ = writeln!(text, "\n{note}");
    }
    let report = json!({
        "index": index,
        "num_packs": file.num_packs(),
        "input_ids": pack.ids(),
        "labels": pack.labels().collect::<Vec<_>>(),
        "seq_lengths": pack.sample_lengths().collect::<Vec<_>>(),
        "samples": samples,
        "note": decoder.note(),
    });
    Outcome::new(&report, text)
}

fn show_row(
    path: &str,
    tokenizer: Tokenizer,
    options: &ShowOptions,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let ShowOptions { index, samples, reading, .. } = options;
    let Preview { origin, mut samples, counts } =
        preview((path, *index), &tokenizer, (reading, samples), progress)?;
    // Nothing comes before a sample's first token, so no trainer can predict it.
    samples
        .iter_mut()
        .flat_map(|sample| sample.trained.first_mut())
        .for_each(|first| *first = false);
    let (shape, notes, decoder) =
        (counts.describe_shapes(), counts.notes(), Decoder::with(tokenizer, None));
    let mut text = format!("row {index}: {shape}, {}\n", counted(samples.len() as u64, "sample"));
    let described = samples.iter().enumerate().map(|(number, sample)| {
        describe(number, (&sample.ids, &sample.trained), Some(&origin), &decoder, &mut text)
    });
    let described = described.collect::<Result<Vec<_>>>()?;
    notes.iter().for_each(|note| text += &format!("\nnote: {note}\n"));
    let tokens = || samples.iter().flat_map(|sample| sample.ids.iter().zip(&sample.trained));
    let label = |(&id, &is_trained)| if is_trained { i64::from(id) } else { IGNORED_LABEL.into() };
    let report = json!({
        "index": index,
        "shape": shape,
        "input_ids": Vec::from_iter(tokens().map(|(id, _)| id)),
        "labels": Vec::from_iter(tokens().map(label)),
        "seq_lengths": Vec::from_iter(samples.iter().map(|sample| sample.ids.len())),
        "samples": described,
        "notes": notes,
    });
    Outcome::new(&report, text)
}

fn size(trained: &[bool]) -> String {
    let num_trained = trained.iter().filter(|&&is_trained| is_trained).count() as u64;
    format!("{}, {} trained", counted(trained.len() as u64, "token"), grouped(num_trained))
}

/// Adds a sample to `text`, and returns it as JSON.
fn describe(
    number: usize,
    (ids, trained): (&[u32], &[bool]),
    origin: Option<&RowOrigin>,
    decoder: &Decoder,
    text: &mut String,
) -> Result<Value> {
    let from = origin.map(|it| format!(", from {it}").replace('\n', "\\n")).unwrap_or_default();
    let _ = writeln!(text, "\nsample {number}: {}{from}", size(trained));
    let (mut spans, mut start) = (Vec::new(), 0);
    for run in trained.chunk_by(PartialEq::eq) {
        let span = start..start + run.len();
        start = span.end;
        let (decoded, ids) = (decoder.decode(ids, span.clone())?, &ids[span]);
        // Every line is labelled and quoted, so sample text cannot imitate a label or end a span.
        let label = if run[0] { "TRAINED" } else { "context" };
        let lines = match decoded.as_deref().filter(|text| !text.is_empty()) {
            Some(text) => text.split_inclusive('\n').map(|line| json!(line)).collect(),
            None => vec![json!(ids)],
        };
        lines.iter().for_each(|line| *text += &format!("  {label} {line}\n"));
        spans.push(json!({"trained": run[0], "ids": ids, "text": decoded}));
    }
    let (source, file, line) =
        (origin.map(|it| &it.source), origin.map(|it| &it.file), origin.map(|it| it.line));
    Ok(json!({"source": source, "file": file, "line": line, "spans": spans}))
}
