//! Refuses a folder or glob whose files do not belong in one source.
//!
//! A folder often holds extra files: shards beside their merged file, a copy, or the validation
//! file. Reading it as one source silently repeats data or trains on validation data. The checks
//! here use file names and metadata, and each format's module compares the content. Files that the
//! user named one by one are never refused.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};
use trainio_store::naming::{self, Missing, Piece, Shard, ShardFault, Split};
use trainio_store::{Fingerprint, Location};

/// One file of a source.
pub(crate) struct Member<'a> {
    pub location: &'a Location,
    /// The file's name without its extension.
    pub stem: String,
    /// Whether the user named this file itself, rather than a folder or glob that holds it.
    pub is_named: bool,
    /// Whether it is a validation or a training file, if its metadata says so.
    pub is_validation: Option<bool>,
    /// Which shard it is, if its metadata says so.
    pub shard: Option<Shard>,
}

/// The files of one source.
pub(crate) struct SourceCheck<'a> {
    pub members: Vec<Member<'a>>,
    /// How to name files one by one, as an example for the hint.
    pub list_example: &'static str,
}

impl SourceCheck<'_> {
    /// The indices of the files that came from a folder or glob.
    pub(crate) fn expanded(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.members.len()).filter(|&at| !self.members[at].is_named)
    }

    /// Refuses training files beside validation or test files.
    pub(crate) fn check_splits(&self) -> Result<()> {
        let paths: Vec<_> =
            self.expanded().map(|at| self.members[at].location.to_string()).collect();
        let below = below_common_folder(&paths);
        let (mut held_out, mut training) = (Vec::new(), Vec::new());
        for ((at, path), by_name) in self.expanded().zip(&below).zip(held_out_by_name(&below)) {
            match self.members[at].is_validation.unwrap_or(by_name) {
                true => held_out.push(path),
                false => training.push(path),
            }
        }
        let Some(first) = self.expanded().next() else { return Ok(()) };
        if held_out.is_empty() || training.is_empty() {
            return Ok(());
        }
        let folder = paths[0].strip_suffix(below[0]);
        let folder = match folder.filter(|folder| !folder.is_empty()) {
            Some(folder) => folder.to_owned(),
            None => self.members[first].location.parent().to_string(),
        };
        let message = format!(
            "the files in `{folder}` mix training data ({}) with validation or test data ({})",
            names(training),
            names(held_out),
        );
        Err(self.refusal(message, "give each split its own files, folder or glob"))
    }

    /// Refuses a training folder or glob that holds one of the `held_out` files. Using exactly the
    /// same files for validation is allowed, since that must be deliberate.
    pub(crate) fn check_apart(&self, own: &[Fingerprint], held_out: &[Fingerprint]) -> Result<()> {
        let is_held_out = HashSet::<&Fingerprint>::from_iter(held_out);
        match self.expanded().find(|&at| is_held_out.contains(&own[at])) {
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
    pub(crate) fn check_shards(&self) -> Result<()> {
        let folders = self.members.iter().map(|it| it.location.parent().to_string());
        let folders: Vec<_> = folders.collect();
        let pieces = self.members.iter().zip(&folders).map(|(member, folder)| Piece {
            folder,
            stem: &member.stem,
            recorded: member.shard.as_ref(),
            is_named: member.is_named,
        });
        Err(match naming::shard_fault(&Vec::from_iter(pieces)) {
            None => return Ok(()),
            Some(ShardFault::Merged(a, b) | ShardFault::TwoSets(a, b)) => {
                self.repeated(a, b, "are named as two divisions of the same data")
            }
            Some(ShardFault::SameShard(a, b)) => self.repeated(a, b, "are named as the same shard"),
            Some(ShardFault::Incomplete(at, missing)) => self.incomplete(at, missing),
        })
    }

    /// Refuses a named file that a folder or glob also brought in. Empty files have no `contents`.
    pub(crate) fn check_named(&self, contents: &[Option<Fingerprint>]) -> Result<()> {
        let found: HashMap<_, _> =
            self.expanded().filter_map(|at| Some((contents[at]?, at))).collect();
        for (member, content) in self.members.iter().zip(contents).filter(|it| it.0.is_named) {
            if let Some(&at) = content.and_then(|content| found.get(&content)) {
                let message = format!(
                    "`{}` is named, and a folder or glob holds it too as `{}`, so it would be read twice",
                    member.location, self.members[at].location,
                );
                return Err(self.refusal(message, "leave out its name"));
            }
        }
        Ok(())
    }

    /// Refuses two files with the same key. `relation` ends the sentence "`a` and `b` ...".
    pub(crate) fn check_distinct<K: Eq + Hash>(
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
    pub(crate) fn contained(&self, part: usize, whole: usize) -> Error {
        self.repeated(part, whole, "overlap: the second holds all of the first, as a merge does")
    }

    fn repeated(&self, first: usize, second: usize, relation: &str) -> Error {
        let [first, second] = [first, second].map(|at| self.members[at].location);
        let message = format!("`{first}` and `{second}` {relation}, so data would be read twice");
        self.refusal(message, "move one of them away, or use a glob that matches only one")
    }

    fn incomplete(&self, at: usize, Missing { count, num_missing, first }: Missing) -> Error {
        let message = format!(
            "`{}` is one of {}, and the source lacks {num_missing} of them: {}{}",
            self.members[at].location,
            counted(count, "shard"),
            names(first.iter().map(|index| format!("{index}/{count}"))),
            if num_missing > first.len() as u64 { " and more" } else { "" },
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

/// Whether each path is named as validation or test data.
fn held_out_by_name(paths: &[&str]) -> Vec<bool> {
    let labels = naming::labels(paths);
    let has_train = labels.iter().flatten().any(|label| label.split == Split::Train);
    let names: Vec<_> = paths.iter().map(|path| naming::folder_and_name(path).1).collect();
    let first_words: HashSet<_> = names.iter().filter_map(|it| naming::words(it).next()).collect();
    // Beside `web`, `dev_blogs` is a corpus, unlike `dev_web` and Megatron's `dev_text_document`.
    let is_source = |name: &str| {
        let level = name.strip_suffix("_document").or(name.strip_suffix("_sentence"));
        let name = level.and_then(|it| it.rsplit_once('_')).map_or(name, |it| it.0);
        !has_train && naming::topic(name).is_some_and(|topic| !first_words.contains(topic))
    };
    let is_held_out = |(label, name): (Option<naming::Label>, &str)| match label {
        Some(label) if label.split == Split::Validation => label.is_by_folder || !is_source(name),
        label => label.is_some_and(|label| label.split.is_held_out()),
    };
    labels.into_iter().zip(names).map(is_held_out).collect()
}

/// Each path without the folders that all of them share, whose names say nothing about splits.
fn below_common_folder(paths: &[String]) -> Vec<&str> {
    let Some(first) = paths.first() else { return Vec::new() };
    let mut ends = first.rmatch_indices('/').map(|(at, _)| at + 1);
    let end = ends.find(|&end| paths.iter().all(|path| path.starts_with(&first[..end])));
    paths.iter().map(|path| &path[end.unwrap_or(0)..]).collect()
}
