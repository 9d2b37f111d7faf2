//! The table by source, which the text and the page share.

use trainio_core::display::{grouped, percent};
use trainio_jobs::pack::SourceTotals;

/// Each row is dropped, held out, unused or used. The other columns describe the training file.
pub(crate) const SOURCE_COLUMNS: [&str; 11] = [
    "Source", "Rows", "Dropped", "Held out", "Unused", "Used", "Epochs", "Samples", "Tokens",
    "Trained", "Share",
];

pub(crate) fn source_rows(sources: &[SourceTotals]) -> impl Iterator<Item = [String; 11]> {
    // No token of a prompt is trained, so a share of prompts is a share of their number.
    let is_trained = sources.iter().any(|source| source.num_trained_tokens > 0);
    let amount =
        move |it: &SourceTotals| if is_trained { it.num_trained_tokens } else { it.num_samples };
    let total = sources.iter().fold(0, |sum, it| amount(it).saturating_add(sum));
    sources.iter().map(move |source| {
        [
            source.name.replace('\n', "\\n"),
            grouped(source.num_rows),
            grouped(source.num_dropped),
            grouped(source.num_valid_rows),
            grouped(source.num_undrawn_rows),
            grouped(source.num_drawn_rows),
            format!("{:.2}", source.epochs),
            grouped(source.num_samples),
            grouped(source.num_tokens),
            grouped(source.num_trained_tokens),
            percent(amount(source), total),
        ]
    })
}
