//! `inspect` and `verify` for a checkpoint.

use trainio_checkpoint as checkpoint;
use trainio_checkpoint::{OtherFile, TensorInfo};
use trainio_core::display::{counted, grouped, names};
use trainio_core::{Progress, Result};
use trainio_store::Location;

use crate::{Outcome, Summary};

pub(super) fn inspect(location: &Location) -> Result<Outcome> {
    let report = checkpoint::inspect(location)?;
    let mut summary = Summary::new(format!("Checkpoint {location}"));
    summary.field("format", report.format);
    if let Some(step) = report.step {
        summary.field("step", step);
    }
    summary.field("tensors", grouped(report.num_tensors as u64));
    summary.field("elements", grouped(report.num_elements));
    for (dtype, &num_bytes) in &report.bytes_by_dtype {
        summary.field(dtype.name(), counted(num_bytes, "byte"));
    }
    let files: Vec<_> = report.other_files.iter().map(describe_file).collect();
    summary.list("other file", &files).not_read(&report.not_read).list("note", &report.notes);

    summary.paragraph(outline_of(&report.values, &report.tensors));
    for file in report.other_files.iter().filter(|it| it.values.len() + it.tensors.len() > 0) {
        summary.paragraph(outline_of(&file.values, &file.tensors));
    }
    Outcome::new(&report, summary)
}

fn describe_file(file: &OtherFile) -> String {
    let mut text = format!("{}, {}", file.name, counted(file.num_bytes, "byte"));
    if !file.tensors.is_empty() {
        text += &format!(", {}", counted(file.tensors.len() as u64, "tensor"));
    }
    text + &file.fault.as_ref().map(|fault| format!(": {fault}")).unwrap_or_default()
}

fn outline_of(
    values: &serde_json::Map<String, serde_json::Value>,
    tensors: &[TensorInfo],
) -> String {
    let tensors = tensors.iter().map(|it| {
        let tie = it.tied_to.as_ref().map(|name| format!(", tied to {name}")).unwrap_or_default();
        (
            it.name.as_str(),
            format!("{} {:?}, {}{tie}", it.dtype, it.shape, counted(it.num_bytes, "byte")),
        )
    });
    let values = values.iter().map(|(name, it)| (name.as_str(), it.as_str().unwrap_or("").into()));
    outline(values.chain(tensors))
}

/// Formats dotted names as an indented tree. A branch with one leaf stays on one line.
fn outline<'a>(leaves: impl Iterator<Item = (&'a str, String)>) -> String {
    let leaves: Vec<(Vec<_>, _)> =
        leaves.map(|(name, text)| (name.split('.').collect(), text)).collect();
    let mut lines = Vec::new();
    // Each run of leaves shares `depth` parts, which are printed already.
    let mut pending = vec![(&leaves[..], 0, 0)];
    while let Some((run, depth, indent)) = pending.pop() {
        let Some((first, text)) = run.first() else { continue };
        let is_alike = |(parts, _): &&(Vec<&str>, String)| {
            parts.len() > depth + 1 && parts[depth] == first[depth]
        };
        let (group, rest) = run.split_at(run.iter().take_while(is_alike).count().max(1));
        pending.push((rest, depth, indent));
        let is_shared =
            |&at: &usize| group.iter().all(|it| it.0.len() > at + 1 && it.0[at] == first[at]);
        let end = if group.len() == 1 {
            first.len()
        } else {
            depth + (depth..).take_while(is_shared).count()
        };
        let label = format!("{:indent$}{}", "", first[depth..end].join(".").replace('\n', "\\n"));
        if group.len() == 1 {
            lines.push(format!("{label:<44} {text}"));
        } else {
            lines.push(label);
            pending.push((group, end, (indent + 2).min(64)));
        }
    }
    lines.join("\n")
}

pub(super) fn verify(
    location: &Location,
    allow_non_finite: bool,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let report = checkpoint::verify(location, allow_non_finite, progress)?;
    let verdict = match (report.ok, report.not_read.is_empty()) {
        (true, true) => "is sound",
        (true, false) => "is sound, apart from what was not read",
        (false, _) => "has faults",
    };
    let mut summary = Summary::new(format!("{location} {verdict}"));
    summary.field("tensors", grouped(report.num_tensors as u64));
    summary.field("checksummed", grouped(report.num_checksummed as u64));
    if !report.other_files.is_empty() {
        summary.field("other files", names(&report.other_files));
    }
    summary.not_read(&report.not_read).list("fault", &report.faults);
    let non_finite = report.non_finite.iter().map(|it| {
        format!("{}: {} NaN, {} infinite", it.name, grouped(it.num_nan), grouped(it.num_infinite))
    });
    summary.list("not finite", &non_finite.collect::<Vec<_>>());
    summary.list("note", &report.notes);
    Ok(Outcome { is_success: report.ok, ..Outcome::new(&report, summary)? })
}
