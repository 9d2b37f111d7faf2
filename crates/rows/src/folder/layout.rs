//! The splits and subsets of a folder, and the choice among them.

use std::collections::{BTreeMap, BTreeSet};

use trainio_core::{Error, Result, display};

use super::naming;
use crate::ReadOptions;

pub const TRAIN: &str = "train";
/// The subset of a folder that has no others.
pub const DEFAULT: &str = "default";
/// Chooses every split or every subset, unless one has this name.
pub const ALL: &str = "all";

/// Files are numbers into the list of the folder's data files.
pub struct Subset {
    pub name: String,
    pub splits: BTreeMap<String, Vec<usize>>,
    /// Files in no split. They are read if no split has to be chosen.
    pub others: Vec<usize>,
}

pub struct Layout {
    pub subsets: Vec<Subset>,
    /// All subsets together.
    pub whole: Subset,
    /// The subset to read if the user names none.
    pub default: Option<String>,
}

impl Layout {
    /// The subset to read, or `None` if the folder has no subsets that `wanted` could be among.
    pub fn subset(&self, wanted: Option<&str>) -> Result<Option<&Subset>> {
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
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), splits: BTreeMap::new(), others: Vec::new() }
    }

    fn split_names(&self) -> String {
        display::names(self.splits.keys())
    }

    /// The files to read. `asked_for` is the end of the folder's name or glob as the user gave it.
    pub fn files(&self, options: &ReadOptions, asked_for: &str) -> Result<BTreeSet<usize>> {
        let everything = || self.splits.values().flatten().chain(&self.others).copied().collect();
        match (options.split.as_deref(), &Vec::from_iter(self.splits.keys())[..]) {
            (Some(name), _) if self.splits.contains_key(name) => {
                Ok(self.splits[name].iter().copied().collect())
            }
            (Some(ALL), _) => Ok(everything()),
            (Some(name), _) => Err(Error::bad_input(format!(
                "there is no split `{name}`; found {}",
                self.split_names()
            ))
            .with_hint("give one of those as `--split`")),
            (None, [only]) => match naming::held_out(only) {
                // `data/test-*` and `valid/` already say what they are.
                Some(kind) if !naming::splits_in(asked_for).any(|split| split == kind) => {
                    Err(Error::bad_input(format!("the only split is `{only}`, which is held out"))
                        .with_hint(format!("to read it anyway, pass `--split {only}`")))
                }
                _ => Ok(everything()),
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
