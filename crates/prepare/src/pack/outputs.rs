//! The files that a job writes, and what to do when they exist.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result, changes};
use trainio_corpus::packed::{Format, NemoMetadata, PackedRecord};
use trainio_rows::Input;
use trainio_store::{Location, Staged, publish};

use super::{Options, Plan, Totals};

/// Where the results go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outputs {
    pub(super) train: Location,
    pub(super) valid: Option<Location>,
    pub(super) metadata: Option<Location>,
    pub(super) overwrite: bool,
}

impl Outputs {
    /// The outputs that `options` name, and the format that they have.
    pub(super) fn new(options: &Options) -> Result<(Self, Format)> {
        let train = Location::parse(&options.output)?;
        let format = format_of(&train, options.format)?;
        if options.valid_fraction.is_some() != options.valid_output.is_some() {
            return Err(Error::usage("--valid-fraction and --valid-output go together"));
        }
        if let Some(valid) = &options.valid_output {
            format_of(valid, Some(format))?;
        }
        let beside_output = (format != Format::Hf).then(|| {
            let stem =
                options.output.rsplit_once('.').map_or(options.output.as_str(), |(stem, _)| stem);
            Location::parse(&format!("{stem}_metadata.jsonl"))
        });
        let outputs = Self {
            train,
            valid: options.valid_output.clone(),
            metadata: options.metadata.clone().map(Ok).or(beside_output).transpose()?,
            overwrite: options.overwrite,
        };
        Ok((outputs, format))
    }

    /// The packed files, the training one first.
    pub(super) fn packed(&self) -> impl Iterator<Item = &Location> {
        [&self.train].into_iter().chain(&self.valid)
    }

    /// Refuses outputs that are each other, or an input.
    pub(super) fn check_distinct(&self, input: &Input) -> Result<()> {
        let outputs: Vec<&Location> = self.packed().chain(&self.metadata).collect();
        for (index, output) in outputs.iter().enumerate() {
            if output.file_name().ends_with(".trainio.json") {
                return Err(Error::usage(format!(
                    "`{output}` has the name of trainio's own records"
                )));
            }
            if outputs[..index].iter().any(|other| other.is_same_file(output)) {
                return Err(Error::usage(format!("`{output}` is named for two outputs")));
            }
            if output.try_exists()?
                && input.files().iter().any(|file| file.location.is_same_file(output))
            {
                return Err(Error::usage(format!("`{output}` is both an input and an output"))
                    .with_hint("write the output outside the input's folder"));
            }
        }
        Ok(())
    }
}

fn format_of(output: &Location, wanted: Option<Format>) -> Result<Format> {
    match (output.extension().as_deref(), wanted) {
        (Some("npy"), None | Some(Format::Nemo)) => Ok(Format::Nemo),
        (Some("parquet" | "pq"), None) => Ok(Format::Hf),
        (Some("parquet" | "pq"), Some(format @ (Format::Hf | Format::Bridge))) => Ok(format),
        (_, None) => Err(Error::usage(format!("`{output}` must end in .npy or .parquet"))),
        (_, Some(format)) => {
            let extension = if format == Format::Nemo { ".npy" } else { ".parquet" };
            Err(Error::usage(format!(
                "`{output}` must end in {extension} for the format `{format}`"
            )))
        }
    }
}

/// The sole right to write a job's packed files. Other jobs for the same files wait for it.
pub struct Claim {
    pub(super) train: Staged,
    pub(super) valid: Option<Staged>,
}

impl Claim {
    /// Takes the outputs of `plan`.
    pub fn new(plan: &Plan, progress: &dyn Progress) -> Result<Self> {
        let stage = |output| {
            let mut file = Staged::create_with_progress(output, progress)?;
            file.take_mode_of(&plan.outputs.train)?;
            if plan.outputs.overwrite {
                file.overwrite();
            }
            Ok::<_, Error>(file)
        };
        let train = stage(&plan.outputs.train)?;
        Ok(Self { train, valid: plan.outputs.valid.as_ref().map(stage).transpose()? })
    }

    /// The totals of this very job, if all of its packed files are there and intact. Its entries
    /// in the metadata file are then brought up to date.
    ///
    /// Fails if a file is in the way: one that is neither this job's nor allowed to be replaced.
    pub fn finished_totals(&self, plan: &Plan) -> Result<Option<Totals>> {
        if plan.outputs.overwrite {
            return Ok(None);
        }
        let mut records = Vec::new();
        for (output, is_valid) in plan.outputs.packed().zip([false, true]) {
            records.push(
                output.try_exists()?.then(|| own_record(plan, output, is_valid)).transpose()?,
            );
        }
        let records: Option<Vec<PackedRecord>> = records.into_iter().collect();
        let totals = records.and_then(|records| Totals::deserialize(&records[0].report).ok());
        if let Some(totals) = &totals {
            publish(plan.stage_metadata(totals)?)?;
        }
        Ok(totals)
    }
}

impl Plan {
    /// The metadata file with this job's entries in it, if the job has one.
    pub(super) fn stage_metadata(&self, totals: &Totals) -> Result<Option<Staged>> {
        let entries =
            [&totals.train].into_iter().chain(&totals.valid).map(|file| file.nemo_metadata.clone());
        let entries: Vec<_> = self.outputs.packed().cloned().zip(entries).collect();
        let stage =
            |path| NemoMetadata::stage_update(path, &entries, self.settings.compat.is_some());
        self.outputs.metadata.as_ref().map(stage).transpose()
    }
}

/// The record of an existing output, which must be the intact result of this job.
fn own_record(plan: &Plan, output: &Location, is_valid: bool) -> Result<PackedRecord> {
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

fn differences(record: &PackedRecord, plan: &Plan) -> String {
    let recorded = record.options.as_object().cloned().unwrap_or_default();
    let changed = changes(&recorded, &plan.recorded_options());
    if plan.input_fingerprints.is_none() {
        "a stream cannot be compared with its input".to_owned()
    } else if record.inputs != plan.recorded_inputs() {
        "was made from other input".to_owned()
    } else if record.tokenizer_fingerprint != plan.tokenizer_fingerprint {
        "was made with another tokenizer".to_owned()
    } else if !changed.is_empty() {
        format!("was made with other settings: {}", changed.join("; "))
    } else {
        "holds the other side of the validation split".to_owned()
    }
}
