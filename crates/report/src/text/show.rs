//! `show`: one pack, one document or one raw row, with its trained tokens marked.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{counted, grouped};
use trainio_core::options::{Table, to_table};
use trainio_core::{Error, Progress, Result, Task};
use trainio_jobs::pack::{Preview, preview};
use trainio_rows::{ReadOptions, is_named_as_rows};
use trainio_samples::SampleOptions;
use trainio_store::{Location, expand_location};
use trainio_token_files::indexed::find_prefixes;
use trainio_token_files::packed::{Pack, PackedFile, RowOrigin};
use trainio_tokenizer::Tokenizer;

use super::{not_data, tokens};
use crate::subjects::{SIDES, sequence_name};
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
    let (task, decoder) = (file.layout().task(), Decoder::for_packs(tokenizer, file.record())?);
    let (samples, whole) = (counted(pack.num_samples() as u64, task.noun()), size(pack.trained()));
    let mut text = format!("pack {index} of {}: {samples}, {whole}\n", grouped(file.num_packs()));
    let mut report = to_table(&json!({"index": index, "num_packs": file.num_packs()}));
    report.extend(describe(task, Some(&pack), &origins, &decoder, &mut text)?);
    if let Some(note) = decoder.note() {
        let _ = writeln!(text, "\n{note}");
    }
    report.insert("note".into(), json!(decoder.note()));
    Outcome::new(&report, text)
}

fn show_row(
    path: &str,
    tokenizer: Tokenizer,
    options: &ShowOptions,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let ShowOptions { index, samples: SampleOptions { task, .. }, reading, .. } = options;
    let Preview { origin, mut samples, counts } =
        preview((path, *index), &tokenizer, (reading, &options.samples), progress)?;
    samples.retain(|sample| !sample.ids.is_empty());
    let (shape, notes, decoder) =
        (counts.describe_shapes(), counts.notes(), Decoder::with(tokenizer, None));
    let mut text =
        format!("row {index}: {shape}, {}\n", counted(samples.len() as u64, task.noun()));
    let joined = samples.into_iter().reduce(|mut all, mut later| {
        all.ends.extend(later.ends.iter().map(|end| all.ids.len() + end));
        all.ids.append(&mut later.ids);
        all.trained.append(&mut later.trained);
        all.append_columns(&mut later);
        all
    });
    let pack = joined.map(Pack::try_from).transpose().map_err(|error| error.at(&origin))?;
    let origins = vec![origin; pack.as_ref().map_or(0, Pack::num_sequences)];
    let mut report = to_table(&json!({"index": index, "shape": shape}));
    report.extend(describe(*task, pack.as_ref(), &origins, &decoder, &mut text)?);
    notes.iter().for_each(|note| text += &format!("\nnote: {note}\n"));
    report.insert("notes".into(), json!(notes));
    Outcome::new(&report, text)
}

fn size(trained: &[bool]) -> String {
    let num_trained = trained.iter().filter(|&&is_trained| is_trained).count() as u64;
    format!("{}, {} trained", counted(trained.len() as u64, "token"), grouped(num_trained))
}

/// Adds the samples of a pack to `text`, and returns them as JSON. A row may give no sample.
fn describe(
    task: Task,
    pack: Option<&Pack>,
    origins: &[RowOrigin],
    decoder: &Decoder,
    text: &mut String,
) -> Result<Table> {
    let mut samples = Vec::new();
    let sequences = pack.iter().flat_map(|&pack| pack.sequences().map(move |it| (pack, it)));
    for (number, (pack, tokens)) in sequences.enumerate() {
        let (ids, trained) = (&pack.ids()[tokens.clone()], &pack.trained()[tokens]);
        let (origin, name) = (origins.get(number), sequence_name(task, pack, number));
        let from = origin.map(|it| format!(", from {it}").replace('\n', "\\n")).unwrap_or_default();
        let margin = pack.margins().get(number / 2);
        let by = margin.filter(|&&it| it != 0.0 && number % 2 == 0);
        let by = by.map(|margin| format!(" by {margin}")).unwrap_or_default();
        let _ = writeln!(text, "\n{name}{by}: {}{from}", size(trained));
        let mut spans = describe_spans(ids, trained, decoder, text)?;
        if task == Task::Preference {
            spans.iter_mut().for_each(|span| span["side"] = SIDES[number % 2].into());
        }
        if number % task.num_sequences() == 0 {
            let (source, file, line) =
                (origin.map(|it| &it.source), origin.map(|it| &it.file), origin.map(|it| it.line));
            let mut sample = to_table(&json!({"source": source, "file": file, "line": line}));
            sample.extend(margin.map(|margin| ("margin".into(), json!(margin))));
            sample.extend(pack.desirable().get(number).map(|label| ("label".into(), json!(label))));
            samples.push((sample, spans));
        } else if let Some((_, chosen)) = samples.last_mut() {
            chosen.extend(spans);
        }
    }
    for (sample, spans) in &mut samples {
        sample.insert("spans".into(), std::mem::take(spans).into());
    }
    Ok(to_table(&json!({
        "task": task,
        "input_ids": pack.map_or(&[][..], Pack::ids),
        "labels": Vec::from_iter(pack.into_iter().flat_map(Pack::labels)),
        "seq_lengths": Vec::from_iter(pack.into_iter().flat_map(Pack::sequence_lengths)),
        "samples": Vec::from_iter(samples.into_iter().map(|(sample, _)| sample)),
    })))
}

/// Adds the trained and the untrained runs of a sequence to `text`, and returns them as JSON.
fn describe_spans(
    ids: &[u32],
    trained: &[bool],
    decoder: &Decoder,
    text: &mut String,
) -> Result<Vec<Value>> {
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
    Ok(spans)
}
