//! What a job counts, keeps in its sidecars and tells its caller.

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, percent};
use trainio_core::{Error, Result};
use trainio_corpus::indexed::{Counts, TokenRecord, TokenType};
use trainio_rows::SkippedRows;
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::Losses;

use super::Shard;
use super::plan::Recipe;
use super::run::Run;
use crate::parts::InputHash;

/// What was empty, lost or unusual under one key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Documents that gave no token. They stay in the index, with no sequence.
    pub num_empty_documents: u64,
    /// What the tokenizer could not spell.
    #[serde(flatten)]
    pub losses: Losses,
    /// Special tokens that the text itself spells out, such as `<|endoftext|>`. `None` if part of
    /// the work was done by a version that did not count them.
    pub num_special_tokens_in_text: Option<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            num_empty_documents: 0,
            losses: Losses::default(),
            num_special_tokens_in_text: Some(0),
        }
    }
}

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
        self.num_empty_documents += other.num_empty_documents;
        self.losses += other.losses;
        let both = self.num_special_tokens_in_text.zip(other.num_special_tokens_in_text);
        self.num_special_tokens_in_text = both.map(|(ours, theirs)| ours + theirs);
    }
}

/// The `job` in the sidecar of a file that `tokenize` wrote, or that was merged from its shards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// The key whose text the file holds.
    pub key: String,
    /// What decided the tokens.
    pub options: Recipe,
    /// The hash of the input, unless that was a pipe.
    pub input: Option<InputHash>,
    /// Which shard the file is, if it is one.
    pub shard: Option<ShardRecord>,
    /// What was empty or lost.
    #[serde(flatten)]
    pub tally: Tally,
    /// The rows that were left out.
    pub skipped: SkippedRows,
}

impl JobRecord {
    /// The job in a sidecar, if it is one of this kind.
    pub fn of(record: &TokenRecord) -> Option<Self> {
        Self::deserialize(&record.job).ok()
    }

    /// Adds this shard to the sum of those before it.
    pub(super) fn add_to(&self, whole: &mut Option<Self>) {
        match whole {
            None => *whole = Some(Self { shard: None, ..self.clone() }),
            Some(whole) => {
                whole.input.iter_mut().zip(self.input).for_each(|(sum, hash)| sum.add(hash));
                whole.tally.add(self.tally);
                whole.skipped.merge(self.skipped.clone());
            }
        }
    }

    /// A sentence for each thing that was left out or lost.
    pub fn notes(&self, counts: Counts) -> Vec<String> {
        self.skipped.note().into_iter().chain(self.tally_notes(counts)).collect()
    }

    pub(super) fn tally_notes(&self, counts: Counts) -> impl Iterator<Item = String> {
        let Self { key, tally: Tally { num_empty_documents: empty, losses, .. }, .. } = self;
        let special = self.tally.num_special_tokens_in_text.unwrap_or(0);
        let (dropped, unknown) = (losses.num_dropped_chars, losses.num_unknown_tokens);
        let share = percent(unknown, counts.num_tokens);
        [
            (*empty, format!("{} had no tokens", counted(*empty, "document"))),
            (dropped, format!("the tokenizer dropped {}", counted(dropped, "character"))),
            (
                unknown,
                format!("the tokenizer gave {} ({share})", counted(unknown, "unknown token")),
            ),
            (
                special,
                format!(
                    "the text spells out {}, encoded as such",
                    counted(special, "special token")
                ),
            ),
        ]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(move |(_, note)| format!("`{key}`: {note}"))
    }

    /// Refuses a whole job that has no document, which is never what was meant.
    pub(super) fn check_not_empty(&self, counts: Counts) -> Result<()> {
        match self.skipped.note() {
            _ if counts.num_documents > 0 || self.shard.is_some() => Ok(()),
            Some(note) => Err(Error::bad_input(format!("no row is usable: {note}"))),
            None => Err(Error::bad_input("the input has no rows")),
        }
    }
}

/// What makes a file one of a set of shards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    /// Its place in the set.
    pub place: Shard,
    /// The hash of the sizes and of a sample of the whole input, the same in all of the set.
    pub whole_input: Fingerprint,
}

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

pub(super) fn add_counts(sum: &mut Counts, other: Counts) {
    sum.num_documents += other.num_documents;
    sum.num_sequences += other.num_sequences;
    sum.num_tokens += other.num_tokens;
}

impl Run<'_> {
    /// The report follows from the sidecars alone, so a rerun says what the first run said.
    pub(super) fn report(&self, records: &[TokenRecord]) -> Result<TokenizeReport> {
        let plan = self.plan;
        let jobs: Option<Vec<_>> = records.iter().map(JobRecord::of).collect();
        let jobs = jobs.ok_or_else(|| Error::bad_input("a sidecar has lost its job"))?;
        let skipped = jobs[0].skipped.clone();
        let mut notes = [plan.parts.input.notes(), plan.notes.clone()].concat();
        notes.extend(skipped.note());
        if let Some(ShardRecord { place, .. }) = self.shard.filter(|_| self.parts.is_empty()) {
            let parts = counted(plan.parts.of_shard(None).len() as u64, "part");
            notes.push(format!("shard {place} is empty: the input can be cut into only {parts}"));
        }
        let (mut outputs, mut sum) = (Vec::new(), Totals::default());
        for ((record, job), prefix) in records.iter().zip(jobs).zip(&self.prefixes) {
            add_counts(&mut sum.counts, record.counts);
            sum.tally.add(job.tally);
            notes.extend(job.tally_notes(record.counts));
            let totals = Totals { counts: record.counts, tally: job.tally };
            outputs.push(OutputReport { key: job.key, prefix: prefix.clone(), totals });
        }
        Ok(TokenizeReport {
            files: plan.parts.input.locations(),
            outputs,
            totals: sum,
            num_skipped_rows: skipped.num_rows,
            skipped_rows: skipped.first,
            dtype: plan.recipe.dtype,
            tokenizer: plan.tokenizer.name.clone(),
            engine: plan.vocabulary()?.engine().to_owned(),
            eod_id: plan.recipe.eod_id,
            shard: self.shard.map(|shard| shard.place),
            num_resumed_rows: 0,
            cached: false,
            notes,
        })
    }
}
