//! Detects the kind of data at a path, and builds the page for each kind.

mod checkpoint;
mod losses;
mod packs;
mod run;
mod sources;
mod tokens;

use serde_json::Value;
use trainio_checkpoint::looks_like_checkpoint;
use trainio_core::display::names;
use trainio_core::{Error, Progress, Result, Task};
use trainio_store::{Location, expand_location};
use trainio_token_files::indexed::find_prefixes;
use trainio_token_files::packed::Pack;

pub(crate) use self::losses::Losses;
pub(crate) use self::run::phase_row;
pub(crate) use self::sources::{SOURCE_COLUMNS, source_rows};
use crate::page::Page;

pub(crate) const SIDES: [&str; 2] = ["chosen", "rejected"];

/// A kind of thing that can be inspected.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A `.bin` and its `.idx`.
    Tokens,
    /// One or more packed files.
    Packs,
    /// A run file.
    Run(Location),
    /// A checkpoint.
    Checkpoint(Location),
}

impl Subject {
    /// Detects what `path` holds. If that is unclear, picks the kind that gives the best error.
    pub fn of(path: &str) -> Result<Self> {
        if path.starts_with("hf://") {
            return Err(Error::usage(format!("`{path}` is on the Hub, and this reads files"))
                .with_hint("fetch it first with `trainio convert` or `trainio import`"));
        }
        let location = Location::parse(path)?;
        // An unreachable store fails here once, instead of once for each guess below.
        location.try_exists()?;
        let has = |suffix| location.with_suffix(suffix).try_exists();
        let is_prefix = has(".idx")? || has(".bin")?;
        let extension = location.extension().unwrap_or_default();
        let has_index = || {
            let name = location.file_name();
            let stem = name.rsplit_once('.').and_then(|(_, ending)| location.strip_suffix(ending));
            stem.is_some_and(|stem| stem.with_suffix("idx").exists())
        };
        // Transformers also names its weights `.bin`.
        let is_weights = location.file_name().contains("model");
        Ok(match extension.as_str() {
            "idx" => Self::Tokens,
            "bin" if has_index() => Self::Tokens,
            "npy" | "parquet" if !is_prefix => Self::Packs,
            _ if is_prefix && !location.exists() => Self::Tokens,
            _ if looks_like_checkpoint(&location) => Self::Checkpoint(location),
            "toml" => Self::Run(location),
            "bin" if is_weights => Self::Checkpoint(location),
            _ if !is_prefix && let Some(error) = several_token_files(path, &location) => {
                return Err(error);
            }
            _ if !is_prefix && has_packs(&location) => Self::Packs,
            // A missing path is most likely an incomplete prefix, and that error lists full ones.
            _ if extension == "bin" || is_prefix || !location.exists() => Self::Tokens,
            _ => Self::Packs,
        })
    }

    pub(crate) fn page(
        &self,
        path: &str,
        tokenizer: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Page> {
        let page = match self {
            Self::Tokens => tokens::page(path, tokenizer, progress),
            Self::Packs => packs::page(path, tokenizer, progress),
            Self::Run(location) | Self::Checkpoint(location) if tokenizer.is_some() => {
                Err(Error::usage(format!("the page of `{location}` has no samples to decode"))
                    .with_hint("leave out `--tokenizer`"))
            }
            Self::Run(location) => run::page(location, progress),
            Self::Checkpoint(location) => checkpoint::page(location, progress),
        };
        page.map(Page::finished)
    }
}

/// What a sequence of a pack is called, such as `sample 3` or `pair 1, rejected`.
pub(crate) fn sequence_name(task: Task, pack: &Pack, sequence: usize) -> String {
    let name = format!("{} {}", task.noun(), sequence / task.num_sequences());
    match (task, pack.desirable().get(sequence)) {
        (Task::Preference, _) => format!("{name}, {}", SIDES[sequence % 2]),
        (_, Some(true)) => format!("{name}, desirable"),
        (_, Some(false)) => format!("{name}, undesirable"),
        (_, None) => name,
    }
}

/// The error for a folder or a glob that holds token files and no packs.
fn several_token_files(path: &str, location: &Location) -> Option<Error> {
    let is_many = location.is_folder() || !location.exists() && path.contains(['*', '?']);
    let prefixes = is_many.then(|| find_prefixes(path))?.ok()?;
    let hint =
        format!("give the prefix of one: {}", names(prefixes.iter().map(Location::file_name)));
    let error =
        Error::bad_input(format!("`{location}` holds token files, and this reads one at a time"));
    (!has_packs(location)).then(|| error.with_hint(hint))
}

/// Whether a folder or a glob holds a packed file.
fn has_packs(location: &Location) -> bool {
    let is_packs = |file: &Location| matches!(file.extension().as_deref(), Some("npy" | "parquet"));
    expand_location(location, &mut |_| true).is_ok_and(|files| files.iter().any(is_packs))
}

/// The non-null entries of a JSON object, with nested ones under dotted names.
fn settings(object: &Value) -> Vec<(String, String)> {
    let flatten = |(name, value): (&String, &Value)| match value {
        Value::Null => Vec::new(),
        Value::Object(_) => {
            let prefixed = |(inner, text)| (format!("{name}.{inner}"), text);
            settings(value).into_iter().map(prefixed).collect()
        }
        Value::String(text) => vec![(name.clone(), text.clone())],
        other => vec![(name.clone(), other.to_string())],
    };
    object.as_object().into_iter().flatten().flat_map(flatten).collect()
}
