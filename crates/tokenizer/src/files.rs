//! Finds a tokenizer's files on the Hub, in a folder or beside one file, and reads them.

use std::collections::BTreeMap;
use std::io::Write;

use memchr::memmem;
use serde_json::{Map, Value};
use trainio_core::{Error, ErrorKind, Result, display, text};
use trainio_store::{Hasher, Location, Staged, cache_area, cache_folder, hub, publish};

pub(crate) const TOKENIZER_JSON: &str = "tokenizer.json";
pub(crate) const VOCAB_JSON: &str = "vocab.json";
pub(crate) const MERGES: &str = "merges.txt";
pub(crate) const VOCAB_TXT: &str = "vocab.txt";
pub(crate) const TEKKEN: &str = "tekken.json";
pub(crate) const MODEL: &str = "tokenizer.model";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const MODEL_CONFIG: &str = "config.json";
pub(crate) const TEMPLATE_JSON: &str = "chat_template.json";
const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// The files that can hold a vocabulary, best first.
const VOCABULARIES: [&[&str]; 7] = [
    &[TOKENIZER_JSON],
    &[VOCAB_JSON, MERGES],
    &[VOCAB_TXT],
    &[TEKKEN],
    &[MODEL],
    &["spiece.model"],
    &["sentencepiece.bpe.model"],
];
const SETTINGS: [&str; 5] = [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MODEL_CONFIG, TEMPLATE_JSON];
/// Far above any tokenizer, and far below the weights that someone may name by mistake.
const MAX_FILE_BYTES: u64 = 512 << 20;

/// The content of a tokenizer's files: all that another process needs to load the same tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    /// What reports call the tokenizer.
    pub name: String,
    /// Each file under its usual name, such as `tokenizer.json`.
    pub contents: BTreeMap<String, Vec<u8>>,
}

impl Files {
    /// Reads the files of a Hub model, of a folder, or of one file. A local path takes precedence
    /// over a Hub name.
    pub fn read(spec: &str) -> Result<Self> {
        let mut files = Self { name: display::redacted(spec).into_owned(), ..Self::default() };
        match local(spec)? {
            Some(folder) if folder.try_is_folder()? => files.add_folder(&folder)?,
            Some(file) => files.add_single(&file)?,
            None => files.add_folder(&fetch(spec)?)?,
        }
        Ok(files)
    }

    /// Reads the settings and chat templates of a Hub model or a folder, but no vocabulary.
    pub(crate) fn read_settings(spec: &str) -> Result<Self> {
        let mut files = Self { name: display::redacted(spec).into_owned(), ..Self::default() };
        let folder = local(spec)?.map_or_else(|| fetch(spec), Ok)?;
        files.add_all(&folder, list(&folder)?.into_iter().filter(|it| is_setting(it)).collect())?;
        Ok(files)
    }

    /// Writes the files to a folder in trainio's cache that is named after their content.
    pub fn save_to_cache(&self) -> Result<Location> {
        let mut hasher = Hasher::new();
        let names = choose(self.contents.keys().cloned().collect());
        for name in &names {
            let content = &self.contents[name];
            hasher.update(format!("{name}\0{}\0", content.len()).as_bytes());
            hasher.update(content);
        }
        let folder = cache_folder()?
            .absolute()?
            .join(cache_area::TOKENIZERS)
            .join(hasher.finish().to_string());
        for name in names {
            let (file, content) = (folder.join(&name), &self.contents[&name]);
            if !file.read().is_ok_and(|found| found == *content) {
                let mut staged = Staged::create(&file)?;
                staged.write_all(content).map_err(|cause| Error::io("write", &file, cause))?;
                publish([staged])?;
            }
        }
        Ok(folder)
    }

    /// The files at `locations`, each under the usual name that comes with it.
    pub(crate) fn of(locations: &[(&str, &Location)]) -> Result<Self> {
        let mut files = Self { name: locations[0].1.to_string(), ..Self::default() };
        for (name, location) in locations {
            files.contents.insert((*name).to_owned(), read(location)?);
        }
        Ok(files)
    }

    fn add_folder(&mut self, folder: &Location) -> Result<()> {
        let names = list(folder)?;
        let chosen = choose(names.clone());
        if vocabulary_among(&chosen).is_none() {
            let found = display::names(&names);
            let message = format!("`{}` holds no tokenizer; its files: {found}", self.name);
            return Err(Error::new(ErrorKind::NotFound, message).with_hint(
                "name a folder with `tokenizer.json`, `vocab.json` and `merges.txt`, `vocab.txt`, \
                 `tekken.json` or `tokenizer.model`, or name the tokenizer's file itself",
            ));
        }
        self.add_all(folder, chosen)
    }

    fn add_all(&mut self, folder: &Location, names: Vec<String>) -> Result<()> {
        for name in names {
            let usual = if name.ends_with(".model") { MODEL } else { &name };
            self.contents.insert(usual.to_owned(), read(&folder.join(&name))?);
        }
        Ok(())
    }

    /// Adds the one file that the user named. If it has a name that transformers reads, such as
    /// `tokenizer.json`, the settings in its folder are added too. A SentencePiece or tiktoken file
    /// is read alone, as its own library reads it.
    fn add_single(&mut self, file: &Location) -> Result<()> {
        let (name, folder) = (file.file_name(), file.parent());
        if [CONFIG, MODEL_CONFIG].contains(&name.as_str()) {
            return self.add_folder(&folder);
        }
        let content = read(file)?;
        let merges = match name.strip_suffix(VOCAB_JSON) {
            Some(prefix) => Some(format!("{prefix}{MERGES}")),
            None => (name == "encoder.json").then(|| "vocab.bpe".to_owned()),
        };
        let first = text::without_bom(&content).trim_ascii_start().first();
        let usual = match (first, file.extension().as_deref(), merges) {
            _ if name == TEKKEN || (first == Some(&b'{') && is_tekken(&content)) => TEKKEN,
            (Some(b'{'), _, Some(merges)) => {
                self.contents.insert(MERGES.to_owned(), read(&folder.join(merges))?);
                VOCAB_JSON
            }
            (_, Some("txt"), _) => VOCAB_TXT,
            (Some(b'{'), ..) => TOKENIZER_JSON,
            _ if name == TOKENIZER_JSON => TOKENIZER_JSON,
            _ => MODEL,
        };
        self.contents.insert(usual.to_owned(), content);
        if name == usual && usual != MODEL {
            self.add_all(
                &folder,
                list(&folder)?.into_iter().filter(|it| is_setting(it)).collect(),
            )?;
        }
        Ok(())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.contents.contains_key(name)
    }

    pub(crate) fn bytes(&self, name: &str) -> Result<&[u8]> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no `{name}`"));
        self.contents.get(name).map(Vec::as_slice).ok_or_else(missing)
    }

    pub(crate) fn text(&self, name: &str) -> Result<&str> {
        text::read_text(name, self.bytes(name)?)
    }

    /// The JSON object in a file, or an empty one if there is no such file.
    pub(crate) fn object(&self, name: &str) -> Result<Map<String, Value>> {
        if !self.has(name) {
            return Ok(Map::new());
        }
        let not_an_object =
            |cause: &str| damaged(format!("`{name}` is not a JSON object: {cause}"));
        match trainio_json::parse(self.text(name)?) {
            Ok(Value::Object(object)) => Ok(object),
            Ok(_) => Err(not_an_object("it holds another kind of value")),
            Err(error) => Err(not_an_object(error.message())),
        }
    }
}

/// The file or folder that `spec` names, if there is one.
pub(crate) fn local(spec: &str) -> Result<Option<Location>> {
    let location = (!spec.starts_with("hf://")).then(|| Location::parse(spec)).transpose()?;
    let Some(location) = location else { return Ok(None) };
    Ok(location.try_exists()?.then_some(location))
}

/// The error for a file that is not what its name says.
pub(crate) fn damaged(message: impl Into<String>) -> Error {
    Error::bad_input(message)
        .with_hint("check that this is the tokenizer's file, and that it is whole")
}

/// The name of the chat template in a file, if it holds one.
pub(crate) fn template_name(file: &str) -> Option<&str> {
    match file.strip_suffix(".jinja")? {
        "chat_template" => Some("default"),
        stem => {
            stem.strip_prefix(TEMPLATE_FOLDER)?.strip_prefix('/').filter(|it| !it.contains('/'))
        }
    }
}

/// Whether a JSON object is a `tekken.json`. No `tokenizer.json` has both of these keys.
fn is_tekken(content: &[u8]) -> bool {
    let has = |key: &str| memmem::find(content, key.as_bytes()).is_some();
    has("\"default_vocab_size\"") && has("\"token_bytes\"")
}

fn is_setting(name: &str) -> bool {
    SETTINGS.contains(&name) || template_name(name).is_some()
}

fn vocabulary_among(names: &[String]) -> Option<&'static [&'static str]> {
    VOCABULARIES.into_iter().find(|set| set.iter().all(|file| names.iter().any(|it| it == file)))
}

fn choose(mut names: Vec<String>) -> Vec<String> {
    let vocabulary = vocabulary_among(&names).unwrap_or_default();
    names.retain(|name| vocabulary.contains(&name.as_str()) || is_setting(name));
    names
}

fn list(folder: &Location) -> Result<Vec<String>> {
    let mut names: Vec<_> = folder.list()?.iter().map(Location::file_name).collect();
    let templates = folder.join(TEMPLATE_FOLDER);
    if templates.try_is_folder()? {
        let name = |file: &Location| format!("{TEMPLATE_FOLDER}/{}", file.file_name());
        names.extend(templates.list()?.iter().map(name));
    }
    Ok(names)
}

fn read(file: &Location) -> Result<Vec<u8>> {
    let num_bytes = file.open()?.num_bytes();
    if num_bytes > MAX_FILE_BYTES {
        let size = display::grouped(num_bytes);
        return Err(damaged(format!("`{file}` has {size} bytes, too many for a tokenizer")));
    }
    let content = file.read()?;
    text::refuse_lfs_pointer(&content).map_err(|error| error.at(format_args!("`{file}`")))?;
    Ok(content)
}

/// Downloads the files from the Hub, unless `spec` can only be a mistyped path.
fn fetch(spec: &str) -> Result<Location> {
    let is_file_name = [".json", ".model", ".txt", ".tiktoken"].iter().any(|it| spec.ends_with(it));
    let Some(model) = hub::Repository::parse(spec).filter(|_| !is_file_name) else {
        return Err(Error::new(ErrorKind::NotFound, format!("there is no tokenizer at `{spec}`"))
            .with_hint("give a folder, a tokenizer's file, or a Hub name such as `org/model`"));
    };
    model.fetch(choose).map_err(|error| match spec.starts_with("hf://") {
        true => error,
        false => error.at(format!("there is no file or folder `{spec}`")),
    })
}
