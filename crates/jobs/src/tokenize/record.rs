//! What `tokenize` keeps in the sidecar of a token file.

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, percent};
use trainio_core::{Error, Result};
use trainio_rows::{OnBadRow, SkippedRows, TextRows};
use trainio_store::{Fingerprint, Mark};
use trainio_token_files::indexed::{Counts, TokenRecord, TokenType};
use trainio_tokenizer::Losses;

use super::row_log::LedgerRecord;
use crate::{Findings, InputHash, ShardRecord};

/// All that decides the tokens, apart from the input. It holds no path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub(super) tokenizer: Fingerprint,
    pub(super) json_keys: Vec<String>,
    pub(super) eod_id: Option<u32>,
    /// The ids before and after each sequence.
    pub(super) special_tokens: [Vec<u32>; 2],
    pub(super) sentences: Option<SentenceRules>,
    pub(super) dtype: TokenType,
    pub(super) on_bad_row: OnBadRow,
    pub(super) text_rows: TextRows,
    /// The encoding of unmarked text, if not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) encoding: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) sheet: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) dedup: bool,
    /// The hash of the test questions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) decontaminate: Option<Fingerprint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SentenceRules {
    pub splitter: String,
    pub lang: String,
}

impl Recipe {
    /// Whether `other` would have done the same as this did, in a run that left out `skipped`.
    pub(super) fn leads_to_same(&self, other: &Self, skipped: &SkippedRows) -> bool {
        // Up to the first bad row, the policy for them makes no difference.
        let on_bad_row = if skipped.num_rows == 0 { other.on_bad_row } else { OnBadRow::Skip };
        Self { on_bad_row, ..self.clone() } == *other
    }

    /// The settings in which `other` differs, with both values.
    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        let [ours, theirs] = [self, other].map(|recipe| serde_json::json!(recipe));
        let changed = trainio_core::changes(ours.as_object()?, theirs.as_object()?);
        (!changed.is_empty()).then(|| changed.join("; "))
    }
}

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
    /// The duplicates and the rows with a test question, if the job looked for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub findings: Option<Findings>,
    /// The size and hash of the list of rejects, if one was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rejects: Option<Mark>,
    /// A shard's ledger, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) ledger: Option<LedgerRecord>,
}

impl JobRecord {
    /// The job in a sidecar, if it is one of this kind.
    pub fn of(record: &TokenRecord) -> Option<Self> {
        Self::deserialize(&record.job).ok()
    }

    /// Adds this shard to the sum of those before it.
    pub(super) fn add_to(&self, whole: &mut Option<Self>) {
        match whole {
            None => {
                *whole = Some(Self { shard: None, ledger: None, findings: None, ..self.clone() })
            }
            Some(whole) => {
                whole.input.iter_mut().zip(self.input).for_each(|(sum, hash)| sum.add(hash));
                whole.tally.add(self.tally);
                whole.skipped.merge(self.skipped.clone());
            }
        }
    }

    /// A sentence for each thing that was left out or lost.
    pub fn notes(&self, counts: Counts) -> Vec<String> {
        self.row_notes().into_iter().chain(self.tally_notes(counts)).collect()
    }

    pub(super) fn row_notes(&self) -> Vec<String> {
        let findings = self.findings.iter().flat_map(|findings| findings.notes(true));
        self.skipped.note().into_iter().chain(findings).collect()
    }

    /// The rows that were read, whatever became of them.
    pub(super) fn num_rows(&self, counts: Counts) -> u64 {
        let found = self.findings.as_ref().map_or(0, |it| it.num_duplicates + it.num_contaminated);
        counts.num_documents + self.skipped.num_rows + found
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
}

/// Refuses a whole job that has no document, which is never what was meant.
pub(super) fn check_not_empty(
    counts: Counts,
    skipped: &SkippedRows,
    recipe: &Recipe,
) -> Result<()> {
    match skipped.note() {
        _ if counts.num_documents > 0 => Ok(()),
        None if recipe.decontaminate.is_some() => {
            Err(Error::bad_input("no row is left: every one holds a test question"))
        }
        Some(note) => Err(Error::bad_input(format!("no row is usable: {note}"))),
        None => Err(Error::bad_input("the input has no rows")),
    }
}

pub(super) fn add_counts(sum: &mut Counts, other: Counts) {
    sum.num_documents += other.num_documents;
    sum.num_sequences += other.num_sequences;
    sum.num_tokens += other.num_tokens;
}
