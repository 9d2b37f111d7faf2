//! `inspect`, `show` and `verify`: find out what kind of data a path holds, and hand it on.

use trainio_core::{Error, Progress, Result};
use trainio_report::Subject;
use trainio_store::Location;

use crate::outcome::Outcome;
use crate::{checkpoint, html, packed_file, plan, token_file};

/// Describe a packed file, a token file, a run file or a checkpoint
#[derive(clap::Args)]
pub struct InspectArgs {
    /// A checkpoint, a packed .npy or Parquet file, RUN.toml, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    #[command(flatten)]
    page: html::Args,

    /// Decode the page's samples with this [default: the one recorded with the data]
    #[arg(long, requires = "html")]
    tokenizer: Option<String>,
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

pub fn inspect(args: &InspectArgs, as_json: bool, progress: &dyn Progress) -> Result<Outcome> {
    let (path, subject) = (&args.path, &Subject::of(&args.path)?);
    let request = html::Request { path, subject, tokenizer: args.tokenizer.clone(), as_json };
    args.page.run(request, progress, || match subject {
        Subject::Tokens => token_file::inspect(args, progress),
        Subject::Packs => packed_file::inspect(args, progress),
        Subject::Checkpoint(location) => checkpoint::inspect(location),
        Subject::Run(location) => plan::describe_run(location, progress),
    })
}

pub fn show(args: &ShowArgs) -> Result<Outcome> {
    match Subject::of(&args.path)? {
        Subject::Tokens => token_file::show(args),
        Subject::Packs => packed_file::show(args),
        Subject::Checkpoint(location) => {
            trainio_checkpoint::open(&location)?;
            Err(Error::usage(format!("`{location}` is a checkpoint, which has no text to show"))
                .with_hint("use `trainio inspect`"))
        }
        Subject::Run(location) => {
            Err(not_data(&location, "`trainio explain` shows what a step reads"))
        }
    }
}

pub fn verify(args: &VerifyArgs, progress: &dyn Progress) -> Result<Outcome> {
    match Subject::of(&args.path)? {
        Subject::Tokens => token_file::verify(args, progress),
        Subject::Packs => packed_file::verify(args, progress),
        Subject::Checkpoint(location) => {
            checkpoint::verify(&location, args.allow_non_finite, progress)
        }
        Subject::Run(location) => Err(not_data(&location, "`trainio plan` checks it")),
    }
}

fn not_data(run: &Location, hint: &str) -> Error {
    Error::usage(format!("`{run}` is a run file, which holds no data")).with_hint(hint)
}
