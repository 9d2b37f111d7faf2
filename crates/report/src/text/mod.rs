//! Each kind of subject as text for a terminal, and as JSON.

mod checkpoint;
mod packs;
mod run;
mod tokens;

use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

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

    /// One pack or document, decoded with `tokenizer` or else with the recorded one.
    pub fn show(&self, path: &str, index: u64, tokenizer: Option<&str>) -> Result<Outcome> {
        match self {
            Self::Tokens => tokens::show(path, index, tokenizer),
            Self::Packs => packs::show(path, index, tokenizer),
            Self::Checkpoint(location) => {
                trainio_checkpoint::open(location)?;
                Err(Error::usage(format!(
                    "`{location}` is a checkpoint, which has no text to show"
                ))
                .with_hint("use `trainio inspect`"))
            }
            Self::Run(location) => {
                Err(not_data(location, "`trainio explain` shows what a step reads"))
            }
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
