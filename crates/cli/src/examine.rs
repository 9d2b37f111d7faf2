//! `inspect`, `show` and `verify`.

use trainio_core::{Progress, Result};
use trainio_report::{Outcome, ShowOptions, Subject};

use crate::html;

/// Describe a packed file, a token file, a run file or a checkpoint
#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// A checkpoint, a packed .npy or Parquet file, RUN.toml, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    #[command(flatten)]
    page: html::Args,

    /// Decode the page's samples with this [default: the one recorded with the data]
    #[arg(long, requires = "html")]
    tokenizer: Option<String>,
}

/// Print one pack, document or raw row as text, with trained tokens marked
#[derive(clap::Args)]
#[command(mut_arg("valid_key", |it| it.hide(true)), mut_arg("on_bad_row", |it| it.hide(true)))]
pub(crate) struct ShowArgs {
    /// A packed .npy or Parquet file, a .bin/.idx pair by either name or their prefix, or raw rows
    pub path: String,

    #[command(flatten)]
    pub options: ShowOptions,
}

/// Read all of a packed file, a token file or a checkpoint, and check structure, values and checksums
#[derive(clap::Args)]
pub(crate) struct VerifyArgs {
    /// A checkpoint, a packed .npy or Parquet file, or a .bin/.idx pair by either name or their prefix
    pub path: String,

    /// Check the ids against this tokenizer [default: the vocabulary recorded with the data]
    #[arg(long)]
    pub tokenizer: Option<String>,

    /// Report a checkpoint's NaNs and infinities without failing
    #[arg(long)]
    pub allow_non_finite: bool,
}

pub(crate) fn inspect(
    args: &InspectArgs,
    as_json: bool,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let (path, subject) = (&args.path, &Subject::of(&args.path)?);
    let tokenizer = args.tokenizer.clone();
    args.page.run(html::Request { path, subject, tokenizer, as_json }, progress)
}

pub(crate) fn verify(args: &VerifyArgs, progress: &dyn Progress) -> Result<Outcome> {
    let VerifyArgs { path, tokenizer, allow_non_finite } = args;
    Subject::of(path)?.verify(path, tokenizer.as_deref(), *allow_non_finite, progress)
}
