//! The packed files that a job writes, and what to do when they exist.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, ErrorKind, Result, Silent, Task, changes};
use trainio_store::{Location, Staged, publish};
use trainio_token_files::packed::{Layout, NemoMetadata, PackedRecord};

use super::plan::JobPlan;
use super::settings::Settings;
use super::{OtherOutputs, PackingOptions, Totals};
use crate::account::is_up_to_date;

/// Where the results go.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Outputs {
    pub train: Location,
    pub valid: Option<Location>,
    pub metadata: Option<Location>,
    pub rejects: Option<Location>,
}

impl Outputs {
    /// Checks the names against the settings.
    pub(super) fn new(
        train: &Location,
        others: &OtherOutputs,
        settings: &Settings,
    ) -> Result<Self> {
        let (layout, valid) = (settings.layout(), others.valid_output.clone());
        if settings.packing.valid_fraction.is_some() != valid.is_some() {
            return Err(Error::usage("`--valid-fraction` and `--valid-output` go together"));
        }
        [train]
            .into_iter()
            .chain(&valid)
            .try_for_each(|it| layout_of(it, Some(layout)).map(drop))?;
        let name = train.file_name();
        let stem = name.rfind('.').and_then(|dot| train.strip_suffix(&name[dot..]));
        let beside = stem
            .filter(|_| layout.style().is_shifted())
            .map(|it| it.with_suffix("_metadata.jsonl"));
        let (metadata, rejects) = (others.metadata.clone().or(beside), others.rejects.clone());
        Ok(Self { train: train.clone(), valid, metadata, rejects })
    }

    /// The packed files, the training one first.
    pub(super) fn packed(&self) -> impl Iterator<Item = &Location> {
        [&self.train].into_iter().chain(&self.valid)
    }

    /// Refuses outputs that are each other, or an input.
    pub(super) fn check_distinct(&self, inputs: &[Location]) -> Result<()> {
        let outputs: Vec<&Location> =
            self.packed().chain(&self.metadata).chain(&self.rejects).collect();
        for (index, output) in outputs.iter().enumerate() {
            if output.file_name().ends_with(".trainio.json") {
                return Err(Error::usage(format!(
                    "`{output}` has the name of trainio's own records"
                )));
            }
            if outputs[..index].iter().any(|other| other.is_same_file(output)) {
                return Err(Error::usage(format!("`{output}` is named for two outputs")));
            }
            if output.try_exists()? && inputs.iter().any(|file| file.is_same_file(output)) {
                return Err(Error::usage(format!("`{output}` is both an input and an output"))
                    .with_hint("write the output outside the input's folder"));
            }
        }
        Ok(())
    }

    /// The totals of this very job, if all of its packed files are there and intact. Its entries
    /// in the metadata file are then brought up to date.
    ///
    /// Fails if any other file is in the way. The caller must hold the claim on the files.
    pub(super) fn finished_totals(&self, plan: &JobPlan) -> Result<Option<Totals>> {
        let mut records = Vec::new();
        for (output, is_valid) in self.packed().zip([false, true]) {
            records.push(
                output.try_exists()?.then(|| own_record(plan, output, is_valid)).transpose()?,
            );
        }
        let records: Option<Vec<PackedRecord>> = records.into_iter().collect();
        let totals = records.and_then(|records| Totals::deserialize(&records[0].report).ok());
        let rejects = totals.as_ref().and_then(|totals| totals.rejects_checksum);
        // Only a new run can list the rejects.
        if !is_up_to_date(self.rejects.as_ref(), rejects, &Silent)? {
            return Ok(None);
        } else if let Some(totals) = &totals {
            publish(self.stage_metadata(plan, totals)?)?;
        }
        Ok(totals)
    }

    /// The metadata file with this job's entries in it, if the job has one.
    pub(super) fn stage_metadata(&self, plan: &JobPlan, totals: &Totals) -> Result<Option<Staged>> {
        let entries =
            [&totals.train].into_iter().chain(&totals.valid).map(|file| file.nemo_metadata.clone());
        let entries: Vec<_> = self.packed().cloned().zip(entries).collect();
        let only_nemo_keys = plan.settings.packing.compat.is_some();
        let stage = |path| NemoMetadata::stage_update(path, &entries, only_nemo_keys);
        self.metadata.as_ref().map(stage).transpose()
    }
}

/// The layout that the options ask for, unless they leave it to the output's extension.
pub(super) fn wanted_layout(task: Task, packing: &PackingOptions) -> Result<Option<Layout>> {
    let own = Layout::of_task(task);
    match packing.format {
        // The batches of every other task are in the style of transformers.
        None | Some(Layout::Hf) if own.is_some() => Ok(own),
        Some(format) if format.task() != task => Err(Error::usage(format!(
            "`--format {format}` is for `--task {}`, and this is `--task {task}`",
            format.task()
        ))
        .with_hint("choose the task, and leave out `--format`")),
        None if packing.unpacked => Ok(Some(Layout::Unpacked)),
        Some(format) if packing.unpacked && own.is_none() && format != Layout::Unpacked => {
            Err(Error::usage(format!("`--format {format}` holds packs"))
                .with_hint("leave out either it or `--unpacked`"))
        }
        format => Ok(format),
    }
}

/// The layout of `output`: the `wanted` one if its extension allows that, or else the extension's.
pub(super) fn layout_of(output: &Location, wanted: Option<Layout>) -> Result<Layout> {
    let extension = output.extension().unwrap_or_default();
    match wanted {
        None => Layout::of_extension(&extension)
            .ok_or_else(|| Error::usage(format!("`{output}` must end in .npy or .parquet"))),
        Some(layout) if layout.extensions().contains(&extension.as_str()) => Ok(layout),
        Some(layout) => Err(Error::usage(format!(
            "`{output}` must end in .{} for the format `{layout}`",
            layout.extensions()[0]
        ))),
    }
}

/// The record of an existing output, which must be the intact result of this job.
fn own_record(plan: &JobPlan, output: &Location, is_valid: bool) -> Result<PackedRecord> {
    let reason = match PackedRecord::of_intact_file(output) {
        Ok(Some(record)) if Some(record.job) == plan.job(is_valid) => return Ok(record),
        Ok(Some(record)) => differences(&record, plan),
        Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Cancelled) => {
            return Err(error);
        }
        Ok(None) | Err(_) => "is damaged or was not written by this version of trainio".to_owned(),
    };
    Err(Error::exists(output, reason))
}

fn differences(record: &PackedRecord, plan: &JobPlan) -> String {
    let recorded = record.options.as_object().cloned().unwrap_or_default();
    let changed = changes(&recorded, &plan.options);
    if plan.input_fingerprints().is_none() {
        "a stream cannot be compared with its input".to_owned()
    } else if record.inputs != json!(plan.inputs) {
        "was made from other input".to_owned()
    } else if record.tokenizer_fingerprint != plan.tokenizer.fingerprint {
        "was made with another tokenizer".to_owned()
    } else if !changed.is_empty() {
        format!("was made with other settings: {}", changed.join("; "))
    } else {
        "holds the other side of the validation split".to_owned()
    }
}
