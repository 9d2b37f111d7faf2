//! One input of an average: opened, and then transformed as a conversion would transform it.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use super::{megatron, training_state};
use crate::convert::model::saved_configs;
use crate::convert::{ConvertOptions, Job};
use crate::dequantize::refuse_quantised;
use crate::formats::hugging_face;
use crate::tree::split_leaves;
use crate::{Checkpoint, Quantisation, open, open_torch_dist};

/// A checkpoint, and the training state that has been left out of it.
pub(super) struct Opened {
    pub location: Location,
    pub checkpoint: Checkpoint,
    pub left_out: BTreeSet<String>,
}

impl Opened {
    pub(super) fn new(location: &Location) -> Result<Self> {
        let mut left_out = BTreeSet::new();
        let checkpoint = match megatron::weights_in(location)? {
            // The chunks of Megatron's distributed optimizer need not cover their tensors.
            Some(weights) => open_torch_dist(&weights, &mut |key| {
                let prefix = training_state::prefix_of(key);
                left_out.extend(prefix.map(String::from));
                prefix.is_none()
            })?,
            None => open(location)?,
        };
        Ok(Self { location: location.clone(), checkpoint, left_out })
    }
}

pub(super) struct Input {
    pub opened: Opened,
    pub weight: f64,
    /// The config that was saved with it, or null.
    pub config: Value,
    /// All that describes the model: its config, its adapter's, or Megatron's settings.
    pub settings: [Map<String, Value>; 3],
    pub megatron: Option<megatron::Step>,
    pub is_quantised: bool,
}

impl Input {
    pub(super) fn new(opened: Opened, weight: f64, options: &ConvertOptions) -> Result<Self> {
        let place = format!("`{}`", opened.location);
        Self::examine(opened, weight, options).map_err(|error| error.at(place))
    }

    fn examine(mut opened: Opened, weight: f64, options: &ConvertOptions) -> Result<Self> {
        if options.leaves_names() {
            opened.checkpoint = opened.checkpoint.into_model()?;
        }
        let checkpoint = &opened.checkpoint;
        let megatron = megatron::Step::of(checkpoint)?;
        let (config, adapter) = saved_configs(checkpoint, options)?;
        let of_megatron = megatron.as_ref().map(|it| it.settings(&checkpoint.root)).transpose()?;
        let settings =
            [significant(&config), significant(&adapter), of_megatron.unwrap_or_default()];
        let beside = if config.is_null() {
            &hugging_face::config(checkpoint).unwrap_or_default()
        } else {
            &config
        };
        let is_quantised = checkpoint.model_files.is_none() && Quantisation::of(beside)?.is_some();
        if is_quantised && !options.dequantize {
            return Err(Error::bad_input("it is quantised, and codes cannot be averaged")
                .with_hint("pass `--dequantize` to average the values that they stand for"));
        }
        Ok(Self { opened, weight, config, settings, megatron, is_quantised })
    }

    /// The conversion of this input alone, without its training state.
    pub(super) fn job<'a>(
        &mut self,
        output: &'a Location,
        options: &ConvertOptions,
        progress: &dyn Progress,
    ) -> Result<Job<'a>> {
        let Opened { location, checkpoint, left_out } = &mut self.opened;
        let options = ConvertOptions { dequantize: self.is_quantised, ..options.clone() };
        let mut job =
            Job::of((location, &|| Ok(checkpoint.clone())), None, output, &options, progress)?;
        training_state::remove(&mut job.root, "", left_out);
        left_out.extend(job.unused.iter().cloned());
        job.tensors = split_leaves(&job.root).0;
        let weights = job.tensors.iter().filter(|it| !it.0.contains("_extra_state"));
        refuse_quantised(&weights.cloned().collect::<Vec<_>>())
            .map_err(|error| error.at(format!("`{location}`")))?;
        Ok(job)
    }

    /// The folder that holds its config and tokenizer.
    pub(super) fn model_files(&self) -> Option<Location> {
        let Checkpoint { model_files, model_entry, .. } = &self.opened.checkpoint;
        let folder = model_files.clone().or(model_entry.as_ref().map(Location::parent));
        folder.filter(|_| !self.config.is_null() && !self.is_quantised)
    }

    /// Says in `error` which two inputs differ.
    pub(super) fn against(&self, other: &Self, error: Error) -> Error {
        error.at(format!(
            "cannot average `{}` and `{}`",
            self.opened.location, other.opened.location
        ))
    }
}

/// A config without nulls, and without the keys that only record how it was saved or loaded.
fn significant(config: &Value) -> Map<String, Value> {
    const IDLE: [&str; 11] = [
        "auto_mapping",
        "base_model_name_or_path",
        "dtype",
        "gradient_checkpointing",
        "inference_mode",
        "peft_version",
        "quantization_config",
        "revision",
        "torch_dtype",
        "transformers_version",
        "use_cache",
    ];
    /// PEFT writes these in another order in each process.
    const SETS: [&str; 6] = [
        "exclude_modules",
        "modules_to_save",
        "modules_to_tie",
        "target_modules",
        "target_modules_to_tie",
        "target_parameters",
    ];
    let counts = |(key, value): &(&String, &Value)| {
        !value.is_null() && !key.starts_with('_') && !IDLE.contains(&key.as_str())
    };
    let entry = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::Object(_) => significant(value).into(),
            Value::Array(items) if SETS.contains(&key.as_str()) => {
                let sorted: BTreeSet<_> = items.iter().map(Value::to_string).collect();
                sorted.into_iter().collect()
            }
            // `10000` and `10000.0` are one setting.
            _ if let Some(it) =
                value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15) =>
            {
                (it as i64).into()
            }
            other => other.clone(),
        };
        (key.clone(), value)
    };
    config.as_object().into_iter().flatten().filter(counts).map(entry).collect()
}
