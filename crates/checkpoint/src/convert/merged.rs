//! A conversion that also merges an adapter.

use serde::Serialize;
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use super::{ConvertOptions, ConvertReport, Job, run};
use crate::adapter::Peft;
use crate::formats::hugging_face;
use crate::run::MANIFEST;
use crate::{Quantisation, open};

/// What [`convert_merged`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MergeReport {
    /// What any conversion reports.
    #[serde(flatten)]
    pub converted: ConvertReport,
    /// The weights that got a low-rank update.
    pub num_merged: usize,
    /// The number of tensors that the adapter stores in full, and that replace the base's.
    pub num_replaced: usize,
}

/// [`convert`](super::convert), with a PEFT adapter merged in after renaming and before casting.
///
/// `adapter` is its folder or `hf://org/name[@revision]`. Each of its tensors must match a tensor
/// of the model. A quantised model is dequantised first.
pub fn convert_merged(
    source: &Location,
    adapter: &str,
    output: &Location,
    options: &ConvertOptions,
    progress: &dyn Progress,
) -> Result<MergeReport> {
    let adapter = Peft::open(adapter, progress)?;
    let plan = |options| Job::new(source, Some(&adapter), output, options, progress);
    let dequantizing = ConvertOptions { dequantize: true, ..options.clone() };
    let job = match plan(options) {
        Err(_) if !options.dequantize && is_quantised(source) => plan(&dequantizing)?,
        job => job?,
    };
    // Writing over the base would make a second run merge twice. Writing beside an adapter's files
    // would make a loader apply the adapter again.
    let is_inside = output.parent().is_same_file(&adapter.folder);
    let holds_adapter = output.is_same_file(&adapter.folder)
        || job.is_folder && output.join("adapter_config.json").try_exists()?
        || is_inside && output.file_name().starts_with("adapter_")
        || is_inside && job.is_folder && output.join(MANIFEST).try_exists()?;
    let is_source = |old: &Location| job.source.files.iter().any(|it| it.is_same_file(old));
    if holds_adapter || job.replaced_files()?.iter().any(is_source) {
        let what = if holds_adapter { "an adapter" } else { "the base model" };
        return Err(Error::usage(format!("cannot merge into `{output}`, which holds {what}"))
            .with_hint("write to another name"));
    }
    let (num_merged, num_replaced) = adapter.counts();
    Ok(MergeReport { converted: run(job, options, progress)?, num_merged, num_replaced })
}

/// Whether the model's config names a quantisation that can be undone.
fn is_quantised(source: &Location) -> bool {
    let config = open(source).and_then(|it| hugging_face::config(&it));
    matches!(config.and_then(|it| Quantisation::of(&it)), Ok(Some(_)))
}
