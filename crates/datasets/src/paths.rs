//! The forms that `paths` may take, and finding the shards of a source.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Location, within_folder};
use trainio_token_files::indexed::{FileNames, find_prefixes};

use crate::split::{DEFAULT_SPLIT, Share};
use crate::{Stage, stable};

/// A sample's `dataset_id` is an `i16`.
pub(crate) const MAX_SOURCES: usize = i16::MAX as usize;

/// Sources as the user named them. Without weights, each is weighted by its length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mix {
    pub paths: Vec<String>,
    pub weights: Option<Vec<f64>>,
    /// The files of each source that was given as a list, keyed by its name in `paths`. This is not
    /// saved, since a recipe already holds the resolved shards.
    #[serde(skip)]
    lists: BTreeMap<String, Vec<String>>,
}

impl Mix {
    /// Reads one path, a list of paths, or a list of weight, path, weight, path. In a list, an
    /// inner list of paths is one source.
    pub(crate) fn parse(value: &Value) -> Result<Self> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if items.is_empty() || value.is_null() {
            return Err(Error::usage("`paths` names no source"));
        }
        let weights: Option<Vec<f64>> = match items.len() % 2 {
            0 => items.iter().step_by(2).map(as_number).collect(),
            _ => None,
        };
        let (first, step) = if weights.is_some() { (1, 2) } else { (0, 1) };
        let mut lists = BTreeMap::new();
        let as_path = |item: &Value| item.as_str().map(|path| path.trim().to_owned());
        let paths = items[first..].iter().step_by(step).map(|item| {
            let list = item.as_array().and_then(|list| list.iter().map(as_path).collect());
            if let Some(list) = list.filter(|list: &Vec<_>| !list.is_empty()) {
                let name = list.join(" + ");
                lists.insert(name.clone(), list);
                return Ok(name);
            }
            as_path(item).ok_or_else(|| {
                let item = excerpt(&item.to_string());
                Error::usage(format!("`paths` has `{item}` where a path should be"))
                    .with_hint(FORMS)
            })
        });
        let paths: Vec<String> = paths.collect::<Result<_>>()?;
        for (path, weight) in paths.iter().zip(weights.iter().flatten()) {
            if !(1e-100..=1e100).contains(weight) {
                return Err(Error::usage(format!("the weight of `{path}` is {weight:?}"))
                    .with_hint("give it a positive weight, or leave the source out"));
            }
        }
        Ok(Self { paths, weights, lists })
    }

    /// This blend from sample 0 on, and each of the `later` ones from its start.
    pub(crate) fn followed_by(self, later: &[Stage]) -> Result<Vec<(u64, Self)>> {
        let mut stages = vec![(0, self)];
        for stage in later {
            let (start, previous) = (stage.start, stages[stages.len() - 1].0);
            if start <= previous {
                return Err(Error::usage(format!(
                    "a stage starts at {start}, after one at {previous}"
                ))
                .with_hint("`paths` is the stage at 0; list the later ones by rising `start`"));
            }
            let mix = Self::parse(&stage.paths);
            stages.push((start, mix.map_err(|error| error.at(format!("the stage at {start}")))?));
        }
        Ok(stages)
    }

    /// This blend as a stage of the stable order. `length` gives the samples in an epoch of a source.
    pub(crate) fn to_stage(
        &self,
        start: u64,
        sources: Vec<usize>,
        length: impl Fn(&usize) -> u64,
    ) -> stable::Stage {
        let mut weights = match &self.weights {
            Some(weights) => stable::whole_weights(weights),
            None => sources.iter().map(length).collect(),
        };
        if sources.len() == 1 || weights.iter().all(|&weight| weight == 0) {
            weights.fill(1);
        }
        stable::Stage { start, sources, weights }
    }

    /// The name of each source, with the prefixes, globs or folders that it is made of.
    pub(crate) fn sources(&self) -> impl Iterator<Item = (&String, &[String])> {
        let patterns =
            |path| self.lists.get(path).map_or(std::slice::from_ref(path), Vec::as_slice);
        self.paths.iter().map(move |path| (path, patterns(path)))
    }

    /// Whether this is a blend, whose samples carry a `dataset_id`.
    pub(crate) fn is_blend(&self) -> bool {
        self.paths.len() > 1 || self.weights.is_some()
    }
}

const FORMS: &str = "give a path, a list of paths, or a flat list with a weight before each path";

fn as_number(item: &Value) -> Option<f64> {
    item.as_f64().or_else(|| item.as_str()?.trim().parse().ok())
}

/// The sources of each split, and the share of them that it reads.
pub(crate) fn parse_splits(
    paths: &Value,
    split: Option<&str>,
) -> Result<[Option<(Mix, Share)>; 3]> {
    let Value::Object(by_split) = paths else {
        let mix = Mix::parse(paths)?;
        let shares = Share::parse_three(split.unwrap_or(DEFAULT_SPLIT))?;
        return Ok(shares.map(|share| share.map(|share| (mix.clone(), share))));
    };
    if split.is_some_and(|split| split != DEFAULT_SPLIT) {
        return Err(Error::usage("`split` has no effect when each split has its own `paths`")
            .with_hint("leave `split` out"));
    }
    let mut splits = [None, None, None];
    for (key, value) in by_split.iter().filter(|(_, value)| !value.is_null()) {
        let slot = match key.as_str() {
            "train" => 0,
            "validation" => 1,
            "valid" if !by_split.contains_key("validation") => 1,
            "test" => 2,
            _ => {
                return Err(Error::usage(format!("`paths` has the key `{}`", excerpt(key)))
                    .with_hint(
                        "its keys are `train`, `validation` and `test`; give weights in a flat \
                         list, as in `[30, \"web\", 70, \"books\"]`",
                    ));
            }
        };
        let mut mix = Mix::parse(value).map_err(|error| error.at(key))?;
        // Here, and only here, Megatron drops the weight of a lone source.
        mix.weights.take_if(|weights| weights.len() == 1);
        splits[slot] = Some((mix, Share::WHOLE));
    }
    match splits {
        [None, None, None] => Err(Error::usage("`paths` names no source")),
        _ => Ok(splits),
    }
}

/// [`within_folder`] for the prefix of a token file.
pub(crate) fn within(base_folder: Option<&Location>, path: &str) -> Result<String> {
    let Some(folder) = base_folder else { return Ok(path.to_owned()) };
    within_folder(folder, path, |literal| FileNames::around(literal).exists())
}

/// The absolute prefixes of the shards that one path stands for, sorted.
pub(crate) fn find_shards(path: &str, base_folder: Option<&Location>) -> Result<Vec<Location>> {
    let prefixes =
        find_prefixes(&within(base_folder, path)?).map_err(|error| match error.kind() {
            ErrorKind::NotFound if path.parse::<f64>().is_ok() => error.with_hint(FORMS),
            _ => error,
        })?;
    prefixes.iter().map(Location::absolute).collect()
}
