//! `inspect` and `verify` for a checkpoint.

use trainio_checkpoint as checkpoint;
use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_store::Location;

use crate::{Outcome, Summary};

pub fn inspect(location: &Location) -> Result<Outcome> {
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
    summary.list("note", &report.notes);

    let tensors = report.tensors.iter().map(|it| {
        let tie = it.tied_to.as_ref().map(|name| format!(", tied to {name}")).unwrap_or_default();
        (
            it.name.as_str(),
            format!("{} {:?}, {}{tie}", it.dtype, it.shape, counted(it.num_bytes, "byte")),
        )
    });
    let values =
        report.values.iter().map(|(name, it)| (name.as_str(), it.as_str().unwrap_or("").into()));
    summary.paragraph(outline(values.chain(tensors)));
    Outcome::new(&report, summary)
}

/// Dotted names as an indented tree. A branch with one leaf stays on one line.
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

pub fn verify(
    location: &Location,
    allow_non_finite: bool,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let report = checkpoint::verify(location, allow_non_finite, progress)?;
    let mut summary =
        Summary::new(format!("{location} {}", if report.ok { "is sound" } else { "has faults" }));
    summary.field("tensors", grouped(report.num_tensors as u64));
    summary.field("checksummed", grouped(report.num_checksummed as u64));
    summary.list("fault", &report.faults);
    let non_finite = report.non_finite.iter().map(|it| {
        format!("{}: {} NaN, {} infinite", it.name, grouped(it.num_nan), grouped(it.num_infinite))
    });
    summary.list("not finite", &non_finite.collect::<Vec<_>>());
    summary.list("note", &report.notes);
    Ok(Outcome { is_success: report.ok, ..Outcome::new(&report, summary)? })
}
