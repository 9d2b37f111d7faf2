//! `trainio plan`.

use trainio_core::{Progress, Result};
use trainio_report::{Outcome, Subject};
use trainio_store::Location;

use crate::html;

/// Say what a training run will read, and build its indexes
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The arguments of `build_datasets` and `Loader`, as TOML
    #[arg(value_name = "RUN.toml")]
    run: Location,

    #[command(flatten)]
    page: html::Args,
}

pub(crate) fn run(args: &Args, as_json: bool, progress: &dyn Progress) -> Result<Outcome> {
    let (path, subject) = (&args.run.to_string(), &Subject::Run(args.run.clone()));
    args.page.run(html::Request { path, subject, tokenizer: None, as_json }, progress)
}
