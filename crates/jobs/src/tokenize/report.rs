//! What `tokenize` tells its caller.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_store::Location;
use trainio_token_files::indexed::{Counts, TokenRecord, TokenType};

use super::job::TokenizeJob;
use super::record::{JobRecord, Tally, add_counts};
use crate::run::{Finished, Run};
use crate::{Findings, Shard};

/// The counts of one key, or of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// What was written.
    #[serde(flatten)]
    pub counts: Counts,
    /// What was empty or lost.
    #[serde(flatten)]
    pub tally: Tally,
}

/// The files of one key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputReport {
    /// The key.
    pub key: String,
    /// The name of the files, less their extensions.
    pub prefix: Location,
    /// Their counts.
    #[serde(flatten)]
    pub totals: Totals,
}

/// What a run of `tokenize` did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenizeReport {
    /// The files of the input, in the order in which they are read.
    pub files: Vec<Location>,
    /// The files of each key.
    pub outputs: Vec<OutputReport>,
    /// The sums over all keys.
    #[serde(flatten)]
    pub totals: Totals,
    /// Bad rows that were left out.
    pub num_skipped_rows: u64,
    /// The first few of them.
    pub skipped_rows: Vec<trainio_rows::SkippedRow>,
    /// The rows that were dropped as duplicates or for a test question.
    #[serde(flatten)]
    pub findings: Findings,
    /// The list of rejects.
    pub rejects: Option<Location>,
    /// How a token is stored.
    pub dtype: TokenType,
    /// The tokenizer's name.
    pub tokenizer: String,
    /// The engine that encodes for it.
    pub engine: String,
    /// The id that ends each document, if any does.
    pub eod_id: Option<u32>,
    /// The share of the input that was encoded, if not all.
    pub shard: Option<Shard>,
    /// Rows that an earlier, interrupted run had finished.
    pub num_resumed_rows: u64,
    /// Whether the finished result was there already, so that nothing was written.
    pub cached: bool,
    /// A sentence for each thing that the user should know.
    pub notes: Vec<String>,
}

impl TokenizeReport {
    /// The report follows from the sidecars alone, so a rerun says what the first run said.
    pub(crate) fn new(
        plan: &TokenizeJob,
        run: &Run,
        finished: Finished<Vec<TokenRecord>>,
    ) -> Result<Self> {
        let Finished { outcome: records, cached, num_resumed_rows, note, .. } = finished;
        let jobs: Option<Vec<_>> = records.iter().map(JobRecord::of).collect();
        let jobs = jobs.ok_or_else(|| Error::bad_input("a sidecar has lost its job"))?;
        let skipped = jobs[0].skipped.clone();
        let mut notes = [plan.parts.input.notes(), plan.notes.clone()].concat();
        let findings = jobs[0].findings.clone().unwrap_or_default();
        notes.extend(jobs[0].row_notes());
        if run.shard.is_some() && plan.recipe.dedup {
            notes.push("`merge` drops the documents that an earlier shard has too".into());
        }
        if run.shard.is_some() && plan.rejects.is_some() {
            notes.push("a shard only notes its rejects; give `--rejects` to `merge` too".into());
        }
        notes.extend(run.note());
        let (mut outputs, mut sum) = (Vec::new(), Totals::default());
        for ((record, job), prefix) in records.iter().zip(jobs).zip(plan.prefixes(&run.output)) {
            add_counts(&mut sum.counts, record.counts);
            sum.tally.add(job.tally);
            notes.extend(job.tally_notes(record.counts));
            let totals = Totals { counts: record.counts, tally: job.tally };
            outputs.push(OutputReport { key: job.key, prefix, totals });
        }
        notes.extend(note);
        Ok(Self {
            files: plan.parts.input.locations(),
            outputs,
            totals: sum,
            num_skipped_rows: skipped.num_rows,
            skipped_rows: skipped.first,
            findings,
            rejects: plan.rejects.clone().filter(|_| run.shard.is_none()),
            dtype: plan.recipe.dtype,
            tokenizer: plan.tokenizer.name.clone(),
            engine: plan.vocabulary()?.engine().to_owned(),
            eod_id: plan.recipe.eod_id,
            shard: run.shard.map(|shard| shard.place),
            num_resumed_rows,
            cached,
            notes,
        })
    }
}
