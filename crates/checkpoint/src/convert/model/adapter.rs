//! Splits the `state_dict()` of a PEFT model into its adapter and its frozen base model.
//!
//! In memory, `q_proj.lora_A.default.weight` has the adapter's name in it, and the frozen weight is
//! `q_proj.base_layer.weight`. PEFT saves the first as `q_proj.lora_A.weight`.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;
use trainio_core::display::names;
use trainio_core::{Error, Result};
use trainio_store::Location;

use super::files::ModelFiles;
use super::recorded::{Recorded, RecordedAdapter};
use super::{ADAPTER_CONFIG, weights};
use crate::tree::Named;
use crate::{Tensor, open, run};

const PREFIX: &str = "base_model.model.";
const BY_PEFT: &str = "load the weights into the PEFT model, and call its `save_pretrained`";
/// PEFT's dicts of parameters or modules, whose keys are the names of adapters.
const HOLDERS: [&str; 9] = [
    "lora_A",
    "lora_B",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
    "ia3_l",
    "modules_to_save",
    "trainable_tokens_delta",
    "trainable_tokens_original",
];

/// A name, cut around the adapter's name in it.
struct Held<'a> {
    module: &'a str,
    holder: &'static str,
    adapter: &'a str,
    /// What follows the adapter's name, such as `.weight`.
    rest: &'a str,
}

impl<'a> Held<'a> {
    fn of(name: &'a str) -> Option<Self> {
        HOLDERS.into_iter().find_map(|holder| {
            let (module, after) = name.split_once(&format!(".{holder}."))?;
            let (adapter, rest) = after.split_at(after.find('.').unwrap_or(after.len()));
            // A saved adapter has no name there.
            (!["weight", "bias"].contains(&adapter)).then_some(Self {
                module,
                holder,
                adapter,
                rest,
            })
        })
    }
}

/// Whether the tensors are a PEFT model's. Beside an adapter's config, PEFT's prefix shows that.
pub(super) fn is_in(tensors: &[(String, Tensor)], has_config: bool) -> bool {
    let is_of_peft =
        |name: &str| Held::of(name).is_some() || has_config && name.starts_with(PREFIX);
    tensors.iter().any(|it| is_of_peft(&it.0)) || is_alone(tensors)
}

/// Whether the tensors are an adapter as PEFT saves it, as they are in a `Trainer`'s FSDP save.
fn is_alone(tensors: &[(String, Tensor)]) -> bool {
    tensors.iter().any(|it| it.0.ends_with(".lora_A.weight") || it.0.ends_with(".ia3_l"))
}

/// The frozen model, under the names that it had before PEFT wrapped it.
pub(super) fn base(tensors: Named<Tensor>) -> Named<Tensor> {
    let is_kept = |part: &&str| !["base_layer", "original_module", "token_adapter"].contains(part);
    let unwrapped =
        tensors.into_iter().filter(|it| Held::of(&it.0).is_none()).map(|(name, tensor)| {
            let parts = name.strip_prefix(PREFIX).unwrap_or(&name).split('.').filter(is_kept);
            (parts.collect::<Vec<_>>().join("."), tensor)
        });
    let mut seen = HashSet::new();
    unwrapped.filter(|it| seen.insert(it.0.clone())).collect()
}

/// The adapter's tensors, under the names that PEFT saves.
pub(super) fn extract(
    tensors: &[(String, Tensor)],
    config: &Value,
    recorded: Option<&RecordedAdapter>,
    notes: &mut Vec<String>,
) -> Result<Named<Tensor>> {
    check_type(config)?;
    if is_alone(tensors) {
        return Ok(tensors.to_vec());
    }
    let is_unknown = |name: &str| name.contains(".lora_") && Held::of(name).is_none();
    if let Some((name, _)) = tensors.iter().find(|it| is_unknown(&it.0)) {
        let message = format!("`{name}` belongs to a variant of LoRA that is not converted");
        return Err(Error::unsupported(message).with_hint(BY_PEFT));
    }
    let active = choose(tensors, recorded, notes)?;
    let adapted: HashSet<_> =
        tensors.iter().filter_map(|it| Some(Held::of(&it.0)?.module)).collect();
    let is_trained_bias = |name: &str| match config["bias"].as_str() {
        Some("all") => name.ends_with(".bias"),
        Some("lora_only") => {
            name.strip_suffix(".base_layer.bias").is_some_and(|it| adapted.contains(it))
        }
        _ => false,
    };
    let (mut saved, mut deltas) = (Vec::new(), HashSet::new());
    for (name, tensor) in tensors {
        let name = match Held::of(name) {
            None if is_trained_bias(name)
                || recorded.is_some_and(|it| it.changed.contains(name)) =>
            {
                name.clone()
            }
            Some(Held { module, holder, adapter, rest }) if adapter == active => match holder {
                "modules_to_save" => format!("{module}{rest}"),
                "lora_magnitude_vector" => format!("{module}.{holder}"),
                "trainable_tokens_original" => continue,
                // A tied head shares the embedding's rows, which PEFT stores once.
                "trainable_tokens_delta" if !deltas.insert(tensor.identity()) => continue,
                _ => format!("{module}.{holder}{rest}"),
            },
            _ => continue,
        };
        let prefix = if name.starts_with(PREFIX) { "" } else { PREFIX };
        saved.push((format!("{prefix}{name}"), tensor.clone()));
    }
    Ok(saved)
}

fn check_type(config: &Value) -> Result<()> {
    match config["peft_type"].as_str() {
        Some("LORA" | "IA3") => {}
        Some(other) => {
            let message = format!(
                "its adapter is of the type `{other}`, and only LoRA and IA3 are converted"
            );
            return Err(Error::unsupported(message).with_hint(BY_PEFT));
        }
        None => {
            let message = format!(
                "it is a PEFT model, and has no `{ADAPTER_CONFIG}` to give the adapter's settings"
            );
            return Err(Error::bad_input(message).with_hint(
                "write that file with `LoraConfig.save_pretrained`, and give it to `--config`",
            ));
        }
    }
    Ok(())
}

/// The name of the adapter to write.
fn choose<'a>(
    tensors: &'a [(String, Tensor)],
    recorded: Option<&'a RecordedAdapter>,
    notes: &mut Vec<String>,
) -> Result<&'a str> {
    let mut all: BTreeSet<_> =
        tensors.iter().filter_map(|it| Some(Held::of(&it.0)?.adapter)).collect();
    let active = match recorded {
        Some(recorded) => recorded.active.iter().map(String::as_str).collect(),
        None if all.contains("default") => vec!["default"],
        None => Vec::from_iter(all.iter().copied()),
    };
    let [only] = active[..] else {
        let message =
            format!("a folder holds one adapter, and the active ones are {}", names(active));
        return Err(Error::unsupported(message).with_hint(BY_PEFT));
    };
    if !all.remove(only) {
        return Err(Error::bad_input(format!("no tensor of the adapter `{only}` is left")));
    } else if !all.is_empty() {
        notes.push(format!(
            "the adapter is `{only}`, and these others are left out: {}",
            names(all)
        ));
    }
    Ok(only)
}

/// The adapter in a step of a run.
pub(crate) struct StepAdapter {
    pub config: Value,
    pub tensors: Named<Tensor>,
    pub notes: Vec<String>,
}

/// Reads a step, or a run's newest whole one. `None` if `folder` is neither, or has no PEFT model.
pub(crate) fn adapter_of_step(folder: &Location) -> Result<Option<StepAdapter>> {
    if !folder.try_is_folder()?
        || folder.join(ADAPTER_CONFIG).try_exists()?
        || !folder.join(run::MANIFEST).try_exists()? && run::step_numbers(folder)?.is_empty()
    {
        return Ok(None);
    }
    let step = open(folder)?;
    let mut notes = step.notes.clone();
    let Some(Recorded { path, files: texts, adapter: Some(adapter) }) =
        Recorded::choose(&step, "", &mut notes)?
    else {
        return Ok(None);
    };
    let mut files = ModelFiles::default();
    files.add_texts(&texts);
    let (config, (tensors, _)) = (files.json(ADAPTER_CONFIG)?, weights::at(&step.root, &path)?);
    let tensors = extract(&tensors, &config, Some(&adapter), &mut notes)?;
    Ok(Some(StepAdapter { config, tensors, notes }))
}
