//! The samples that packing jobs cut or dropped, according to the packed files' metadata.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_jobs::pack::{Counts, SourceTotals, Totals};
use trainio_store::Fingerprint;
use trainio_token_files::packed::{PackedFile, PackedRecord};

use crate::page::Page;
use crate::page::table::Table;

const TITLE: &str = "Cut or dropped";

#[derive(Default)]
pub(crate) struct Losses {
    counts: Counts,
    /// The padding in these files only, whereas `counts` covers all files of their jobs.
    pub num_padding_tokens: u64,
    /// The fewest packs that could hold the samples, if there is just one file.
    pub lower_bound: Option<u64>,
    /// The sources of the files' jobs.
    pub sources: Vec<SourceTotals>,
    /// The duplicates that were dropped.
    num_duplicates: u64,
    has_validation: bool,
    num_unrecorded: usize,
    num_jobs: usize,
}

impl Losses {
    pub(crate) fn of(file: &PackedFile) -> Self {
        let num_files = file.files().len();
        let mut losses = Self { num_unrecorded: num_files, ..Self::default() };
        let mut jobs = HashSet::new();
        for PackedRecord { counts, inputs, options, report, .. } in file.records() {
            let Ok(totals) = Totals::deserialize(report) else { continue };
            losses.num_unrecorded -= 1;
            let own = [&totals.train].into_iter().chain(&totals.valid).find(|side| {
                let num_stored = side.num_tokens.saturating_add(side.num_padding_tokens);
                (side.num_samples, num_stored) == (counts.num_samples, counts.num_tokens)
            });
            losses.num_padding_tokens += own.map_or(0, |own| own.num_padding_tokens);
            losses.lower_bound = own.filter(|_| num_files == 1).map(|own| own.lower_bound);
            // The training and the validation file of a job both record all of its counts.
            if jobs.insert(Fingerprint::of_json(&json!([inputs, options, report]))) {
                losses.has_validation |= totals.valid.is_some();
                if options["dedup"] == true {
                    losses.num_duplicates += totals.counts.findings.num_duplicates;
                }
                losses.counts += totals.counts;
                losses.sources.extend(totals.sources);
            }
        }
        Self { num_jobs: jobs.len(), ..losses }
    }

    pub(crate) fn describe(&self, page: &mut Page) {
        if self.num_jobs == 0 {
            page.section(TITLE).text("No record says what was cut or dropped to make these packs.");
            return;
        }
        let counts = &self.counts;
        let [num_too_long, num_untrained] = self.causes_of_drops();
        let rows = [
            ("Truncated", "longer than the limit", counts.num_truncated),
            ("Split", "longer than the limit", counts.num_split),
            ("Dropped", "longer than the limit", num_too_long),
            ("Dropped", "nothing to train on", num_untrained),
            ("Skipped", "a row that could not be used", counts.skipped.num_rows),
        ];
        let filtered = [
            ("Dropped", "a duplicate of an earlier row", self.num_duplicates),
            ("Dropped", "a row with a test question", counts.findings.num_contaminated),
        ];
        let equal = ("Dropped", "a pair with equal sides", counts.samples.pairs.num_equal_pairs);
        let num_filtered: u64 = filtered.iter().map(|row| row.2).sum();
        let rows =
            rows.into_iter().chain(filtered.into_iter().chain([equal]).filter(|row| row.2 > 0));
        let num_rows = counted(counts.num_rows + counts.skipped.num_rows, "row");
        // A sample that loses every target to truncation is also dropped, so these counts overlap.
        let num_cut = counts.num_truncated + counts.num_split;
        let num_left_out = counts.num_dropped + counts.skipped.num_rows + num_filtered;
        let whole = match (counts.num_split, counts.num_extra_samples) {
            (0, 0) => "of",
            (_, 0) => "rows or fragments, from",
            _ => "rows or samples, from",
        };
        let detail = format!("{whole} {num_rows}; {} cut", grouped(num_cut));
        page.figure("Left out", grouped(num_left_out), detail);

        let section = page.section(TITLE);
        let rows = rows.map(|(what, why, count)| [what.into(), why.into(), grouped(count)]);
        section.table(Table::new(["What", "Why", "Samples"], 2, rows));
        if counts.num_too_long + counts.num_lost_tokens + counts.num_lost_trained_tokens > 0 {
            section.text(format!(
                "Lost: {}, {} trained. The longest had {} uncut.",
                counted(counts.num_lost_tokens, "token"),
                grouped(counts.num_lost_trained_tokens),
                counted(counts.longest_sample, "token"),
            ));
        }
        if counts.num_split > 0 && counts.num_dropped > 0 {
            section.text("Each fragment of a split sample counts as one that can be dropped.");
        }
        if let num_kept @ 1.. = counts.findings.num_duplicates - self.num_duplicates {
            section.text(format!("Kept: {}.", counted(num_kept, "exact duplicate")));
        }
        section.notes(counts.samples.notes());
        if self.has_validation {
            section.text("These counts cover the training and the validation file together.");
        }
        if self.num_unrecorded > 0 {
            let files = counted(self.num_unrecorded as u64, "file");
            section.text(format!("They leave out {files} with no record."));
        }
    }

    /// The samples dropped as too long, and those dropped as having nothing to train on.
    fn causes_of_drops(&self) -> [u64; 2] {
        let Counts { num_dropped, num_too_long, num_truncated, num_split, .. } = self.counts;
        let too_long = num_too_long.saturating_sub(num_truncated + num_split).min(num_dropped);
        [too_long, (num_dropped - too_long).min(self.counts.num_untrained)]
    }
}
