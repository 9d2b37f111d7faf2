//! Splits and subsets by the YAML at the top of a data set's `README.md`.

use glob::{MatchOptions, Pattern};
use serde::Deserialize;
use serde_json::Value;
use trainio_core::{Error, Result, display};
use trainio_store::Location;

use super::layout::{ALL, DEFAULT, Layout, Subset, TRAIN};
use super::naming;

const README: &str = "README.md";

#[derive(Deserialize)]
struct Card<T> {
    configs: Option<Vec<T>>,
}

/// One subset.
#[derive(Deserialize)]
struct Config {
    config_name: String,
    data_dir: Option<String>,
    /// A glob, a list of globs, or a list of `{split, path}`.
    data_files: Option<Value>,
    default: Option<bool>,
}

/// The layout that a README gives to `paths` below `folder`, if it describes any of them.
///
/// The README is in `folder`, or else in the one above, since users often name a data set's `data`.
pub fn layout(folder: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    let own = folder.join(README);
    if own.try_exists()? {
        return described(&own, paths);
    }
    let folder = folder.absolute()?;
    let (name, above) = (folder.file_name(), folder.parent().join(README));
    // Credentials need not reach beyond the folder that was named.
    if name.is_empty() || !above.try_exists().unwrap_or(false) {
        return Ok(None);
    }
    let paths: Vec<_> = paths.iter().map(|path| format!("{name}/{path}")).collect();
    described(&above, &Vec::from_iter(paths.iter().map(String::as_str)))
}

/// Subsets and splits of which no file is there are left out, as after a partial download.
fn described(readme: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    let explain = |error: Error| {
        error.at(readme).with_hint("correct `configs` in its YAML, or name the data files")
    };
    let configs = configs(&readme.read()?).map_err(explain)?;
    let mut layout = Layout { subsets: Vec::new(), whole: Subset::named(ALL), default: None };
    for config in configs {
        let subset = config.subset(paths).map_err(explain)?;
        if subset.splits.is_empty() {
            continue;
        }
        if config.default == Some(true) || subset.name == DEFAULT && layout.default.is_none() {
            layout.default = Some(subset.name.clone());
        }
        for (split, files) in &subset.splits {
            layout.whole.splits.entry(split.clone()).or_default().extend(files);
        }
        layout.subsets.push(subset);
    }
    Ok(Some(layout).filter(|layout| !layout.subsets.is_empty()))
}

fn configs(readme: &[u8]) -> Result<Vec<Config>> {
    // Only the YAML has to be text that we can read.
    let text = readme.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    let yaml: Vec<_> = match lines.next().is_some_and(is_fence) {
        true => lines.take_while(|line| !is_fence(line)).collect(),
        false => Vec::new(),
    };
    if !yaml.iter().any(|line| line.trim_start_matches([' ', '"', '\'']).starts_with("configs")) {
        return Ok(Vec::new());
    }
    // The empty line stands for the fence, so that errors have the file's line numbers.
    let yaml = format!("\n{}\n", yaml.join("\n"));
    // Old cards list only the names of their subsets.
    let is_old = |card: Card<String>| card.configs.is_some();
    match parse::<Config>(&yaml) {
        Err(_) if parse(&yaml).is_ok_and(is_old) => Ok(Vec::new()),
        card => Ok(card?.configs.unwrap_or_default()),
    }
}

fn parse<T: serde::de::DeserializeOwned>(yaml: &str) -> Result<Card<T>> {
    // The card of a data set in a thousand languages is beyond the parser's usual limits.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: 10_000_000,
            max_events: 40_000_000,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(yaml, options)
        .map_err(|cause| Error::bad_input(format!("invalid YAML: {cause}")))
}

impl Config {
    fn subset(&self, paths: &[&str]) -> Result<Subset> {
        let folder = match cleaned(self.data_dir.as_deref().unwrap_or_default()) {
            folder if folder.is_empty() => folder,
            folder => folder + "/",
        };
        let below = paths.iter().map(|path| path.strip_prefix(&folder)).enumerate();
        let files: Vec<_> = below.filter_map(|(file, path)| Some((file, path?))).collect();
        let Some(data_files) = &self.data_files else {
            return Ok(naming::subset(&self.config_name, &files));
        };
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let mut subset = Subset::named(&self.config_name);
        for entry in one_or_many(data_files) {
            let (split, globs) = match (&entry["split"], &entry["path"]) {
                (Value::Null, _) => (TRAIN.to_owned(), entry),
                (Value::String(split), globs) => (split.clone(), globs),
                (number, globs) => (number.to_string(), globs),
            };
            for glob in one_or_many(globs) {
                let pattern = glob.as_str().and_then(|glob| Pattern::new(&cleaned(glob)).ok());
                let pattern = pattern.ok_or_else(|| {
                    let (name, found) = (&self.config_name, display::excerpt(&glob.to_string()));
                    Error::bad_input(format!("the subset `{name}` has {found} in place of a path"))
                })?;
                for &(file, _) in files.iter().filter(|it| pattern.matches_with(it.1, options)) {
                    subset.splits.entry(split.clone()).or_default().push(file);
                }
            }
        }
        Ok(subset)
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// `./data//a/` as `data/a`.
fn cleaned(path: &str) -> String {
    Vec::from_iter(path.split('/').filter(|part| !matches!(*part, "" | "."))).join("/")
}
