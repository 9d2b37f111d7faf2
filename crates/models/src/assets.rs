//! A model's files other than its weights: tokenizer, chat template, generation config and
//! processor.
//!
//! An import keeps them, and the original `config.json`, in the tokenizer's folder. NeMo copies
//! that folder into each checkpoint. Bridge and Megatron-LM save only the tokenizer, and record the
//! folder's path.

use serde_json::{Value, json};
use trainio_core::{Error, ErrorKind, Result, Silent};
use trainio_store::{Location, hub};
use trainio_tokenizer::{Files, Tokenizer};

use crate::family::Family;
use crate::files::{SmallFiles, first_folder, if_exists};
use crate::hugging_face::spelling;
use crate::model_source::ModelSource;
use crate::own_code;
use crate::report::Remarks;
use crate::settings::{Object, given, object};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
/// The settings by which a model's images and videos are prepared.
pub(crate) const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_FOLDER: &str = "additional_chat_templates/";
/// The vocabulary files of slow tokenizers. They are copied even if there is a `tokenizer.json`,
/// because other programs, such as GGUF converters, read them.
const SLOW_VOCABULARIES: [&str; 4] = ["tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"];
pub(crate) const TOKEN_IDS: [&str; 3] = ["bos_token_id", "eos_token_id", "pad_token_id"];

/// What a tokenizer that only its own code can load, such as Kimi's, may consist of.
const FILES_OF_OWN_CODE: [&str; 4] =
    ["tiktoken.model", TOKENIZER_CONFIG, "special_tokens_map.json", TEMPLATE];

/// The settings that belong to the model.
fn model_settings() -> impl Iterator<Item = &'static str> {
    [CONFIG, GENERATION_CONFIG, spelling::RECORD].into_iter().chain(PROCESSOR_FILES)
}

/// Whether a file belongs to the model, and so stays when its tokenizer is replaced.
fn is_of_model(name: &str) -> bool {
    model_settings().any(|it| it == name)
        || own_code::is_module(name) && !name.starts_with("tokenization_")
}

/// Adds those of these files that `folder` has.
fn add_found<'a>(
    files: &mut SmallFiles,
    folder: &Location,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    for name in names {
        if let Some(file) = if_exists(folder.join(name))? {
            files.add(name, file.read()?);
        }
    }
    Ok(())
}

/// The files of a tokenizer that has its own code, if `folder` holds one.
fn tokenizer_with_code(folder: &Location) -> Result<Option<SmallFiles>> {
    let mut files = SmallFiles::default();
    add_found(&mut files, folder, FILES_OF_OWN_CODE)?;
    let code = own_code::read(&files.object(TOKENIZER_CONFIG).unwrap_or_default(), folder)?;
    let is_whole = !code.0.is_empty();
    files.0.extend(code.0);
    Ok(is_whole.then_some(files))
}

/// The files of the tokenizer that a Hub name, a folder or a file gives.
fn read_tokenizer(name: &str) -> Result<SmallFiles> {
    let mut folder = first_folder(Location::parse(name))?;
    let read = Files::read(name);
    let is_unknown = read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    if is_unknown && folder.is_none() && hub::Repository::parse(name).is_some() {
        let model = ModelSource::find(&format!("hf://{name}"), &Silent);
        folder = model.and_then(|it| it.fetch_assets(&Silent)).ok();
    }
    let with_code = folder.as_ref().map(tokenizer_with_code).transpose()?.flatten();
    let mut files = match (read, with_code) {
        (Err(_), Some(files)) if is_unknown && files.0.contains_key(FILES_OF_OWN_CODE[0]) => files,
        (read, with_code) => {
            let mut files = with_code.unwrap_or_default();
            files.0.extend(read?.contents);
            files
        }
    };
    files.0.remove(CONFIG);
    folder.iter().try_for_each(|folder| add_found(&mut files, folder, SLOW_VOCABULARIES))?;
    Ok(files)
}

#[derive(Clone, Default)]
pub(crate) struct Assets {
    pub files: SmallFiles,
    pub has_tokenizer: bool,
}

impl Assets {
    /// Reads the tokenizer and the configs in a folder. Any of them may be missing.
    pub(crate) fn in_folder(folder: &Location) -> Result<Self> {
        let mut assets = Self::default();
        if !folder.try_is_folder()? {
            return Ok(assets);
        }
        match assets.use_tokenizer(&folder.spelled()) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        add_found(&mut assets.files, folder, model_settings())?;
        let config = assets.files.object(CONFIG).unwrap_or_default();
        let model_type = given(&config, "model_type").and_then(Value::as_str);
        let Some(family) = model_type.and_then(Family::named) else { return Ok(assets) };
        add_found(&mut assets.files, folder, family.second_vocabulary)?;
        if !family.published_code.is_empty() {
            assets.files.0.extend(own_code::read(&config, folder)?.0);
        }
        Ok(assets)
    }

    /// Replaces the tokenizer and its chat template by those of a Hub name, a folder or a file.
    pub(crate) fn use_tokenizer(&mut self, name: &str) -> Result<()> {
        let files = read_tokenizer(name)?;
        self.files.0.retain(|name, _| is_of_model(name));
        self.files.0.extend(files.0);
        self.has_tokenizer = true;
        Ok(())
    }

    /// Like [`Self::use_tokenizer`], but also updates the special token ids in the configs if the
    /// new tokenizer changes them.
    pub(crate) fn replace_tokenizer(&mut self, name: &str, remarks: &mut Remarks) -> Result<()> {
        let ids =
            |assets: &Self| Self::token_ids(assets.tokenizer(&mut Remarks::default()).as_ref());
        let before = ids(self);
        self.use_tokenizer(name)?;
        for (key, id) in
            ids(self).into_iter().filter(|(key, id)| !id.is_null() && before[key] != *id)
        {
            for file in [CONFIG, GENERATION_CONFIG] {
                let mut config = self.files.object(file).unwrap_or_default();
                let has_it =
                    |old: &Value| *old == id || old.as_array().is_some_and(|it| it.contains(&id));
                if given(&config, &key).is_some_and(|old| !has_it(old)) {
                    remarks.note(format!("`{key}` is now {id}, as in the given tokenizer"));
                    config.insert(key.clone(), id.clone());
                    self.files.add_json(file, config);
                }
            }
        }
        Ok(())
    }

    /// Takes from `other` what is missing here.
    pub(crate) fn fill_from(&mut self, other: &Self) {
        for (name, content) in &other.files.0 {
            if !self.has_tokenizer || is_of_model(name) {
                self.files.0.entry(name.clone()).or_insert_with(|| content.clone());
            }
        }
        self.has_tokenizer |= other.has_tokenizer;
    }

    /// Adds settings to the tokenizer's config.
    pub(crate) fn configure_tokenizer(&mut self, settings: Value) {
        self.edit_tokenizer_config(|config| config.extend(object(settings)));
    }

    pub(crate) fn use_chat_template(&mut self, file: &Location) -> Result<()> {
        let template = file.read_text()?;
        if !self.has_tokenizer {
            return Err(Error::usage("a chat template needs a tokenizer, and the source has none")
                .with_hint("pass `--tokenizer` as well"));
        }
        self.set_chat_template(&template);
        Ok(())
    }

    pub(crate) fn set_chat_template(&mut self, template: &str) {
        self.files.0.retain(|name, _| !name.contains("chat_template"));
        self.edit_tokenizer_config(|config| drop(config.shift_remove("chat_template")));
        self.files.add(TEMPLATE, template);
    }

    /// Rewrites the tokenizer settings that transformers 5 saves and version 4 cannot read. NeMo
    /// runs on version 4.
    pub(crate) fn adapt_to_transformers_4(&mut self) {
        self.edit_tokenizer_config(|config| {
            if config.get("extra_special_tokens").is_some_and(Value::is_array) {
                let tokens = config.shift_remove("extra_special_tokens").unwrap_or_default();
                config.entry("additional_special_tokens").or_insert(tokens);
            }
            if config.get("tokenizer_class").is_some_and(|class| class == "TokenizersBackend") {
                config["tokenizer_class"] = "PreTrainedTokenizerFast".into();
            }
        });
    }

    /// Moves named chat templates into the tokenizer's config, because NeMo cannot copy nested
    /// folders.
    pub(crate) fn inline_named_templates(&mut self) {
        if !self.files.0.keys().any(|name| name.starts_with(TEMPLATE_FOLDER)) {
            return;
        }
        let files = self.files.0.extract_if(.., |name, _| name.ends_with(".jinja"));
        let entry = |(file, content): (String, Vec<u8>)| {
            let name = file.strip_prefix(TEMPLATE_FOLDER).and_then(|it| it.strip_suffix(".jinja"));
            json!({"name": name.unwrap_or("default"), "template": String::from_utf8_lossy(&content)})
        };
        let templates: Value = files.map(entry).collect();
        self.configure_tokenizer(json!({ "chat_template": templates }));
    }

    fn edit_tokenizer_config(&mut self, edit: impl FnOnce(&mut Object)) {
        let old = self.files.object(TOKENIZER_CONFIG).unwrap_or_default();
        let mut new = old.clone();
        edit(&mut new);
        if new != old {
            self.files.add_json(TOKENIZER_CONFIG, new);
        }
    }

    /// Loads the tokenizer. If trainio cannot run it, this adds a note and returns `None`, and its
    /// files are still copied.
    pub(crate) fn tokenizer(&self, remarks: &mut Remarks) -> Option<Tokenizer> {
        let files = Files { name: "the tokenizer".into(), contents: self.files.0.clone() };
        let loaded = self.has_tokenizer.then(|| Tokenizer::from_files(&files))?;
        let note = |error: Error| format!("the tokenizer is copied unchecked: {}", error.message());
        loaded.map_err(|error| remarks.note(note(error))).ok()
    }

    /// The ids of the special tokens, under the keys that configs have for them.
    pub(crate) fn token_ids(tokenizer: Option<&Tokenizer>) -> Object {
        let id = |key: &str| {
            let tokenizer = tokenizer?;
            let variables = tokenizer.template_variables();
            tokenizer.token_id(given(&variables, key.strip_suffix("_id")?)?.as_str()?)
        };
        TOKEN_IDS.into_iter().map(|key| (key.to_owned(), id(key).into())).collect()
    }
}
