//! How trainers arrange the folders around a save: which step is the latest, and where the model's
//! config is.

use trainio_core::Result;
use trainio_store::Location;

use crate::folder::Folder;
use crate::formats::deepspeed;
use crate::formats::ranks::number;
use crate::{Checkpoint, Format};

/// DeepSpeed's file with the name of its latest save.
pub(crate) const LATEST_TAG: &str = "latest";
/// The file in which Megatron and verl keep the number of their latest step.
pub(crate) const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// Where Accelerate puts the weights of a model under FSDP: a distributed checkpoint, or one file.
pub(crate) const FSDP_WEIGHTS: [&str; 2] = ["pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"];

/// The step in verl's `global_step_500`, DeepSpeed's `global_step500` or torchtitan's `step-500`.
pub(crate) fn step_of_save(name: &str) -> Option<i64> {
    let starts = ["global_step_", "global_step", "step-"];
    number(starts.iter().find_map(|start| name.strip_prefix(start))?)?.try_into().ok()
}

/// The saves in a run's folder, in the order to try them, each with its step if its name has one.
pub(crate) struct Saves {
    pub names: Vec<(Option<i64>, String)>,
    /// The file that names the latest save.
    pub pointer: Option<&'static str>,
    pub note: Option<String>,
}

impl Saves {
    /// Finds the saves of DeepSpeed, verl or torchtitan. The one that the trainer would resume from
    /// comes first, and then the older ones.
    pub(crate) fn find(folder: &Folder, listed: &[String]) -> Result<Option<Self>> {
        let numbered = listed.iter().map(|name| (step_of_save(name), name.clone()));
        let mut names: Vec<_> = numbered.filter(|(step, _)| step.is_some()).collect();
        names.sort_by(|a, b| b.cmp(a));
        let text = |name: &str| -> Result<Option<String>> {
            if !listed.iter().any(|it| it == name) || !folder.try_has_file(name)? {
                return Ok(None);
            }
            Ok(Some(String::from_utf8_lossy(&folder.file(name)?.head(256)?).trim().into()))
        };
        let is_verl = names.iter().any(|(_, name)| name.starts_with("global_step_"));
        let is_tag = |tag: &String| listed.contains(tag) || step_of_save(tag).is_some();
        let latest = match text(LATEST_TAG)?.filter(is_tag) {
            Some(tag) if tag != LATEST_TAG => Some((LATEST_TAG, tag)),
            _ if is_verl => text(TRACKER)?
                .and_then(|it| number(&it))
                .map(|step| (TRACKER, format!("global_step_{step}"))),
            _ => None,
        };
        let Some((pointer, latest)) = latest else {
            return Ok((!names.is_empty()).then_some(Self { names, pointer: None, note: None }));
        };
        let step = step_of_save(&latest);
        let newer = names.first().filter(|it| step.is_some() && it.0 > step);
        let note =
            newer.map(|it| format!("`{pointer}` names `{latest}`, so `{}` is not used", it.1));
        names.retain(|it| step.is_none() || it.0 < step);
        names.insert(0, (step, latest));
        Ok(Some(Self { names, pointer: Some(pointer), note }))
    }
}

/// The subfolder with the weights, in a step of verl or in an actor that Megatron trains.
pub(crate) fn weights_of_verl(folder: &Folder, listed: &[String]) -> Result<Option<&'static str>> {
    let has = |wanted: &str| listed.iter().any(|name| name == wanted);
    if has("actor")
        && let Some(actor) = folder.try_subfolder("actor")?
    {
        let is_of_verl = |name: &String| name == "huggingface" || name.contains("_world_size_");
        return Ok(actor.list()?.iter().any(is_of_verl).then_some("actor"));
    }
    for name in ["model/dist_ckpt", "dist_ckpt"].into_iter().filter(|_| has("huggingface")) {
        if folder.try_subfolder(name)?.is_some() {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Whether this is a step of verl without its weights. verl deletes the actors of old steps, and
/// leaves the state of the data loader.
pub(crate) fn is_rest_of_verl(folder: &Folder, listed: &[String]) -> bool {
    let is_step = folder.name().rsplit('/').next().and_then(step_of_save).is_some();
    let is_state = |name: &String| {
        is_step && name == "data.pt"
            || ["optim_world_size_", "extra_state_world_size_"]
                .iter()
                .any(|it| name.starts_with(it))
    };
    listed.iter().any(is_state)
}

/// Adds what the folders around a trainer's save tell: its step, and where the model's config is.
pub(crate) fn add_surroundings(checkpoint: &mut Checkpoint, folder: &Folder) -> Result<()> {
    let Folder::Disk(here) = folder else { return Ok(()) };
    let (name, parent) = (here.file_name(), here.parent());
    let step_name =
        if name == "actor" || name == "critic" { parent.file_name() } else { name.clone() };
    checkpoint.named_step = checkpoint.named_step.or(step_of_save(&step_name));

    let is_in_shards =
        matches!(checkpoint.format, Format::DeepSpeed | Format::Fsdp | Format::SafetensorsShards);
    let is_of_accelerate = |file: &Location| {
        [file.file_name(), file.parent().file_name()].iter().any(|it| FSDP_WEIGHTS.contains(&&**it))
    };
    let is_of_accelerate = checkpoint.files.last().is_some_and(is_of_accelerate);
    // Accelerate saves a distributed checkpoint of `{"model": state_dict}`.
    if is_of_accelerate
        && checkpoint.format == Format::Dcp
        && matches!(&checkpoint.root.children()[..], [(key, _)] if key == "model")
    {
        checkpoint.model_key = Some("model");
    }
    if !(is_in_shards || is_of_accelerate) || checkpoint.model_files.is_some() {
        return Ok(());
    }
    // These saves are a folder inside the one that the trainer puts the config in.
    let is_inner = folder.list()?.iter().any(|it| deepspeed::is_file(it))
        || name == FSDP_WEIGHTS[0]
        || name == "sharded";
    let places = [Some(here.join("huggingface")), Some(here.clone()), is_inner.then_some(parent)];
    // A `Trainer` under FSDP saves its tokenizer, but no config.
    let signs = ["config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json"];
    for (sign, place) in signs.iter().flat_map(|it| places.iter().flatten().map(move |at| (it, at)))
    {
        if place.try_is_folder()? && place.join(sign).try_exists()? {
            checkpoint.model_files = Some(place.clone());
            break;
        }
    }
    Ok(())
}
