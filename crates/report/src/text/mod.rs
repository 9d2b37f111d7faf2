//! Each kind of subject as text for a terminal, and as JSON.

mod checkpoint;
mod packs;
mod run;
mod show;
mod tokens;

use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

pub use self::packs::{describe_labels, sources_table};
pub use self::show::{ShowOptions, show};
use crate::{Outcome, Subject};

impl Subject {
    /// Describes the subject, which was found at `path`.
    pub fn inspect(&self, path: &str, progress: &dyn Progress) -> Result<Outcome> {
        match self {
            Self::Tokens => tokens::inspect(path, progress),
            Self::Packs => packs::inspect(path, progress),
            Self::Checkpoint(location) => checkpoint::inspect(location),
            Self::Run(location) => run::inspect(location, progress),
        }
    }

    /// Reads all of it, and checks structure, values and checksums. `tokenizer` is for data, and
    /// `allow_non_finite` for a checkpoint.
    pub fn verify(
        &self,
        path: &str,
        tokenizer: Option<&str>,
        allow_non_finite: bool,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        match self {
            Self::Tokens => tokens::verify(path, tokenizer, progress),
            Self::Packs => packs::verify(path, tokenizer, progress),
            Self::Checkpoint(location) => {
                let mut outcome = checkpoint::verify(location, allow_non_finite, progress)?;
                if tokenizer.is_some() {
                    outcome.text += "\nA checkpoint holds no ids, so the tokenizer was not used.\n";
                }
                Ok(outcome)
            }
            Self::Run(location) => Err(not_data(location, "`trainio plan` checks it")),
        }
    }
}

fn not_data(run: &Location, hint: &str) -> Error {
    Error::usage(format!("`{run}` is a run file, which holds no data")).with_hint(hint)
}

/// The first column is flush left, and the others flush right.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let first = format!("  {:<1$}", row[0], widths[0]);
        let rest = row.iter().zip(widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
        [first].into_iter().chain(rest).collect::<String>()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
