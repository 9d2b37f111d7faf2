//! `merge`, which joins the shards of either kind of job.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use crate::pack::{self, OtherOutputs, PackReport};
use crate::run::check_output;
use crate::tokenize::{self, MergedTokens};

/// Everything that `merge` can be told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct MergeOptions {
    /// The shards of `pack`, or token files by their prefixes or .idx files. Globs and folders
    /// work too
    #[arg(value_name = "INPUT", required = true)]
    pub inputs: Vec<String>,

    /// The packed file, or the prefix of the .bin and .idx files
    #[arg(short, long, visible_alias = "output-prefix")]
    pub output: Location,

    /// Replace an existing output
    #[arg(long)]
    pub overwrite: bool,

    /// The files besides `output`.
    #[command(flatten)]
    #[serde(flatten)]
    pub other_outputs: OtherOutputs,
}

/// What a merge did.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum MergeReport {
    /// It joined token files.
    Tokens(MergedTokens),
    /// It packed the shards of `pack`. The report is that of a single run.
    Packs(Box<PackReport>),
}

/// Joins a whole set of shards into the files that one run would have written. Token files that
/// are not shards are joined in the order given.
pub fn merge(options: &MergeOptions, progress: &dyn Progress) -> Result<MergeReport> {
    let MergeOptions { inputs, output, overwrite, other_outputs } = options;
    check_output(output)?;
    if let Some(shards) = pack::find_shards(inputs)? {
        let report = pack::merge(&shards, output, other_outputs, *overwrite, progress)?;
        return Ok(MergeReport::Packs(report.into()));
    } else if other_outputs.valid_output.is_some() || other_outputs.metadata.is_some() {
        let message =
            "`--valid-output` and `--metadata` are for shards of `pack`, and no input is one";
        return Err(Error::usage(message));
    }
    tokenize::merge(inputs, output, other_outputs.rejects.as_ref(), *overwrite, progress)
        .map(MergeReport::Tokens)
}
