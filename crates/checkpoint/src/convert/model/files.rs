//! Gathers the files that go with a model's weights: its config, its tokenizer and its own code.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::Location;
use trainio_store::hub::Repository;

use super::{ADAPTER_CONFIG, CONFIG};
use crate::blob::Blob;
use crate::formats::hugging_face::Companion;
use crate::tokenizer_files::{TEMPLATES, holds_vocabulary, is_of_tokenizer};
use crate::{Checkpoint, json};

pub(super) const GENERATION_CONFIG: &str = "generation_config.json";

/// Files by their names in the output.
#[derive(Default)]
pub(super) struct ModelFiles(BTreeMap<String, Blob>);

impl ModelFiles {
    /// The files that were saved with the weights.
    pub(super) fn beside(source: &Checkpoint) -> Result<Self> {
        let of_entry = || source.model_entry.as_ref().map(Location::parent);
        let Some(folder) = source.model_files.clone().or_else(of_entry) else {
            return Ok(Self::default());
        };
        let mut files = Self::in_folder(&folder)?;
        // verl keeps the config of a LoRA next to its `huggingface` folder.
        let of_verl = folder.parent().join("lora_adapter").join(ADAPTER_CONFIG);
        if folder.file_name() == "huggingface" && of_verl.try_exists()? {
            files.put(ADAPTER_CONFIG, Blob::open_unheld(&of_verl)?);
        }
        Ok(files)
    }

    fn in_folder(folder: &Location) -> Result<Self> {
        let (mut files, mut listed) = (Self::default(), folder.list()?);
        if folder.join(TEMPLATES).try_is_folder()? {
            listed.extend(folder.join(TEMPLATES).list()?);
        }
        for file in listed {
            let name = file.path_below(folder);
            if is_wanted(&name) && !file.try_is_folder()? && !file.is_stream() {
                files.put(&name, Blob::open_unheld(&file)?);
            }
        }
        let mut has_own_code = false;
        for name in files.0.keys().filter(|it| it.ends_with("config.json")) {
            has_own_code |= files.json(name)?.get("auto_map").is_some();
        }
        files.0.retain(|name, _| has_own_code || !name.ends_with(".py"));
        Ok(files)
    }

    /// Reads a folder, a config file, or a model on the Hub.
    fn named(name: &str, progress: &dyn Progress) -> Result<Self> {
        let repository = match Repository::from_uri(name)? {
            Some(repository) => repository,
            None => {
                let place = Location::parse(name)?;
                trainio_cache::recover(&place)?;
                if place.try_is_folder()? {
                    return Self::in_folder(&place);
                } else if place.try_exists()? {
                    let blob = Blob::open_unheld(&place)?;
                    let is_adapter = json::read(&blob)?.get("peft_type").is_some();
                    let name = if is_adapter { ADAPTER_CONFIG } else { CONFIG };
                    return Ok(Self([(name.into(), blob)].into()));
                }
                let is_path = name.contains(':') || name.ends_with(".json");
                Repository::parse(name).filter(|_| !is_path).ok_or_else(|| {
                    Error::new(ErrorKind::NotFound, format!("`{place}` does not exist")).with_hint(
                        "give a model's folder, its `config.json`, or its name on the Hub",
                    )
                })?
            }
        };
        let choose = |all: Vec<String>| all.into_iter().filter(|it| is_wanted(it)).collect();
        Self::in_folder(&repository.snapshot(choose, progress)?.folder)
    }

    pub(super) fn add_texts(&mut self, texts: &BTreeMap<String, String>) {
        for (name, text) in texts.iter().filter(|it| is_wanted(it.0) && !it.0.contains('/')) {
            self.put(name, Blob::memory(text.clone().into()).named(&format!("the step's {name}")));
        }
    }

    /// Adds the files of `--config`, and returns notes. Its config replaces the save's. Of the other
    /// files the save's own stay, because training may have added tokens or a chat template.
    pub(super) fn add_given(&mut self, name: &str, progress: &dyn Progress) -> Result<Vec<String>> {
        let mut given = Self::named(name, progress).map_err(|it| it.at("`--config`"))?;
        let mut notes = Vec::new();
        if self.has_tokenizer() && given.has_tokenizer() {
            given.0.retain(|name, _| !is_of_tokenizer(name));
            notes.push("the tokenizer is the one that was saved with the weights".into());
        }
        if self.has(CONFIG) && given.has(CONFIG) {
            let changed = changed_settings(&self.json(CONFIG)?, &given.json(CONFIG)?);
            if !changed.is_empty() {
                notes.push(format!(
                    "`--config` differs from the saved config in {}",
                    names(changed)
                ));
            }
        }
        given.0.retain(|name, _| [CONFIG, ADAPTER_CONFIG].contains(&&**name) || !self.has(name));
        self.0.extend(given.0);
        Ok(notes)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn has_tokenizer(&self) -> bool {
        self.0.keys().any(|it| holds_vocabulary(it))
    }

    /// The content of a config, or null if there is none.
    pub(super) fn json(&self, name: &str) -> Result<Value> {
        let Some(blob) = self.0.get(name) else { return Ok(Value::Null) };
        let value = json::read(blob)?;
        if !value.is_object() || name == CONFIG && !value["model_type"].is_string() {
            return Err(Error::bad_input(format!(
                "`{}` is not a config of transformers",
                blob.name
            ))
            .with_hint("a model's `config.json` is a JSON object with a `model_type`"));
        }
        Ok(value)
    }

    /// Like [`ModelFiles::json`], but the config need not be one of transformers.
    pub(super) fn any_json(&self, name: &str) -> Result<Value> {
        self.0.get(name).map_or(Ok(Value::Null), json::read)
    }

    /// Where a file came from, for a message.
    pub(super) fn origin_of(&self, name: &str) -> String {
        format!("`{}`", self.0.get(name).map_or(name, |blob| &blob.name))
    }

    pub(super) fn put(&mut self, name: &str, blob: Blob) {
        self.0.insert(name.into(), blob);
    }

    pub(super) fn into_companions(self, except: &[&str]) -> Vec<Companion> {
        self.0.into_iter().filter(|(name, _)| !except.contains(&name.as_str())).collect()
    }
}

/// The settings that both configs have, with different values.
fn changed_settings(old: &Value, new: &Value) -> BTreeSet<String> {
    const IDLE: [&str; 5] =
        ["transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"];
    let settings =
        old.as_object().into_iter().flatten().filter(|it| !IDLE.contains(&it.0.as_str()));
    let changed = settings.filter(|(key, value)| new.get(key).is_some_and(|it| it != *value));
    changed.map(|(key, _)| key.clone()).collect()
}

/// Whether a loader reads this file. A trainer's own files, such as `trainer_state.json`, stay behind.
fn is_wanted(name: &str) -> bool {
    match name.split_once('/') {
        Some((folder, file)) => folder == TEMPLATES && file.ends_with(".jinja"),
        None => {
            [CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG].contains(&name)
                || name.ends_with("processor_config.json")
                || name.ends_with(".py") && !name.starts_with("zero_to_")
                || is_of_tokenizer(name)
        }
    }
}
