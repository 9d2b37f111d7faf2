//! The file names that decide what a program loads from a model's folder.
//!
//! Files that trainio did not write stay in a result's folder. Most do no harm there, but a few
//! would make transformers, Megatron or trainio load something other than the result.

use std::collections::BTreeSet;

use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::files::{if_present, names_in, within};
use crate::inspect::{Condition, Recorded};
use crate::record::{Record, file_of};

const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// Megatron-Bridge reads the latest step from this file in preference to the tracker file.
const TRAIN_STATE: &str = "latest_train_state.pt";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const DCP_INDEX: &str = ".metadata";
const NEMO_INDEX: &str = "weights/.metadata";
const CONFIG: &str = "config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// In transformers, these files override a tokenizer's config or vocabulary.
const TOKENIZER_OVERRIDES: [&str; 5] = [
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The files from which loaders start to read a whole model, in order of precedence.
const ENTRY_POINTS: [&str; 8] = [
    DCP_INDEX,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    TRAIN_STATE,
    TRACKER,
    NEMO_INDEX,
];

/// A kind of weights. Different kinds can share a folder, but two sets of the same kind cannot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weights {
    Model,
    Adapter,
    Diffusion,
}

impl Weights {
    /// The kind that a file of this name belongs to. A variant such as `model.fp16.safetensors` has
    /// none, because it is loaded only on request.
    fn of(name: &str) -> Option<Self> {
        let is_dcp_index = name == DCP_INDEX || name.starts_with("__") && name.ends_with(DCP_INDEX);
        if is_dcp_index || name.ends_with(".distcp") || [TRACKER, TRAIN_STATE].contains(&name) {
            return Some(Self::Model);
        }
        let name = name.strip_suffix(".index.json").unwrap_or(name);
        let stem = name.strip_suffix(".safetensors").or(name.strip_suffix(".bin"))?;
        let stem = match stem.split_once('-') {
            Some((stem, numbers)) if numbers.contains("-of-") => {
                stem.trim_end_matches(".safetensors")
            }
            _ => stem,
        };
        match stem {
            "model" | "pytorch_model" => Some(Self::Model),
            "adapter_model" => Some(Self::Adapter),
            "diffusion_pytorch_model" => Some(Self::Diffusion),
            _ => None,
        }
    }
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// Whether this is a config, a tokenizer or another file that goes with weights in the top folder.
pub(crate) fn is_companion(name: &str) -> bool {
    let (folder, file) = split(name);
    let is_of_weights = Weights::of(file).is_some() || file == ADAPTER_CONFIG;
    !is_of_weights && ["", "additional_chat_templates"].contains(&folder)
}

/// Sorts `names` into the order in which to publish them. Index and tracker files come last, so
/// that a loader finds them only after the files that they refer to.
pub(crate) fn in_publish_order<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| match split(name).1 {
        TRACKER | TRAIN_STATE => 4,
        "metadata.json" => 3,
        file if file == DCP_INDEX || file.ends_with(".index.json") => 2,
        file => u8::from(Weights::of(file).is_some()),
    });
    names
}

/// The weight files in `result` that a loader would mix with the files in `written`, or would load
/// instead of them.
pub(crate) fn conflicting_weights(
    result: &Location,
    written: &BTreeSet<&str>,
    is_in_place: bool,
) -> Result<Vec<String>> {
    let kind_of = |name| Some((split(name).0, Weights::of(split(name).1)?));
    let mut kinds: BTreeSet<_> = written.iter().copied().filter_map(kind_of).collect();
    kinds.extend(written.contains(NEMO_INDEX).then_some(("", Weights::Model)));
    let mut conflicts = Vec::new();
    for (folder, kind) in kinds {
        let writes = |name: &str| written.contains(&*within(folder, name));
        let is_rival = |name: &String| match name.as_str() {
            name if writes(name) => false,
            // `from_pretrained` applies an adapter that lies beside a model.
            ADAPTER_CONFIG => kind == Weights::Model && !is_in_place,
            // These files hold the metadata of a distributed checkpoint that Megatron or a trainio
            // run has saved.
            "common.pt" | "metadata.json" | "trainio.json" => writes(DCP_INDEX),
            name => Weights::of(name) == Some(kind),
        };
        let present = names_in(&file_of(result, folder))?;
        conflicts.extend(present.into_iter().filter(is_rival).map(|name| within(folder, &name)));
    }
    Ok(conflicts)
}

/// The config files left in `result` that loaders would apply to the model or tokenizer in
/// `written`.
pub(crate) fn leftover_settings(
    result: &Location,
    written: &BTreeSet<&str>,
    is_in_place: bool,
) -> Result<Vec<String>> {
    let present = names_in(result)?;
    let replaces_model =
        !is_in_place && written.contains(CONFIG) && present.iter().any(|it| it == CONFIG);
    let has_effect = |name: &str| match name {
        "generation_config.json" => replaces_model,
        name => written.contains(TOKENIZER_CONFIG) && TOKENIZER_OVERRIDES.contains(&name),
    };
    Ok(present.into_iter().filter(|it| has_effect(it) && !written.contains(&**it)).collect())
}

/// A file that was added to a result, and that loaders prefer to the result's own.
pub(crate) fn loaded_instead(result: &Location, record: &Record) -> Result<Option<Location>> {
    let is_ours = |name: &&str| record.files.contains_key(*name);
    let Some(position) = ENTRY_POINTS.iter().position(is_ours) else { return Ok(None) };
    let is_for_transformers = ENTRY_POINTS[position].contains("model");
    let preferred = ENTRY_POINTS[..position].iter().copied();
    let mut preferred = preferred.chain(is_for_transformers.then_some(ADAPTER_CONFIG));
    let present = names_in(result)?;
    let added = preferred.find(|name| !is_ours(name) && present.iter().any(|it| it == name));
    Ok(added.map(|name| result.join(name)))
}

/// Returns the error to report if Megatron has saved a step in `result` and would resume from it.
pub(crate) fn refusal_if_training_run(
    result: &Location,
    recorded: Option<&Recorded<'_>>,
) -> Result<Option<Error>> {
    if !result.try_is_folder()? {
        return Ok(None);
    }
    let (present, ours) = (names_in(result)?, recorded.map(|it| it.record.folders()));
    let has = |name: &str| present.iter().any(|it| it == name);
    let number = |name: &str| name.strip_prefix("iter_")?.parse::<u64>().ok().filter(|&it| it > 0);
    let foreign = present.iter().filter(|it| !ours.iter().any(|ours| ours.contains(it.as_str())));
    let steps: BTreeSet<_> = foreign.filter_map(|name| Some((number(name)?, name))).collect();
    let Some(newest) = steps.last() else { return Ok(None) };

    let tracker = has(TRACKER).then(|| if_present(result.join(TRACKER).read())).transpose()?;
    let tracked = tracker.flatten().and_then(|it| str::from_utf8(&it).ok()?.trim().parse().ok());
    let is_our_state = || match recorded {
        Some(it) => Ok(!matches!(it.condition(TRAIN_STATE)?, Condition::Changed(_))),
        None => Ok::<_, Error>(false),
    };
    let (pointer, (_, step)) = match steps.iter().find(|(number, _)| Some(*number) == tracked) {
        Some(step) => (TRACKER, step),
        None if has(TRAIN_STATE) && !is_our_state()? => (TRAIN_STATE, newest),
        None => return Ok(None),
    };
    let message = format!(
        "`{result}` holds a training run: `{step}` was saved there, and `{pointer}` resumes from it"
    );
    Ok(Some(Error::new(ErrorKind::Exists, message).with_hint(
        "nothing was changed; move that folder to a place of its own and give it to Megatron as \
         --load and --save, or choose another output. Give an imported folder only as \
         --pretrained-checkpoint, and the import can be repeated at every start",
    )))
}
