//! The splits and subsets of a folder, and the choice among them.

use std::collections::{BTreeMap, BTreeSet};

use trainio_core::{Error, Result, display};
use trainio_store::Location;
use trainio_store::naming::Split;

use super::NAME_FILES_HINT;
use crate::{ReadOptions, short_list};

pub(super) const TRAIN: &str = "train";
/// The subset of a folder that has no others.
pub(super) const DEFAULT: &str = "default";
/// The name that selects every split or every subset, unless one really has this name.
pub(super) const ALL: &str = "all";

/// Whether a split of this name, such as `test_sft`, must not be trained on.
pub(super) fn is_held_out(split: &str) -> bool {
    Split::of(split).is_some_and(Split::is_held_out)
}

/// One subset of a data set. Files are given as indexes into the list of the folder's data files.
#[derive(Clone)]
pub(super) struct Subset {
    pub name: String,
    pub splits: BTreeMap<String, Vec<usize>>,
    /// Files in no split. Only `--split all` reads them.
    pub others: Vec<usize>,
    /// For each split, the files that a README lists by name but that are not among the input's
    /// files.
    pub unseen: BTreeMap<String, Vec<Location>>,
}

pub(super) struct Layout {
    pub subsets: Vec<Subset>,
    /// All subsets together.
    pub whole: Subset,
    /// The subset to read if the user names none.
    pub default: Option<String>,
}

impl Layout {
    /// Replaces each file's number by that entry of `numbers`.
    pub(super) fn renumbered(mut self, numbers: &[usize]) -> Self {
        for subset in self.subsets.iter_mut().chain([&mut self.whole]) {
            let files = subset.splits.values_mut().flatten().chain(&mut subset.others);
            files.for_each(|file| *file = numbers[*file]);
        }
        self
    }

    /// One layout for several data sets, each with the folder that holds it.
    pub(super) fn joined(parts: Vec<(&str, Self)>) -> Self {
        let (whole, default) = (Subset::named(ALL), Some(ALL.to_owned()));
        let mut joined = Self { subsets: Vec::new(), whole, default };
        for (folder, Self { mut subsets, whole, default }) in parts {
            if subsets.len() > 1 && default.as_deref() != Some(ALL) {
                joined.default = None;
            }
            joined.whole.add(&whole);
            if subsets.is_empty() {
                subsets.push(Subset { name: DEFAULT.to_owned(), ..whole });
            }
            for subset in subsets {
                let name = match (folder, subset.name.as_str()) {
                    ("", name) | (name, DEFAULT) => name.to_owned(),
                    (_, name) => format!("{folder}/{name}"),
                };
                joined.subsets.push(Subset { name, ..subset });
            }
        }
        joined
    }

    /// The options that choose the test split of all subsets, or else their validation split.
    pub(super) fn test_options(&self) -> ReadOptions {
        let named = |wanted| {
            let exact = self.whole.find_split(Split::name(wanted));
            let mut names = self.whole.splits.keys().map(String::as_str);
            exact.or_else(|| names.find(|name| Split::of(name) == Some(wanted)))
        };
        let split = named(Split::Test).or_else(|| named(Split::Validation)).unwrap_or(ALL);
        ReadOptions { split: Some(split.into()), subset: Some(ALL.into()), ..Default::default() }
    }

    /// The subset to read, or `None` if the folder has no subsets that `wanted` could be among.
    pub(super) fn subset(&self, wanted: Option<&str>) -> Result<Option<&Subset>> {
        let named = |name: &str| {
            let found = self.subsets.iter().find(|subset| subset.name == name);
            found.or((name == ALL).then_some(&self.whole))
        };
        let names = || display::names(self.subsets.iter().map(|subset| &subset.name));
        let has_subsets = self.subsets.iter().any(|subset| subset.name != DEFAULT);
        match (wanted, self.default.as_deref(), &self.subsets[..]) {
            (Some(DEFAULT | ALL), ..) if !has_subsets => Ok(Some(&self.whole)),
            (Some(_), ..) if !has_subsets => Ok(None),
            (Some(name), ..) => named(name).map(Some).ok_or_else(|| {
                Error::bad_input(format!("there is no subset `{name}`; found {}", names()))
                    .with_hint("give one of those as `--subset`")
            }),
            (None, Some(default), _) => Ok(named(default)),
            (None, None, [first, rest @ ..]) if rest.iter().all(|it| it.splits == first.splits) => {
                Ok(Some(first))
            }
            (None, None, _) => {
                let and_split = match self.whole.splits.len() {
                    1 => String::new(),
                    _ => format!(", and one of {} with `--split`", self.whole.split_names()),
                };
                Err(Error::bad_input(format!("there are several subsets: {}", names())).with_hint(
                    format!("choose one with `--subset`{and_split}; `--subset all` reads them all"),
                ))
            }
        }
    }
}

impl Subset {
    pub(super) fn named(name: &str) -> Self {
        let (splits, others, unseen) = Default::default();
        Self { name: name.to_owned(), splits, others, unseen }
    }

    /// Adds the files of `other`, split by split.
    pub(super) fn add(&mut self, other: &Self) {
        for (split, files) in &other.splits {
            self.splits.entry(split.clone()).or_default().extend(files);
        }
        for (split, files) in &other.unseen {
            self.unseen.entry(split.clone()).or_default().extend_from_slice(files);
        }
        self.others.extend(&other.others);
    }

    fn split_names(&self) -> String {
        display::names(self.splits.keys())
    }

    /// The files to read, as indexes into `paths`. `asked_for` is the end of the folder's name or
    /// glob as the user gave it.
    pub(super) fn files(
        &self,
        options: &ReadOptions,
        asked_for: &str,
        paths: &[&str],
    ) -> Result<BTreeSet<usize>> {
        let split = self.split(options.split.as_deref(), asked_for, paths)?;
        let is_chosen = |name: &String| split.is_none_or(|split| split == name);
        for (name, files) in self.unseen.iter().filter(|it| is_chosen(it.0)) {
            for file in files {
                if !file.try_exists()? {
                    return Err(Error::bad_input(format!(
                        "the README lists `{file}` in the split `{name}`, but it does not exist"
                    ))
                    .with_hint(format!("copy or download it, or {NAME_FILES_HINT}")));
                }
            }
        }
        let Some(split) = split else {
            return Ok(self.splits.values().flatten().chain(&self.others).copied().collect());
        };
        let chosen: BTreeSet<_> = self.splits[split].iter().copied().collect();
        let is_training = Split::of(split) == Some(Split::Train);
        for (other, files) in self.splits.iter().filter(|it| is_training && is_held_out(it.0)) {
            if let Some(&file) = files.iter().find(|file| chosen.contains(file)) {
                return Err(Error::bad_input(format!(
                    "the README puts `{}` in both `{split}` and `{other}`, which is held out",
                    paths[file]
                ))
                .with_hint(
                    "correct `configs` in its YAML, or name the training files one by one",
                ));
            }
        }
        Ok(chosen)
    }

    /// The split called `name`, or else the only one with a synonymous name, such as `validation`
    /// for `val`.
    fn find_split(&self, name: &str) -> Option<&str> {
        let is_alike =
            |key: &&String| Split::of_word(key).is_some_and(|it| Some(it) == Split::of_word(name));
        let alike: Vec<_> = self.splits.keys().filter(is_alike).collect();
        let exact = self.splits.get_key_value(name).map(|it| it.0);
        exact.or_else(|| (alike.len() == 1).then(|| alike[0])).map(String::as_str)
    }

    /// The split to read, or `None` for all files.
    fn split(&self, wanted: Option<&str>, asked_for: &str, paths: &[&str]) -> Result<Option<&str>> {
        if let Some(found) = wanted.and_then(|name| self.find_split(name)) {
            return Ok(Some(found));
        }
        match (wanted, &Vec::from_iter(self.splits.keys())[..]) {
            (Some(ALL), _) => Ok(None),
            (Some(name), _) => Err(Error::bad_input(format!(
                "there is no split `{name}`; found {}",
                self.split_names()
            ))
            .with_hint("give one of those as `--split`")),
            (None, [only]) if !self.others.is_empty() => {
                let others = short_list(&Vec::from_iter(self.others.iter().map(|&it| paths[it])));
                Err(Error::bad_input(format!(
                    "there are files in no split beside the split `{only}`: {others}"
                ))
                .with_hint(format!(
                    "pass `--split {only}` to leave them out, or `--split all` to read them too"
                )))
            }
            (None, [only]) => match Split::of(only).filter(|split| split.is_held_out()) {
                // An input such as `data/test-*` or `valid/` already asks for the held-out split,
                // so it needs no `--split`.
                Some(split) if !Split::all_in(asked_for).contains(&split) => {
                    Err(Error::bad_input(format!("the only split is `{only}`, which is held out"))
                        .with_hint(format!("to read it anyway, pass `--split {only}`")))
                }
                _ => Ok(None),
            },
            (None, names) => {
                let example = names.iter().find(|name| name.starts_with(TRAIN)).or(names.first());
                let example = example.map_or(TRAIN, |name| name.as_str());
                Err(Error::bad_input(format!("there are several splits: {}", self.split_names()))
                    .with_hint(format!(
                        "choose one, as in `--split {example}`; `--split all` reads them all"
                    )))
            }
        }
    }
}
