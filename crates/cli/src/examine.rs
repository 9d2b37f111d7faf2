//! `inspect`, `show` and `verify`: find out what kind of data a path holds, and hand it on.

use trainio_checkpoint::looks_like_checkpoint;
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use crate::outcome::Outcome;
use crate::{checkpoint, packed_file, token_file};

/// Describe a packed file, a token file or a checkpoint
#[derive(clap::Args)]
pub struct InspectArgs {
    /// A checkpoint, a packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
    pub path: String,
}

/// Print one pack or document as text, with trained tokens marked
#[derive(clap::Args)]
pub struct ShowArgs {
    /// A packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    /// Which pack or document, counted from 0
    #[arg(long, default_value_t = 0)]
    pub index: u64,

    /// Hub name, folder or file [default: the one recorded with the data]
    #[arg(long)]
    pub tokenizer: Option<String>,
}

/// Read all of a packed file, a token file or a checkpoint, and check structure, values and checksums
#[derive(clap::Args)]
pub struct VerifyArgs {
    /// A checkpoint, a packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    /// Check the ids against this tokenizer [default: the vocabulary recorded with the data]
    #[arg(long)]
    pub tokenizer: Option<String>,

    /// Report a checkpoint's NaNs and infinities without failing
    #[arg(long)]
    pub allow_non_finite: bool,
}

pub fn inspect(args: &InspectArgs, progress: &dyn Progress) -> Result<Outcome> {
    match Kind::of(&args.path)? {
        Kind::Tokens => token_file::inspect(args, progress),
        Kind::Packs => packed_file::inspect(args, progress),
        Kind::Checkpoint(location) => checkpoint::inspect(&location),
    }
}

pub fn show(args: &ShowArgs) -> Result<Outcome> {
    match Kind::of(&args.path)? {
        Kind::Tokens => token_file::show(args),
        Kind::Packs => packed_file::show(args),
        Kind::Checkpoint(location) => {
            trainio_checkpoint::open(&location)?;
            Err(Error::usage(format!("`{location}` is a checkpoint, which has no text to show"))
                .with_hint("use `trainio inspect`"))
        }
    }
}

pub fn verify(args: &VerifyArgs, progress: &dyn Progress) -> Result<Outcome> {
    match Kind::of(&args.path)? {
        Kind::Tokens => token_file::verify(args, progress),
        Kind::Packs => packed_file::verify(args, progress),
        Kind::Checkpoint(location) => {
            checkpoint::verify(&location, args.allow_non_finite, progress)
        }
    }
}

enum Kind {
    Tokens,
    Packs,
    Checkpoint(Location),
}

impl Kind {
    fn of(path: &str) -> Result<Self> {
        let location = Location::parse(path)?;
        // A store that cannot be asked is reported once, and not after every guess.
        location.try_exists()?;
        let is_prefix = [".idx", ".bin"].iter().any(|suffix| location.with_suffix(suffix).exists());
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
            "bin" if is_weights => Self::Checkpoint(location),
            // What is not there is most likely half a prefix, and that error lists the whole ones.
            _ if extension == "bin" || is_prefix || !location.exists() => Self::Tokens,
            _ => Self::Packs,
        })
    }
}
