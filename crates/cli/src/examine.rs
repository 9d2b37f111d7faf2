//! `inspect`, `show` and `verify`.

use trainio_core::{Progress, Result};
use trainio_report::{Outcome, Subject};

use crate::html;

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
    let tokenizer = args.tokenizer.clone();
    args.page.run(html::Request { path, subject, tokenizer, as_json }, progress)
}

pub fn show(ShowArgs { path, index, tokenizer }: &ShowArgs) -> Result<Outcome> {
    Subject::of(path)?.show(path, *index, tokenizer.as_deref())
}

pub fn verify(args: &VerifyArgs, progress: &dyn Progress) -> Result<Outcome> {
    let VerifyArgs { path, tokenizer, allow_non_finite } = args;
    Subject::of(path)?.verify(path, tokenizer.as_deref(), *allow_non_finite, progress)
}
