//! Reads and writes the small files that accompany a model's weights, such as JSON and YAML
//! configs.

use std::collections::BTreeMap;

use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Hasher, Location, Staged, publish};

use crate::settings::Object;
use crate::yaml;

/// The size limit of a config. It is far above any real one, and far below a weights file that
/// someone may pass by mistake.
const MAX_BYTES: u64 = 64 << 20;

/// Reads a YAML file if its extension says so, and otherwise a JSON file. No code that the file
/// names is run.
pub(crate) fn read_object(file: &Location) -> Result<Object> {
    if file.open()?.num_bytes() > MAX_BYTES {
        return Err(Error::bad_input(format!("`{file}` is too large for a config")));
    }
    let text = file.read_text()?;
    let parsed = match file.extension().as_deref() {
        Some("yaml" | "yml") => yaml::parse(&text).map_err(|it| it.to_string()),
        _ => trainio_json::parse(&text).map_err(|it| it.to_string()),
    };
    match parsed {
        Ok(Value::Object(entries)) => Ok(entries),
        other => {
            let cause = other.err().unwrap_or_else(|| "it holds no settings".into());
            let cause = cause.lines().next().unwrap_or_default();
            Err(Error::bad_input(format!("`{file}` is cut off or damaged: {cause}"))
                .with_hint("copy or download it again"))
        }
    }
}

/// Files by their paths within a folder.
#[derive(Clone, Default)]
pub(crate) struct SmallFiles(pub BTreeMap<String, Vec<u8>>);

impl SmallFiles {
    pub(crate) fn add(&mut self, name: impl Into<String>, content: impl Into<Vec<u8>>) {
        self.0.insert(name.into(), content.into());
    }

    pub(crate) fn add_json(&mut self, name: &str, value: impl Into<Value>) {
        self.add(name, trainio_json::to_text(&value.into()));
    }

    pub(crate) fn add_yaml(&mut self, name: &str, value: &Value) -> Result<()> {
        let text = serde_saphyr::to_string(value);
        self.add(name, text.map_err(|cause| Error::bad_input(cause.to_string()).at(name))?);
        Ok(())
    }

    pub(crate) fn add_folder(&mut self, folder: &str, files: &Self) {
        self.0.extend(files.0.iter().map(|(name, it)| (format!("{folder}/{name}"), it.clone())));
    }

    /// The JSON object in a file, if it is there and is one.
    pub(crate) fn object(&self, name: &str) -> Option<Object> {
        let text = trainio_core::text::read_text(name, self.0.get(name)?).ok()?;
        trainio_json::parse(text).ok()?.as_object().cloned()
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        for (name, content) in &self.0 {
            hasher.update(format!("{name}\0{}\0", content.len()).as_bytes());
            hasher.update(content);
        }
        hasher.finish()
    }

    pub(crate) fn write(&self, folder: &Location) -> Result<()> {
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
