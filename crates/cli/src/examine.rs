//! `inspect`, `show` and `verify`: find out what kind of data a path holds, and hand it on.

use trainio_core::{Progress, Result};
use trainio_store::Location;

use crate::outcome::Outcome;
use crate::{packed_file, token_file};

/// Describe a packed file or a token file: counts, lengths, and how it was made
#[derive(clap::Args)]
pub struct InspectArgs {
    /// A packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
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

/// Read all of a packed file or a token file, and check its structure, ids and checksums
#[derive(clap::Args)]
pub struct VerifyArgs {
    /// A packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    /// Check the ids against this tokenizer [default: the vocabulary recorded with the data]
    #[arg(long)]
    pub tokenizer: Option<String>,
}

pub fn inspect(args: &InspectArgs, progress: &dyn Progress) -> Result<Outcome> {
    match is_token_file(&args.path)? {
        true => token_file::inspect(args, progress),
        false => packed_file::inspect(args, progress),
    }
}

pub fn show(args: &ShowArgs) -> Result<Outcome> {
    match is_token_file(&args.path)? {
        true => token_file::show(args),
        false => packed_file::show(args),
    }
}

pub fn verify(args: &VerifyArgs, progress: &dyn Progress) -> Result<Outcome> {
    match is_token_file(&args.path)? {
        true => token_file::verify(args, progress),
        false => packed_file::verify(args, progress),
    }
}

fn is_token_file(path: &str) -> Result<bool> {
    let location = Location::parse(path)?;
    let is_prefix = [".idx", ".bin"].iter().any(|suffix| location.with_suffix(suffix).exists());
    Ok(match location.extension().as_deref() {
        Some("idx" | "bin") => true,
        Some("npy" | "parquet") => is_prefix,
        // What is not there is most likely half a prefix, and that error lists the whole ones.
        _ => is_prefix || !location.exists(),
    })
}
