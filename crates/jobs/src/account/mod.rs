//! Accounts for every row: which were skipped, dropped or cut, and which repeat an earlier one.
//!
//! Threads and shards note each row in a [`ledger`], with a hash of its content. Only a pass over
//! the whole ledger can tell the first of several equal rows, so that pass gives the counts and the
//! list of rejects. They are then the same however the work was divided.

mod audit;
mod first_rows;
pub(crate) mod ledger;
mod rejects;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, redacted};
use trainio_core::{Error, Result};
use trainio_rows::Input;
use trainio_token_files::packed::{FileLine, InputNames};

pub(crate) use self::audit::{Audit, Fate};
pub(crate) use self::first_rows::FirstRows;
pub(crate) use self::rejects::{Reject, RejectKind, is_up_to_date, stage_rejects};

/// Which rows are left out because of other rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Filtering")]
pub struct FilterOptions {
    /// Keep only the first of several equal rows
    #[arg(long)]
    pub dedup: bool,

    /// Drop the rows that hold a question of these test sets
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub decontaminate: Vec<String>,

    /// The column of the test sets that holds the question [default: question, problem, prompt or
    /// another usual name]
    #[arg(long, value_name = "COLUMN")]
    pub question_key: Option<String>,
}

/// The rows that repeat an earlier row or hold a test question.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// Rows that equal an earlier row. They are dropped only with `dedup`.
    pub num_duplicates: u64,
    /// Rows that were dropped because they hold a test question.
    pub num_contaminated: u64,
    /// The first of those rows, and its test item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_contaminated: Option<String>,
}

impl Findings {
    /// Adds the findings in later rows.
    pub fn add(&mut self, later: Self) {
        self.num_duplicates += later.num_duplicates;
        self.num_contaminated += later.num_contaminated;
        self.first_contaminated = self.first_contaminated.take().or(later.first_contaminated);
    }

    /// A sentence for each kind of finding.
    pub(crate) fn notes(&self, dedup: bool) -> Vec<String> {
        let duplicates = counted(self.num_duplicates, "exact duplicate");
        let duplicates = match dedup {
            true => format!("dropped {duplicates}"),
            false => format!("kept {duplicates}; `--dedup` drops rows that equal an earlier one"),
        };
        let first = self.first_contaminated.as_ref().map(|it| format!("; the first is {it}"));
        let (rows, first) = (counted(self.num_contaminated, "row"), first.unwrap_or_default());
        let leaks = format!("dropped {rows} with a test question{first}");
        let notes = [(self.num_duplicates, duplicates), (self.num_contaminated, leaks)];
        notes.into_iter().filter(|(count, _)| *count > 0).map(|(_, note)| note).collect()
    }
}

/// The names of the files of `input`, whose sources are called `sources`. Equal names are one source.
pub(crate) fn input_names(input: &Input, sources: &[String]) -> Result<InputNames> {
    if input.files().len() > FileLine::MAX_FILES {
        let most = counted(FileLine::MAX_FILES as u64, "file");
        return Err(Error::unsupported(format!("a job reads at most {most}")));
    }
    let (mut names, mut numbers) = (InputNames::default(), std::collections::HashMap::new());
    for file in input.files() {
        let name = &sources[file.source];
        let number = *numbers.entry(name).or_insert_with(|| {
            names.sources.push(redacted(name).into());
            names.sources.len() - 1
        });
        names.files.push((number, file.name()));
    }
    Ok(names)
}
