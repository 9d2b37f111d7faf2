//! A saved PEFT adapter: its config, its low-rank updates and the full tensors that it replaces.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::Location;
use trainio_store::hub::{ADAPTER_WEIGHTS as WEIGHTS, Repository};

use super::config::Config;
use super::token_ids;
use super::update::{Parts, disagrees};
use crate::Tensor;
use crate::blob::Blob;
use crate::damage::is_damage;
use crate::folder::Folder;
use crate::formats::hugging_face::{self, Companion};
use crate::one_save::retry_if_replaced;
use crate::open::step_in_name;
use crate::tokenizer_files::{TEMPLATES, holds_vocabulary, is_of_tokenizer};

const CONFIG: &str = "adapter_config.json";
const TOKENS: &str = ".token_adapter.trainable_tokens_delta";

pub(crate) struct Peft {
    pub folder: Location,
    pub(super) config: Config,
    /// The factors of the low-rank updates, by module and by the number of wrappers around them.
    pub(super) modules: BTreeMap<(String, usize), Parts>,
    pub(super) replacements: Vec<Replacement>,
    /// The key, the ids and the rows of the trained tokens, by module.
    pub(super) tokens: BTreeMap<String, (String, Vec<u64>, Tensor)>,
    /// Which step of a run it is, and which were passed over.
    pub notes: Vec<String>,
}

/// A parameter that the adapter stores in full, rather than as a low-rank update.
pub(super) struct Replacement {
    pub key: String,
    pub name: String,
    pub tensor: Tensor,
    /// Whether it is a trained copy from `modules_to_save`, which replaces only this parameter.
    /// Otherwise it also replaces the parameters that are tied to this one.
    pub is_copy: bool,
}

impl Peft {
    /// Opens a folder, a file in it, the folder of a run that saved adapters, or `hf://org/name[@revision]`.
    pub(crate) fn open(source: &str, progress: &dyn Progress) -> Result<Self> {
        let mut folder = match Repository::from_uri(source)? {
            Some(model) => model.snapshot(files_to_download, progress)?.folder,
            None => Location::parse(source)?,
        };
        trainio_cache::recover(&folder)?;
        if !folder.try_exists()? {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no adapter at `{folder}`"),
            )
            .with_hint("give the folder that PEFT saved, or hf://org/name"));
        } else if !folder.try_is_folder()?
            && [CONFIG, WEIGHTS[0], WEIGHTS[1]].contains(&&*folder.file_name())
        {
            folder = folder.parent();
        }
        if let Some(step) = crate::convert::adapter_of_step(&folder)? {
            let open = || Self::from_tensors(folder, Config::parse(step.config)?, step.tensors);
            let adapter = open().map_err(|it| it.at(format!("the adapter in `{source}`")))?;
            return Ok(Self { notes: step.notes, ..adapter });
        }
        let mut notes = Vec::new();
        if let Some((step, skipped)) = newest_step(&folder)? {
            notes.extend(skipped.into_iter().chain([format!("the adapter is `{step}`")]));
            folder = step;
        }
        let files = Folder::Disk(folder.clone());
        let mut present = Vec::new();
        for name in WEIGHTS.into_iter().chain([CONFIG]) {
            present.extend(files.try_has_file(name)?.then_some(name));
        }
        let weights = WEIGHTS.into_iter().find(|name| present.contains(name));
        let Some(weights) = weights.filter(|_| present.contains(&CONFIG)) else {
            let lacking = if weights.is_some() { CONFIG } else { WEIGHTS[0] };
            return Err(Error::bad_input(format!(
                "`{source}` is no PEFT adapter: it lacks `{lacking}`"
            ))
            .with_hint(
                "give the folder that PEFT saved; for NeMo's adapters, use `trainio export`",
            ));
        };
        let read = || Ok((files.json(CONFIG)?, hugging_face::read(&files, weights)?.root));
        let ((config, root), _) = retry_if_replaced(read)?;
        let config =
            Config::parse(config).map_err(|it| it.at(format!("`{}`", folder.join(CONFIG))))?;
        let tensors = root.tensors()?;
        let adapter = Self::from_tensors(folder, config, tensors)
            .map_err(|it| it.at(format!("the adapter `{source}`")))?;
        Ok(Self { notes, ..adapter })
    }

    fn from_tensors(
        folder: Location,
        config: Config,
        tensors: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        if tensors.is_empty() {
            return Err(Error::bad_input("it holds no tensor")
                .with_hint("save it again; under ZeRO-3 or FSDP, gather the weights first"));
        }
        let (mut modules, mut replacements) = (BTreeMap::<_, Parts>::new(), Vec::new());
        let (mut tokens, ids) = (BTreeMap::new(), config.trainable_token_indices.as_ref());
        for (key, tensor) in tensors {
            let name = key.strip_prefix("base_model.model.").unwrap_or(&key);
            if let Some(module) = name.strip_suffix(TOKENS) {
                let ignored =
                    || disagrees("trainable_token_indices", format!("PEFT would ignore `{key}`"));
                let ids = ids.and_then(|it| it.of(module)).ok_or_else(ignored)?;
                tokens.insert(module.to_owned(), (key.clone(), ids.clone(), tensor));
                continue;
            } else if let Some((wrapped, at)) = Parts::split(name) {
                let module = wrapped.trim_end_matches(".base_layer");
                let depth = wrapped[module.len()..].matches('.').count();
                let slot =
                    &mut modules.entry((module.replace(".base_layer.", "."), depth)).or_default().0
                        [at];
                if let Some((other, _)) = slot.replace((key.clone(), tensor)) {
                    return Err(Error::bad_input(format!(
                        "`{key}` and `{other}` are the same factor"
                    )));
                }
                continue;
            }
            let is_wrapper = |part: &&str| {
                ["base_layer", "original_module", "modules_to_save", "token_adapter"].contains(part)
            };
            let (wrappers, parts): (Vec<_>, Vec<_>) = name.split('.').partition(is_wrapper);
            let name = parts.join(".");
            let is_copy = match wrappers.first() {
                Some(wrapper) => *wrapper == "modules_to_save",
                None => config.is_saved_whole(&name),
            };
            replacements.push(Replacement { key, name, tensor, is_copy });
        }
        if ids.is_some() && tokens.is_empty() {
            return Err(disagrees("trainable_token_indices", "no tensor holds their rows".into()));
        }
        Ok(Self { folder, config, modules, replacements, tokens, notes: Vec::new() })
    }

    /// The numbers of low-rank updates and of whole tensors.
    pub(crate) fn counts(&self) -> (usize, usize) {
        (self.modules.len(), self.replacements.len() + self.tokens.len())
    }

    /// If a tokenizer was saved with the adapter, uses it instead of the base's and returns a note.
    /// `num_rows` is the embedding's size before and after the merge. The tokenizer must fit it.
    pub(crate) fn adjust_companions(
        &self,
        companions: &mut Vec<Companion>,
        num_rows: Option<(u64, u64)>,
    ) -> Result<Option<String>> {
        let of_base = companions.clone();
        let note = self.replace_tokenizer(companions)?;
        if let Some((before, after)) = num_rows.filter(|it| note.is_some() || it.1 < it.0) {
            token_ids::check_fit((&of_base, before), (companions, after))
                .map_err(|it| it.at(format!("merging `{}`", self.folder)))?;
        }
        Ok(note)
    }

    fn replace_tokenizer(&self, companions: &mut Vec<Companion>) -> Result<Option<String>> {
        // With this file in its folder, transformers would take the result for an adapter.
        companions.retain(|(name, _)| name != CONFIG);
        let (mut listed, mut own) = (self.folder.list()?, Vec::new());
        if self.folder.join(TEMPLATES).try_is_folder()? {
            listed.extend(self.folder.join(TEMPLATES).list()?);
        }
        for file in listed {
            let name = file.path_below(&self.folder);
            if is_of_tokenizer(&name) && !file.try_is_folder()? && !file.is_stream() {
                own.push((name, Blob::open_unheld(&file)?));
            }
        }
        if !own.iter().any(|(name, _)| holds_vocabulary(name)) {
            return Ok(None);
        }
        companions.retain(|(name, _)| !is_of_tokenizer(name));
        companions.extend(own);
        Ok(Some("the tokenizer is the one that was saved with the adapter".into()))
    }
}

/// If `folder` holds the steps of a `Trainer`, the newest whole one, and notes on the others.
fn newest_step(folder: &Location) -> Result<Option<(Location, Vec<String>)>> {
    if !folder.try_is_folder()? || folder.join(CONFIG).try_exists()? {
        return Ok(None);
    }
    let steps = folder.list()?.into_iter();
    let mut steps: Vec<_> =
        steps.filter_map(|it| Some((step_in_name(&it.file_name())?, it))).collect();
    steps.sort_by_key(|it| Reverse(it.0));
    let mut notes = Vec::new();
    for (_, step) in steps {
        match Peft::open(&step.to_string(), &Silent) {
            Ok(_) => return Ok(Some((step, notes))),
            Err(error) if is_unfinished(&step, &error)? => {
                notes.push(format!("passed over `{}`: {}", step.file_name(), error.message()));
            }
            Err(error) => return Err(error),
        }
    }
    match notes.is_empty() {
        true => Ok(None),
        false => {
            Err(Error::bad_input(format!("`{folder}` has no whole adapter: {}", notes.join("; "))))
        }
    }
}

/// Whether a step failed to open because its save was cut short. The `Trainer` writes its state
/// after the adapter, so a step that has the state is never passed over.
fn is_unfinished(step: &Location, error: &Error) -> Result<bool> {
    Ok(is_damage(error) && !step.join("trainer_state.json").try_exists()?)
}

fn files_to_download(mut names: Vec<String>) -> Vec<String> {
    let weights = WEIGHTS.into_iter().find(|it| names.iter().any(|name| name == it));
    names.retain(|name| name == CONFIG || Some(&**name) == weights || is_of_tokenizer(name));
    names
}
