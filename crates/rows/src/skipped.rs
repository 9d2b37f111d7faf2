//! Counts and examples of the bad rows that a job skipped.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result, display};

use crate::{OnBadRow, RawRow};

const MAX_EXAMPLES: usize = 5;

/// How many bad rows were skipped, and the first few of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkippedRows {
    /// All rows skipped.
    pub num_rows: u64,
    /// The first few, in input order.
    pub first: Vec<SkippedRow>,
}

/// One row that was skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkippedRow {
    /// Its file and line.
    pub place: String,
    /// What was wrong with it.
    pub cause: String,
}

impl SkippedRows {
    /// Deals with `error`, met while using `row`: counts it if `policy` lets it be skipped, and
    /// otherwise returns it with the row's place.
    pub fn handle(&mut self, policy: OnBadRow, row: &RawRow<'_>, error: Error) -> Result<()> {
        match (error.kind(), policy) {
            (ErrorKind::BadRow, OnBadRow::Skip) => {
                self.num_rows += 1;
                if self.first.len() < MAX_EXAMPLES {
                    let (place, cause) = (row.place().to_string(), error.message().to_owned());
                    self.first.push(SkippedRow { place, cause });
                }
                Ok(())
            }
            (ErrorKind::BadRow, OnBadRow::Error) if error.hint().is_none() => Err(error
                .at(row.place())
                .with_hint("fix the row, or leave out such rows with `--on-bad-row skip`")),
            (ErrorKind::Cancelled, _) => Err(error),
            _ => Err(error.at(row.place())),
        }
    }

    /// Adds the skipped rows of a later part of the input.
    pub fn merge(&mut self, later: Self) {
        self.num_rows += later.num_rows;
        self.first.extend(later.first);
        self.first.truncate(MAX_EXAMPLES);
    }

    /// One sentence for a report, if any row was skipped.
    pub fn note(&self) -> Option<String> {
        let count = display::counted(self.num_rows, "bad row");
        match self.first.first() {
            Some(SkippedRow { place, cause }) => {
                Some(format!("skipped {count}; the first is {place}: {cause}"))
            }
            // There are no examples in a packed file's metadata, which keeps no paths.
            None => (self.num_rows > 0).then(|| format!("skipped {count}")),
        }
    }
}
