//! The page of a token file.

use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_core::{ErrorKind, Progress, Result};
use trainio_jobs::tokenize::JobRecord;
use trainio_store::Location;
use trainio_token_files::indexed::{self, Survey, TokenFile};

use super::settings;
use crate::Decoder;
use crate::page::numbers::{bytes, compact, share};
use crate::page::sample::{NUM_SPACED, Sample};
use crate::page::table::Table;
use crate::page::{Block, Page, sentence};

pub(super) fn page(path: &str, tokenizer: Option<&str>, progress: &dyn Progress) -> Result<Page> {
    let (file, faults) = TokenFile::open_damaged(&Location::parse(path)?)?;
    let recorded = file.record().and_then(|record| record.tokenizer.as_ref());
    let decoder = Decoder::for_tokens(tokenizer, recorded)?;
    let survey = indexed::survey(&file, progress)?;
    let (counts, job) = (survey.counts, file.record().and_then(JobRecord::of));

    let mut page = Page::new("Megatron token file", &file.names().prefix.to_string());
    page.faults.extend(faults.iter().map(|fault| sentence(fault.message())));
    page.warnings.extend(decoder.note().map(Into::into));
    let empty = format!("{} empty", grouped(survey.num_empty_documents));
    page.figure("Documents", grouped(counts.num_documents), empty);
    let has_sentences = survey.num_one_sequence_documents < counts.num_sequences;
    let cut = if has_sentences { "several to a document" } else { "one to a document" };
    page.figure("Sequences", grouped(counts.num_sequences), cut);
    page.figure("Tokens", compact(counts.num_tokens), counted(counts.num_tokens, "token"));
    let num_bytes = counts.num_tokens.saturating_mul(survey.dtype.num_bytes() as u64);
    page.figure("Stored", bytes(num_bytes), format!("as {}", survey.dtype));

    page.section("Document lengths").lengths(&survey.documents, "document");
    if has_sentences {
        let single = survey.num_one_sequence_documents;
        page.section("Sequence lengths").lengths(&survey.sequences, "sequence").text(format!(
            "Documents of one sequence, which BERT's sentence pairs cannot use: {} ({}).",
            grouped(single),
            share(single, counts.num_documents),
        ));
    }
    if !survey.modes.is_empty() {
        let modes: Vec<_> = survey.modes.iter().map(|(mode, &count)| (mode, count)).collect();
        page.section("Modalities").table(Table::of_parts("Modality", "Sequences", &modes));
    }
    describe_losses(&mut page, &survey, job.as_ref());
    describe_documents(&mut page, &file, &decoder)?;

    let facts = json!({
        "fingerprint": file.fingerprint(),
        "tokenizer": recorded.map(|record| &record.name),
        "vocab_size": recorded.map(|record| record.vocab_size),
        "key": job.as_ref().map(|job| &job.key),
        "shard": job.as_ref().and_then(|job| Some(job.shard?.place.to_string())),
    });
    let options = json!(job.as_ref().map(|job| &job.options));
    let options = settings(&options).into_iter().filter(|(name, _)| name != "tokenizer");
    page.wide_section("How it was made").settings(settings(&facts).into_iter().chain(options));
    Ok(page)
}

fn describe_losses(page: &mut Page, survey: &Survey, job: Option<&JobRecord>) {
    let section = page.section("Empty or lost");
    let mut rows = vec![("Documents with no token", survey.num_empty_documents)];
    if let Some(JobRecord { skipped, tally, .. }) = job {
        rows.push(("Rows skipped as unusable", skipped.num_rows));
        rows.push(("Characters that the tokenizer dropped", tally.losses.num_dropped_chars));
        rows.push(("Unknown tokens", tally.losses.num_unknown_tokens));
    }
    let rows = rows.into_iter().map(|(what, count)| [what.into(), grouped(count)]);
    section.table(Table::new(["What", "Count"], 1, rows));
    match job {
        Some(job) => section.notes(job.skipped.note().into_iter().collect()),
        None => section.text("No record says what was left out to make this file."),
    };
}

fn describe_documents(page: &mut Page, file: &TokenFile, decoder: &Decoder) -> Result<()> {
    let (num_shown, mut samples) = (NUM_SPACED.min(file.num_documents()), Vec::new());
    for part in 0..num_shown {
        match document(file, part * file.num_documents() / num_shown, decoder) {
            Err(error) if error.kind() == ErrorKind::BadInput => {
                let fault = sentence(error.message());
                if !page.faults.contains(&fault) {
                    page.faults.push(fault);
                }
            }
            other => samples.push(other?),
        }
    }
    page.wide_section("Documents").add(Block::Samples { samples, has_mask: false });
    Ok(())
}

fn document(file: &TokenFile, number: u64, decoder: &Decoder) -> Result<Sample> {
    let sequences = file.document(number)?;
    let num_sequences = sequences.end - sequences.start;
    let tokens = if num_sequences == 0 { 0..0 } else { file.token_range_of(sequences)? };
    let num_tokens = tokens.end - tokens.start;
    let detail =
        format!("{} in {}", counted(num_tokens, "token"), counted(num_sequences, "sequence"));
    Sample::new(format!("Document {number}"), detail, num_tokens, decoder, |range| {
        let range = tokens.start + range.start..tokens.start + range.end;
        Ok((file.with_tokens(range, |tokens| tokens.to_ids())??, Vec::new()))
    })
}
