//! `inspect` and `verify` for a packed file.

use serde::Serialize;
use trainio_core::display::{counted, excerpt, grouped, percent, redacted};
use trainio_core::{Error, Progress, Result, Task};
use trainio_jobs::pack::SourceTotals;
use trainio_store::Fingerprint;
use trainio_token_files::packed::{Layout, PackCounts, PackedFile, PackedRecord, Verification};
use trainio_tokenizer::Tokenizer;

use super::table;
use crate::subjects::{Losses, SOURCE_COLUMNS, source_rows};
use crate::{Outcome, Summary, tokenizer_mismatch};

#[derive(Serialize)]
struct Inspection<'a> {
    kind: &'static str,
    task: Task,
    format: Layout,
    num_files: usize,
    num_bytes: u64,
    fingerprint: Fingerprint,
    pack_size: Option<u32>,
    #[serde(flatten)]
    counts: PackCounts,
    record: Option<&'a PackedRecord>,
}

pub(super) fn inspect(path: &str, progress: &dyn Progress) -> Result<Outcome> {
    let file = PackedFile::open_to_inspect(&[path], progress)?;
    let (format, record, counts) = (file.layout(), file.record(), file.counts(progress)?);
    let report = Inspection {
        kind: "packed",
        task: format.task(),
        format,
        num_files: file.files().len(),
        num_bytes: file.num_bytes(),
        fingerprint: file.fingerprint(),
        pack_size: record.map(|record| record.pack_size),
        counts,
        record,
    };

    let packs = counted(counts.num_packs, if format == Layout::Prompts { "row" } else { "pack" });
    let mut text = Summary::new(format!("{}: {packs} in the {format} format", redacted(path)));
    let number = |value: u32| grouped(value.into());
    let (samples, most) = (grouped(counts.num_samples), number(counts.max_samples_per_pack));
    let (tokens, longest) = (grouped(counts.num_tokens), number(counts.max_sample_tokens));
    let Losses { num_padding_tokens: num_padding, sources, .. } = Losses::of(&file);
    let share = percent(counts.num_trained_tokens, counts.num_tokens.saturating_sub(num_padding));
    let [least, greatest] = counts.pack_costs(format.style()).map(number);
    let (files, bytes) =
        (counted(report.num_files as u64, "file"), counted(report.num_bytes, "byte"));
    let task = format.task();
    let sequence = if task == Task::Preference { "side" } else { task.noun() };
    let has_packs = format != Layout::Prompts;
    let in_packs = if has_packs { format!(", up to {most} in a pack") } else { String::new() };
    text.field(&format!("{}s", task.noun()), format!("{samples}{in_packs}"));
    if task == Task::Feedback {
        text.field("labels", describe_labels(counts.num_desirable, counts.num_samples));
    }
    text.field("tokens", format!("{tokens}, up to {longest} in a {sequence}"));
    if has_packs {
        text.field("trained", format!("{} ({share})", grouped(counts.num_trained_tokens)))
            .field("pack lengths", format!("{least} to {greatest}"));
    }
    text.field("stored", format!("{bytes} in {files}")).field("fingerprint", report.fingerprint);
    let Some(record) = record else {
        text.paragraph("No record says how these packs were made.");
        return Outcome::new(&report, text);
    };
    let filled = percent(
        counts.total_cost(format.style()).saturating_sub(num_padding),
        counts.num_packs.saturating_mul(record.pack_size.into()),
    );
    let vocabulary = counted(record.vocab_size.into(), "id");
    if has_packs {
        text.field("pack size", format!("{} ({filled} filled)", number(record.pack_size)));
    }
    text.field("tokenizer", format!("{} ({vocabulary})", record.tokenizer_name));
    if record.pad_multiple > 1 {
        text.field("padded to", format!("multiples of {}", record.pad_multiple));
        text.field("padding", format!("{} of the tokens, in neither share", grouped(num_padding)));
    }
    let options = record.options.as_object().into_iter().flatten();
    for (line, (name, value)) in options.filter(|(_, value)| !value.is_null()).enumerate() {
        text.field(
            if line == 0 { "options" } else { "" },
            format!("{name} = {}", excerpt(&value.to_string())),
        );
    }
    if sources.len() > 1 {
        text.paragraph(sources_table(&sources));
    }
    Outcome::new(&report, text)
}

/// How many labelled replies are good ones, and how many are not.
pub fn describe_labels(num_desirable: u64, num_samples: u64) -> String {
    let num_bad = num_samples.saturating_sub(num_desirable);
    format!("{} desirable, {} undesirable", grouped(num_desirable), grouped(num_bad))
}

/// The rows, tokens and epochs of each source, as lines of text.
pub fn sources_table(sources: &[SourceTotals]) -> String {
    let header = SOURCE_COLUMNS.map(str::to_lowercase);
    table(header.each_ref().map(String::as_str), source_rows(sources))
}

pub(super) fn verify(
    path: &str,
    tokenizer: Option<&str>,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let tokenizer = tokenizer.map(Tokenizer::load).transpose()?;
    let (mut found, mut lacks_positions) = (Verification::default(), false);
    let mut task = Task::Sft;
    match PackedFile::open_to_inspect(&[path], progress) {
        Ok(file) => {
            found = file.verify(tokenizer.as_ref().map(Tokenizer::vocab_size), progress)?;
            task = file.layout().task();
            lacks_positions = file.layout() == Layout::Hf && !found.has_position_ids;
            if let Some(cause) =
                tokenizer.and_then(|tokenizer| tokenizer_mismatch(&tokenizer, file.record()))
            {
                found.add_fault(cause);
            }
        }
        Err(error) => found.add_error(error)?,
    }

    let is_success = found.num_faults == 0;
    let verdict = if is_success { "ok".to_owned() } else { counted(found.num_faults, "fault") };
    let mut text = Summary::new(format!("{}: {verdict}", redacted(path)));
    if is_success {
        let PackCounts { num_packs, num_samples, num_tokens, .. } = found.counts;
        let read = [(num_packs, "pack"), (num_samples, task.noun()), (num_tokens, "token")];
        let ids = found.vocab_size.map(|size| format!("all below {}", grouped(size.into())));
        text.field("read", read.map(|(number, noun)| counted(number, noun)).join(", "))
            .field("checksum", if found.has_checksums { "matches" } else { "none is recorded" })
            .field("ids", ids.as_deref().unwrap_or("not checked; pass `--tokenizer`"));
    }
    for fault in &found.faults {
        text.field("fault", fault.message());
    }
    if let Some(hint) = found.faults.iter().find_map(Error::hint) {
        text.field("hint", hint);
    }
    if lacks_positions {
        text.field(
            "note",
            "there is no `position_ids` column, so give transformers' Trainer a PackedDataset, \
             not `load_dataset`",
        );
    }
    if found.num_untrained_packs > 0 {
        text.field(
            "warning",
            format!("nothing is trained in {}", counted(found.num_untrained_packs, "pack")),
        );
    }
    let mut outcome = Outcome { is_success, ..Outcome::new(&found, text)? };
    outcome.json["ok"] = is_success.into();
    Ok(outcome)
}
