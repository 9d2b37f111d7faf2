//! Finds splits and subsets from the dataset card: the YAML at the top of a data set's `README.md`.

use std::collections::{BTreeMap, BTreeSet};

use glob::{MatchOptions, Pattern};
use serde::Deserialize;
use serde_json::Value;
use trainio_core::{Error, Result, display};
use trainio_store::Location;

use super::layout::{ALL, DEFAULT, Layout, Subset, TRAIN};
use super::{map_files, naming};

pub(super) const README: &str = "README.md";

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

/// The layout that READMEs give to `paths` below `folder`, if they describe any of them.
///
/// The nearest README in or above `folder` decides, since users often name a data set's `data`.
/// Without one, `folder` may hold whole data sets that each have their own.
pub(super) fn layout(folder: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    let own = folder.join(README);
    if own.try_exists()?
        && let Some(layout) = described(&own, "", paths)?
    {
        return Ok(Some(layout));
    }
    match by_readme_above(folder, paths)? {
        None => by_readmes_below(folder, paths),
        layout => Ok(layout),
    }
}

fn by_readme_above(folder: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    let mut folder = folder.absolute()?;
    if let Some(path) = folder.local_path().filter(|path| path.iter().any(|part| part == "..")) {
        folder = path.canonicalize().map_err(|cause| Error::io("find", &folder, cause))?.into();
    }
    let mut prefix = String::new();
    while !folder.file_name().is_empty() {
        prefix = format!("{}/{prefix}", folder.file_name());
        folder = folder.parent();
        let readme = folder.join(README);
        // Errors are ignored, because the credentials may not allow reading above the folder that
        // was named.
        if readme.try_exists().unwrap_or(false)
            && let Some(layout) = described(&readme, &prefix, paths)?
        {
            return Ok(Some(layout));
        }
    }
    Ok(None)
}

fn by_readmes_below(root: &Location, paths: &[&str]) -> Result<Option<Layout>> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for (file, path) in paths.iter().enumerate() {
        path.match_indices('/')
            .for_each(|(at, _)| folders.entry(&path[..at]).or_default().push(file));
    }
    let folders = Vec::from_iter(folders);
    let readme = |folder: &str| root.join(folder).join(README);
    let exist = map_files(root.is_local(), &folders, |(folder, _)| readme(folder).try_exists())?;
    let (mut parts, mut rest) = (Vec::new(), BTreeSet::from_iter(0..paths.len()));
    // A folder sorts before those inside it, so the outermost README decides.
    for ((folder, files), _) in folders.iter().zip(exist).filter(|(_, exists)| *exists) {
        let inner: Vec<_> = files.iter().map(|&file| &paths[file][folder.len() + 1..]).collect();
        if rest.contains(&files[0])
            && let Some(layout) = described(&readme(folder), "", &inner)?
        {
            parts.push((*folder, layout.renumbered(files)));
            files.iter().for_each(|file| _ = rest.remove(file));
        }
    }
    if parts.is_empty() || parts.len() == 1 && rest.is_empty() {
        return Ok(parts.pop().map(|(_, layout)| layout));
    } else if !rest.is_empty() {
        let (files, paths): (Vec<_>, Vec<_>) = rest.iter().map(|&it| (it, paths[it])).unzip();
        parts.push(("", naming::layout(&paths).renumbered(&files)));
    }
    Ok(Some(Layout::joined(parts)))
}

/// The layout of `paths`, which are in the folder `prefix` beside the README.
///
/// Subsets and splits of which no file is there are left out, as after a partial download.
fn described(readme: &Location, prefix: &str, paths: &[&str]) -> Result<Option<Layout>> {
    let paths: Vec<_> = paths.iter().map(|path| format!("{prefix}{path}")).collect();
    let explain = |error: Error| {
        error.at(readme).with_hint("correct `configs` in its YAML, or name the data files")
    };
    let configs = configs(&readme.read()?).map_err(explain)?;
    let mut layout = Layout { subsets: Vec::new(), whole: Subset::named(ALL), default: None };
    for config in configs {
        let subset = config.subset(&readme.parent(), prefix, &paths).map_err(explain)?;
        if subset.splits.is_empty() {
            continue;
        }
        if config.default == Some(true) || subset.name == DEFAULT && layout.default.is_none() {
            layout.default = Some(subset.name.clone());
        }
        layout.whole.add(&subset);
        layout.subsets.push(subset);
    }
    Ok(Some(layout).filter(|layout| !layout.subsets.is_empty()))
}

fn configs(readme: &[u8]) -> Result<Vec<Config>> {
    // Only the YAML has to be valid UTF-8, not the rest of the README.
    let text = trainio_core::text::without_bom(readme)
        .utf8_chunks()
        .next()
        .map_or("", |chunk| chunk.valid());
    let mut lines = text.trim_start().lines();
    let is_fence = |line: &str| line.trim_end() == "---";
    let yaml: Vec<_> = match lines.next().is_some_and(is_fence) {
        true => lines.take_while(|line| !is_fence(line)).collect(),
        false => Vec::new(),
    };
    if !yaml.iter().any(|line| line.trim_start_matches([' ', '"', '\'']).starts_with("configs")) {
        return Ok(Vec::new());
    }
    // The empty line replaces the opening `---`, so that errors have the file's line numbers.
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
    /// `paths` are relative to `root`, the README's folder, and start with `prefix`.
    fn subset(&self, root: &Location, prefix: &str, paths: &[String]) -> Result<Subset> {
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
                let matches = files.iter().filter(|it| pattern.matches_with(it.1, options));
                let matches: Vec<_> = matches.map(|it| it.0).collect();
                let path = format!("{folder}{pattern}");
                if !matches.is_empty() {
                    subset.splits.entry(split.clone()).or_default().extend(matches);
                } else if path.starts_with(prefix) && !path.contains(['*', '?', '[', ':']) {
                    subset.unseen.entry(split.clone()).or_default().push(root.join(path));
                }
            }
        }
        subset.unseen.retain(|split, _| subset.splits.contains_key(split));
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
