//! `inspect`, `show` and `verify` for a token file.

use serde::Serialize;
use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Progress, Result};
use trainio_jobs::tokenize::{JobRecord, TokenizerOptions, Vocabulary};
use trainio_store::Location;
use trainio_token_files::indexed::{
    self, Lengths, Survey, TokenFile, TokenRecord, TokenizerRecord,
};

use crate::{Outcome, Summary};

#[derive(Serialize)]
struct Inspection<'a> {
    prefix: &'a Location,
    #[serde(flatten)]
    survey: &'a Survey,
    record: Option<&'a TokenRecord>,
    faults: &'a [Error],
}

pub(super) fn inspect(path: &str, progress: &dyn Progress) -> Result<Outcome> {
    let (file, faults) = TokenFile::open_damaged(&Location::parse(path)?)?;
    let survey = indexed::survey(&file, progress)?;
    let (prefix, counts) = (&file.names().prefix, survey.counts);

    let mut summary = Summary::new(format!("{prefix}: Megatron token file"));
    let empty = grouped(survey.num_empty_documents);
    summary.field("documents", format!("{}, {empty} empty", grouped(counts.num_documents)));
    summary.field("sequences", grouped(counts.num_sequences));
    summary.field("tokens", format!("{} as {}", grouped(counts.num_tokens), survey.dtype));
    if let Some(lengths) = &survey.document_lengths {
        summary.field("per document", distribution(lengths));
    }
    let has_sentences = survey.num_one_sequence_documents < counts.num_sequences;
    if let Some(lengths) = survey.sequence_lengths.as_ref().filter(|_| has_sentences) {
        summary.field("per sequence", distribution(lengths));
        summary.field("one sequence", counted(survey.num_one_sequence_documents, "document"));
    }
    for (mode, count) in &survey.modes {
        summary.field(&format!("modality {mode}"), counted(*count, "sequence"));
    }
    match recorded_tokenizer(&file) {
        Some(TokenizerRecord { name, vocab_size, eod_id, .. }) => {
            let eod = eod_id.map_or("no EOD".to_owned(), |id| format!("EOD {id}"));
            summary
                .field("tokenizer", format!("{name}, {} ids, {eod}", grouped((*vocab_size).into())))
        }
        None => summary.field("tokenizer", "not recorded"),
    };
    if let Some(job) = file.record().and_then(JobRecord::of) {
        if let Some(shard) = job.shard {
            summary.field("shard", shard.place);
        }
        for note in job.notes(counts) {
            summary.field("note", note);
        }
    }
    let report = Inspection { prefix, survey: &survey, record: file.record(), faults: &faults };
    with_faults(&report, summary, &faults)
}

pub(super) fn show(path: &str, index: u64, tokenizer: Option<&str>) -> Result<Outcome> {
    let file = TokenFile::open(&Location::parse(path)?)?;
    let sequences = file
        .document(index)?
        .map(|sequence| file.with_tokens(file.token_range(sequence)?, |it| it.to_ids())?);
    let sequences = sequences.collect::<Result<Vec<_>>>()?;
    let recorded = recorded_tokenizer(&file);
    let found = match (tokenizer, recorded) {
        (Some(name), _) => Ok(Vocabulary::load(name, &TokenizerOptions::default())?),
        (None, Some(record)) => {
            Vocabulary::from_record(record).map_err(|it| it.message().to_owned())
        }
        (None, None) => Err("no tokenizer is recorded".to_owned()),
    };
    let note = match &found {
        Ok(given) => other_tokenizer(recorded, given).map(|fault| fault.message().to_owned()),
        Err(cause) => Some(format!("{cause}; `--tokenizer` shows the text")),
    };
    let vocabulary = found.unwrap_or(Vocabulary::Numbers(0));
    let ids = sequences.concat();

    let (tokens, count) = (counted(ids.len() as u64, "token"), sequences.len() as u64);
    let headline = format!("document {index}: {tokens} in {}", counted(count, "sequence"));
    let mut summary = Summary::new(headline);
    summary.list("note", note.as_slice());
    let mut shown = Vec::new();
    for (number, ids) in sequences.iter().enumerate() {
        let text = vocabulary.decode(ids)?;
        summary.paragraph(if count > 1 { format!("[{number}] {text}") } else { text.clone() });
        shown.push(json!({ "ids": ids, "text": text }));
    }
    let report = json!({ "index": index, "text": vocabulary.decode(&ids)?, "sequences": shown, "note": note });
    Outcome::new(&report, summary)
}

pub(super) fn verify(
    path: &str,
    tokenizer: Option<&str>,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let (file, mut faults) = TokenFile::open_damaged(&Location::parse(path)?)?;
    let recorded = recorded_tokenizer(&file);
    let mut vocab_size = recorded.map(|record| record.vocab_size);
    if let Some(name) = tokenizer {
        let vocabulary = Vocabulary::load(name, &TokenizerOptions::default())?;
        faults.extend(other_tokenizer(recorded, &vocabulary));
        vocab_size = Some(vocabulary.size());
    }
    let mut verdict = indexed::verify(&file, vocab_size, progress)?;
    verdict.faults.splice(..0, faults);

    let is_sound = verdict.faults.is_empty();
    let state = if is_sound { "ok".into() } else { counted(verdict.faults.len() as u64, "fault") };
    let mut summary = Summary::new(format!("{}: {state}", file.names().prefix));
    summary.field("documents", grouped(file.num_documents()));
    summary.field("tokens", grouped(file.num_tokens()));
    if let Some([least, greatest]) = verdict.id_range {
        let vocabulary = vocab_size.map_or("; `--tokenizer` checks them".to_owned(), |size| {
            format!(", in a vocabulary of {}", grouped(size.into()))
        });
        summary.field("ids", format!("{least} to {greatest}{vocabulary}"));
    }
    summary.field("checksums", if verdict.has_checksums { "compared" } else { "none to compare" });

    #[derive(Serialize)]
    struct Verification<'a> {
        ok: bool,
        #[serde(flatten)]
        counts: indexed::Counts,
        #[serde(flatten)]
        verdict: &'a indexed::Verdict,
    }
    let report = Verification { ok: is_sound, counts: file.counts(), verdict: &verdict };
    with_faults(&report, summary, &verdict.faults)
}

fn recorded_tokenizer(file: &TokenFile) -> Option<&TokenizerRecord> {
    file.record()?.tokenizer.as_ref()
}

fn other_tokenizer(recorded: Option<&TokenizerRecord>, given: &Vocabulary) -> Option<Error> {
    let name = &recorded.filter(|record| record.fingerprint != given.fingerprint())?.name;
    Some(Error::bad_input(format!("the tokens were made with another tokenizer, `{name}`")))
}

fn with_faults(report: &impl Serialize, mut summary: Summary, faults: &[Error]) -> Result<Outcome> {
    for fault in faults {
        summary.paragraph(format!("fault: {fault}"));
    }
    Ok(Outcome { is_success: faults.is_empty(), ..Outcome::new(report, summary)? })
}

fn distribution(lengths: &Lengths) -> String {
    let Lengths { min, p10, median, p90, p99, max, mean } = *lengths;
    let [min, p10, median, p90, p99, max] = [min, p10, median, p90, p99, max].map(grouped);
    format!(
        "min {min}, 10% {p10}, median {median}, 90% {p90}, 99% {p99}, max {max}, mean {mean:.1}"
    )
}
