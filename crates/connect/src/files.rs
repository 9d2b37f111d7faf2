//! The small files around a model's weights: JSON and YAML in, bytes out.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::NonFiniteFloatPolicy;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Hasher, Location, Staged, publish};

use crate::spec::Object;

/// Far above any config, and far below the weights that someone may name by mistake.
const MAX_BYTES: u64 = 64 << 20;

/// Reads a YAML file if its name says so, and else a JSON file. Either is read as data alone.
pub(crate) fn read_object(file: &Location) -> Result<Object> {
    read_settings(file)
}

/// [`read_object`] into a type, which skips the keys that it has no field for.
pub(crate) fn read_settings<T: DeserializeOwned>(file: &Location) -> Result<T> {
    if file.open()?.num_bytes() > MAX_BYTES {
        return Err(Error::bad_input(format!("`{file}` is too large for a config")));
    }
    let text = file.read_text()?;
    let parsed = match file.extension().as_deref() {
        Some("yaml" | "yml") => parse_yaml(&text).map_err(|it| it.to_string()),
        _ => parse_json(&text).and_then(serde_json::from_value).map_err(|it| it.to_string()),
    };
    parsed.and_then(|it: Option<T>| it.ok_or("it holds no settings".into())).map_err(|cause| {
        let cause = cause.lines().next().unwrap_or_default();
        Error::bad_input(format!("`{file}` is cut off or damaged: {cause}"))
            .with_hint("copy or download it again")
    })
}

/// Reads what PyYAML's safe dumper writes.
fn parse_yaml<T: DeserializeOwned>(text: &str) -> Result<T, serde_saphyr::Error> {
    let mut options = serde_saphyr::Options::default();
    // As text, `.inf` and `.nan` are refused by any setting that needs a number. As null, they
    // would be taken for the default.
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    (options.null_as_string, options.ignore_binary_tag_for_string) = (true, true);
    // A blend lists every data file of the run, so only the file's size limits what it holds.
    // What aliases expand to has its own limit.
    if let Some(budget) = &mut options.budget {
        budget.max_nodes = budget.max_nodes.max(text.len());
        budget.max_events = budget.max_events.max(text.len());
        budget.enforce_alias_anchor_ratio = false;
    }
    serde_saphyr::from_str_with_options(text, options)
}

/// Python writes three numbers that JSON has not, and they are read as null.
fn parse_json(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).or_else(|first| {
        let as_null = |text: String, word: &&str| text.replace(word, ": null");
        let plain = [": -Infinity", ": Infinity", ": NaN"].iter().fold(text.to_owned(), as_null);
        serde_json::from_str(&plain).map_err(|_| first)
    })
}

/// Files by their paths within a folder.
#[derive(Clone, Default)]
pub(crate) struct SmallFiles(pub BTreeMap<String, Vec<u8>>);

impl SmallFiles {
    pub fn add(&mut self, name: impl Into<String>, content: impl Into<Vec<u8>>) {
        self.0.insert(name.into(), content.into());
    }

    pub fn add_json(&mut self, name: &str, value: impl Into<Value>) {
        self.add(name, format!("{:#}\n", value.into()));
    }

    pub fn add_yaml(&mut self, name: &str, value: &Value) -> Result<()> {
        let text = serde_saphyr::to_string(value);
        self.add(name, text.map_err(|cause| Error::bad_input(cause.to_string()).at(name))?);
        Ok(())
    }

    pub fn add_folder(&mut self, folder: &str, files: &Self) {
        self.0.extend(files.0.iter().map(|(name, it)| (format!("{folder}/{name}"), it.clone())));
    }

    /// The JSON object in a file, if it is there and is one.
    pub fn object(&self, name: &str) -> Option<Object> {
        let text = str::from_utf8(self.0.get(name)?).ok()?.trim_start_matches('\u{feff}');
        parse_json(text).ok()?.as_object().cloned()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        for (name, content) in &self.0 {
            hasher.update(format!("{name}\0{}\0", content.len()).as_bytes());
            hasher.update(content);
        }
        hasher.finish()
    }

    pub fn write(&self, folder: &Location) -> Result<()> {
        self.0.iter().try_for_each(|(name, content)| {
            let mut file = Staged::create(&folder.join(name))?;
            file.append(content)?;
            publish([file])
        })
    }
}

/// Those of the options' values that are paths, and not Hub names.
pub(crate) fn existing<const N: usize>(names: [&Option<String>; N]) -> Result<Vec<Location>> {
    names.into_iter().flatten().filter_map(|name| existing_path(name).transpose()).collect()
}

/// The file or folder that `name` is, unless it is a Hub name or is not there.
pub(crate) fn existing_path(name: &str) -> Result<Option<Location>> {
    Location::parse(name).map_or(Ok(None), if_exists)
}

/// `location`, unless nothing is there. A failure to find that out is an error.
pub(crate) fn if_exists(location: Location) -> Result<Option<Location>> {
    Ok(location.try_exists()?.then_some(location))
}

/// `location`, if it is a folder. A failure to find that out is an error.
pub(crate) fn if_folder(location: Location) -> Result<Option<Location>> {
    Ok(location.try_is_folder()?.then_some(location))
}

/// The first of `candidates` that is a folder.
pub(crate) fn first_folder(
    candidates: impl IntoIterator<Item = Location>,
) -> Result<Option<Location>> {
    candidates.into_iter().find_map(|it| if_folder(it).transpose()).transpose()
}
