//! Refuses a folder or glob whose files do not belong in one source.
//!
//! A folder often holds more than its owner remembers: shards beside their merge, a copy, or the
//! validation file. Read as one source, it repeats data or trains on validation data without any
//! sign. The checks here use names and what each format says about its files; the formats compare
//! content themselves. Files that the user named one by one are never refused.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::sync::LazyLock;

use regex::Regex;
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location};

const MAX_LISTED: usize = 10;

/// One file of a source.
pub(crate) struct Member<'a> {
    pub location: &'a Location,
    /// The file's name without its extension.
    pub stem: String,
    /// Whether the user named this very file, rather than a folder or glob that holds it.
    pub is_named: bool,
    /// Which side of a validation split it is, if its record says so.
    pub is_validation: Option<bool>,
    /// Which shard it is, if its record says so.
    pub shard: Option<Shard>,
}

/// Shard `index` of the `count` that make up `set`.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub set: String,
    pub index: u64,
    pub count: u64,
}

/// The files of one source.
pub(crate) struct SourceCheck<'a> {
    pub members: Vec<Member<'a>>,
    /// How to name files one by one, as an example for the hint.
    pub list_example: &'static str,
}

impl SourceCheck<'_> {
    /// The numbers of the files that a folder or glob brought in.
    pub fn found(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.members.len()).filter(|&at| !self.members[at].is_named)
    }

    /// Refuses training files beside validation or test files.
    pub fn check_splits(&self) -> Result<()> {
        let paths: Vec<_> = self.found().map(|at| self.members[at].location.to_string()).collect();
        let (mut held_out, mut training, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (at, path) in self.found().zip(below_common_folder(&paths)) {
            let side = match self.members[at].is_validation {
                Some(true) => Some(Side::HeldOut),
                Some(false) => Some(Side::Training),
                None => side_by_name(path),
            };
            match side {
                Some(Side::Training) => training.push(path),
                Some(Side::HeldOut) => held_out.push((path, true)),
                Some(Side::PerhapsHeldOut) => held_out.push((path, false)),
                None => others.push(path),
            }
        }
        held_out.retain(|&(_, is_sure)| is_sure || !training.is_empty());
        training.extend(others);
        let Some(first) = self.found().next() else { return Ok(()) };
        if held_out.is_empty() || training.is_empty() {
            return Ok(());
        }
        let folder = paths[0].strip_suffix(below_common_folder(&paths)[0]);
        let folder = match folder.filter(|folder| !folder.is_empty()) {
            Some(folder) => folder.to_owned(),
            None => self.members[first].location.parent().to_string(),
        };
        let message = format!(
            "the files in `{folder}` mix training data ({}) with validation or test data ({})",
            names(training),
            names(held_out.iter().map(|(path, _)| path)),
        );
        Err(self.refusal(message, "give each split its own files, folder or glob"))
    }

    /// Refuses a training source that found one of the `held_out` files. A source that is also
    /// given whole for validation is taken as meant.
    pub fn check_apart(&self, own: &[Fingerprint], held_out: &[Fingerprint]) -> Result<()> {
        let is_held_out = HashSet::<&Fingerprint>::from_iter(held_out);
        match self.found().find(|&at| is_held_out.contains(&own[at])) {
            Some(at) if own != held_out => {
                let file = self.members[at].location;
                let message = format!(
                    "the training data holds `{file}`, which is also validation or test data"
                );
                Err(self.refusal(message, "move it out of the training folder or glob"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a set of shards with some missing, and shards named like a file that is also there.
    pub fn check_shards(&self) -> Result<()> {
        // A record identifies its set anywhere. A name does so only within its folder, unless
        // the set is incomplete there: then the other folders may hold the rest.
        let mut sets = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        let mut wholes = Vec::new();
        for (at, member) in self.members.iter().enumerate() {
            let folder = member.location.parent().to_string();
            let (shard, folder) = match (&member.shard, shard_by_name(&member.stem)) {
                (Some(shard), _) => (shard.clone(), None),
                (None, Some(shard)) => {
                    wholes.push((at, (folder.clone(), shard.set.clone()), Some(shard.count)));
                    (shard, Some(folder))
                }
                (None, None) => {
                    wholes.push((at, (folder, member.stem.clone()), None));
                    continue;
                }
            };
            let folders = sets.entry((shard.set, shard.count)).or_default();
            folders.entry(folder).or_default().push((shard.index, at));
        }
        let mut seen = HashMap::new();
        for (at, name, count) in wholes.into_iter().filter(|it| !self.members[it.0].is_named) {
            let (other, other_count) = *seen.entry(name).or_insert((at, count));
            if other_count != count {
                return Err(self.repeated(
                    other,
                    at,
                    "are named as two divisions of the same data",
                ));
            }
        }
        let indices = |shards: &[(u64, usize)]| BTreeSet::from_iter(shards.iter().map(|it| it.0));
        for ((_, count), folders) in sets {
            let partial = folders.into_values().filter(|it| (indices(it).len() as u64) < count);
            let shards: Vec<_> = partial.flatten().collect();
            let present = indices(&shards);
            let found = shards.iter().find(|(_, at)| !self.members[*at].is_named);
            if let Some(&(_, at)) = found.filter(|_| (present.len() as u64) < count) {
                return Err(self.incomplete(at, count, &present));
            }
        }
        Ok(())
    }

    /// Refuses two files with the same key. `relation` ends the sentence "`a` and `b` ...".
    pub fn check_distinct<K: Eq + Hash>(
        &self,
        keys: impl IntoIterator<Item = (usize, K)>,
        relation: &str,
    ) -> Result<()> {
        let mut seen = HashMap::new();
        for (at, key) in keys {
            let first = *seen.entry(key).or_insert(at);
            if first != at {
                return Err(self.repeated(first, at, relation));
            }
        }
        Ok(())
    }

    /// The error for a file whose data is also in `whole`.
    pub fn contained(&self, part: usize, whole: usize) -> Error {
        self.repeated(part, whole, "overlap: the second holds all of the first, as a merge does")
    }

    fn repeated(&self, first: usize, second: usize, relation: &str) -> Error {
        let [first, second] = [first, second].map(|at| self.members[at].location);
        let message = format!("`{first}` and `{second}` {relation}, so data would be read twice");
        self.refusal(message, "move one of them away, or use a glob that matches only one")
    }

    fn incomplete(&self, at: usize, count: u64, present: &BTreeSet<u64>) -> Error {
        // Some programs count shards from 1.
        let first = u64::from(present.contains(&count));
        let missing = (first..count + first).filter(|index| !present.contains(index));
        let num_missing = count - present.len() as u64;
        let message = format!(
            "`{}` is one of {}, and the source lacks {num_missing} of them: {}{}",
            self.members[at].location,
            counted(count, "shard"),
            names(missing.take(MAX_LISTED).map(|index| format!("{index}/{count}"))),
            if num_missing > MAX_LISTED as u64 { " and more" } else { "" },
        );
        self.refusal(message, "write or copy the missing shards")
    }

    fn refusal(&self, message: String, remedy: &str) -> Error {
        let example = self.list_example;
        Error::bad_input(message).with_hint(format!(
            "{remedy}; to read these files anyway, name them one by one, as in {example}"
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Training,
    HeldOut,
    /// A word such as `dev`, which names a split only beside a file called `train`.
    PerhapsHeldOut,
}

/// The split that the last such word of a path names: `sft_train_valid` is held out.
fn side_by_name(path: &str) -> Option<Side> {
    path.to_lowercase().rsplit(|c: char| !c.is_alphabetic()).find_map(|word| match word {
        "train" | "training" => Some(Side::Training),
        "valid" | "validation" | "val" | "test" | "heldout" | "holdout" => Some(Side::HeldOut),
        "dev" | "eval" | "evaluation" | "testing" => Some(Side::PerhapsHeldOut),
        _ => None,
    })
}

/// Each path without the folders that all of them share, whose names say nothing about splits.
fn below_common_folder(paths: &[String]) -> Vec<&str> {
    let Some(first) = paths.first() else { return Vec::new() };
    let mut ends = first.rmatch_indices('/').map(|(at, _)| at + 1);
    let end = ends.find(|&end| paths.iter().all(|path| path.starts_with(&first[..end])));
    paths.iter().map(|path| &path[end.unwrap_or(0)..]).collect()
}

/// Reads `train-00001-of-00004`. The set is the rest of the name, less the hash that `datasets` adds.
fn shard_by_name(stem: &str) -> Option<Shard> {
    static NUMBERS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[-_.]?([0-9]+)[-_]of[-_]([0-9]{1,9})(-[0-9a-f]{16})?").expect("it is valid")
    });
    let numbers = NUMBERS.captures_iter(stem).last()?;
    let (index, count, span) =
        (numbers[1].parse().ok()?, numbers[2].parse().ok()?, numbers.get(0)?);
    let set = [&stem[..span.start()], &stem[span.end()..]].concat();
    (index <= count).then_some(Shard { set, index, count })
}
