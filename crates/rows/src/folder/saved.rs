//! Folders that `save_to_disk` of the `datasets` library wrote.

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use trainio_core::{Error, Result};
use trainio_store::Location;

use super::Found;
use super::layout::{ALL, Layout, Subset};
use crate::{Format, names};

pub(super) const STATE: &str = "state.json";
pub(super) const SPLITS: &str = "dataset_dict.json";

/// The `state.json` of one data set.
#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    files: Vec<ListedFile>,
    /// Old releases stored a selection of the rows in files of its own.
    #[serde(rename = "_indices_data_files", default)]
    selection: Option<Vec<ListedFile>>,
}

#[derive(Deserialize)]
struct ListedFile {
    filename: String,
}

/// The `dataset_dict.json` above the folders of several splits.
#[derive(Deserialize)]
struct Splits {
    splits: Vec<String>,
}

fn read<T: DeserializeOwned>(file: &Location) -> Result<Option<T>> {
    if !file.try_exists()? {
        return Ok(None);
    }
    serde_json::from_str(&file.read_text()?).map(Some).map_err(|cause| {
        Error::bad_input(format!("`{file}` is not as `save_to_disk` writes it: {cause}"))
            .with_hint("save the data set again, or name its Arrow files one by one")
    })
}

fn is_arrow(file: &Location) -> bool {
    names::format_hint(file) == Some(Format::Arrow)
}

/// Passes over the Arrow files that a `state.json` beside them does not list. `map` and `filter`
/// leave their results in the folder of a loaded data set, as `cache-*.arrow`.
pub(super) fn keep_listed(
    found: &mut Found,
    exists: impl Fn(&Location) -> Result<bool>,
) -> Result<()> {
    let arrow_files = found.files.iter().map(|(file, _)| file).filter(|file| is_arrow(file));
    for folder in BTreeSet::from_iter(arrow_files.map(Location::parent)) {
        let state = read::<State>(&folder.join(STATE))?;
        if state.as_ref().and_then(|it| it.selection.as_ref()).is_some_and(|it| !it.is_empty()) {
            return Err(Error::unsupported(format!(
                "`{folder}` stores a selection of its rows apart"
            ))
            .with_hint("load it with `datasets`, and save it again"));
        }
        let listed =
            state.map(|it| HashSet::<_>::from_iter(it.files.into_iter().map(|it| it.filename)));
        for name in listed.iter().flatten() {
            if !exists(&folder.join(name))? {
                return Err(Error::bad_input(format!("`{folder}` lacks `{name}`, which it lists"))
                    .with_hint("copy or save the data set again"));
            }
        }
        let is_data = |name: String| match &listed {
            Some(listed) => listed.contains(&name),
            None => !name.starts_with("cache-"),
        };
        let is_stray = |file: &Location| {
            file.parent() == folder && is_arrow(file) && !is_data(file.file_name())
        };
        let strays = found.files.extract_if(.., |(file, _)| is_stray(file));
        found.passed_over.extend(strays.map(|(file, _)| file));
    }
    Ok(())
}

/// The splits of a saved `DatasetDict`, if `root` is one. They may have any names.
pub(super) fn layout(root: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    if !paths.iter().any(|path| path.ends_with(".arrow")) {
        return Ok(None);
    }
    let Some(Splits { splits }) = read(&root.join(SPLITS))? else { return Ok(None) };
    let mut whole = Subset::named(ALL);
    for (file, path) in paths.iter().enumerate() {
        match path.split_once('/').filter(|(folder, _)| splits.iter().any(|it| it == folder)) {
            Some((split, _)) => whole.splits.entry(split.to_owned()).or_default().push(file),
            None => whole.others.push(file),
        }
    }
    Ok(Some(Layout { subsets: Vec::new(), whole, default: Some(ALL.to_owned()) }))
}
