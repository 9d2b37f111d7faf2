//! Splits and subsets by the names of files and folders, following the `datasets` library.
//!
//! Where that library would put validation data into `train`, these rules are stricter: they ignore
//! letter case, and they see `training_data/val.jsonl` as validation data.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{ALL, DEFAULT, Layout, Subset, TRAIN};
use super::shards::ShardName;

const KEYWORDS: [(&str, &[&str]); 3] = [
    (TRAIN, &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The split that each word of `name` stands for, if it stands for one.
fn words(name: &str) -> impl Iterator<Item = Option<&'static str>> {
    let is_separator = |c: char| c.is_ascii_digit() || "-._ /*?[]".contains(c);
    name.split(is_separator).filter(|word| !word.is_empty()).map(|word| {
        let is_word = |keyword: &&str| keyword.eq_ignore_ascii_case(word);
        KEYWORDS.iter().find(|(_, keywords)| keywords.iter().any(is_word)).map(|it| it.0)
    })
}

/// The usual splits that `name` mentions: `train`, `validation` and `test`.
pub fn splits_in(name: &str) -> impl Iterator<Item = &'static str> {
    words(name).flatten()
}

/// `validation` or `test`, if `name` mentions one of them.
pub fn held_out(name: &str) -> Option<&'static str> {
    splits_in(name).filter(|&split| split != TRAIN).last()
}

/// A file's split, and the folder above the name that gives it.
#[derive(Clone, Copy)]
struct Label<'a> {
    split: &'a str,
    folder: &'a str,
}

fn folder_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The `SPLIT` of `SPLIT-00000-of-00002.parquet`, which is how `push_to_hub` names its files.
fn pushed_split(name: &str) -> Option<&str> {
    let shard = ShardName::of(name).filter(|shard| shard.num_digits == 5)?;
    let is_allowed = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
    shard.before.strip_suffix('-').filter(|it| !it.is_empty() && it.chars().all(is_allowed))
}

/// By the innermost folder that names one split. A name such as `train_test_split` names none.
fn by_folder(path: &str) -> Option<Label<'_>> {
    let mut folder = folder_and_name(path).0;
    while !folder.is_empty() {
        let (above, name) = folder_and_name(folder);
        if let [split] = Vec::from_iter(BTreeSet::from_iter(splits_in(name)))[..] {
            return Some(Label { split, folder: above });
        }
        folder = above;
    }
    None
}

fn labels<'a>(paths: &[&'a str]) -> Vec<Option<Label<'a>>> {
    // In these folders any name before the numbers is a split, such as `train_sft` or `unlabeled`.
    let pushed_folders = paths.iter().filter_map(|path| {
        let (folder, name) = folder_and_name(path);
        let first_word = words(pushed_split(name)?).next().flatten();
        (folder == "data" || first_word.is_some()).then_some(folder)
    });
    let pushed_folders: BTreeSet<_> = pushed_folders.collect();
    let by_name = |path: &'a str| {
        let (folder, name) = folder_and_name(path);
        let keyword = held_out(name).or_else(|| splits_in(name).next());
        let is_own_name =
            |split: &&str| folder == "data" || keyword.is_none() || words(split).count() > 1;
        let pushed = pushed_split(name).filter(|_| pushed_folders.contains(folder));
        Some(Label { split: pushed.filter(is_own_name).or(keyword)?, folder })
    };
    let folder_splits: BTreeSet<_> =
        paths.iter().filter_map(|path| Some(by_folder(path)?.split)).collect();
    let folders_decide = folder_splits.iter().any(|&split| split != TRAIN);
    let label = |path: &&'a str| match (by_folder(path), by_name(path)) {
        (Some(folder), Some(name)) if !folders_decide && name.split != TRAIN => {
            Some(Label { folder: folder.folder, ..name })
        }
        (folder, name) => folder.or(name),
    };
    paths.iter().map(label).collect()
}

fn gather<'a>(name: &str, files: impl Iterator<Item = (usize, Option<Label<'a>>)>) -> Subset {
    let mut subset = Subset::named(name);
    for (file, label) in files {
        match label {
            Some(label) => subset.splits.entry(label.split.to_owned()).or_default().push(file),
            None => subset.others.push(file),
        }
    }
    // Beside `chats_valid.jsonl`, `chats.jsonl` is the training file.
    if !subset.others.is_empty() && subset.splits.keys().all(|split| held_out(split).is_some()) {
        subset.splits.insert(TRAIN.to_owned(), std::mem::take(&mut subset.others));
    }
    subset
}

/// The splits of `files`, which are pairs of a number and a path below the subset's folder.
pub fn subset(name: &str, files: &[(usize, &str)]) -> Subset {
    let (numbers, paths): (Vec<_>, Vec<_>) = files.iter().copied().unzip();
    gather(name, numbers.into_iter().zip(labels(&paths)))
}

/// The layout of a folder that no README describes. Each folder with splits in it is a subset.
pub fn layout(paths: &[&str]) -> Layout {
    let labels = labels(paths);
    let whole = gather(ALL, labels.iter().copied().enumerate());
    let mut folders: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (file, label) in labels.iter().enumerate() {
        let folder = label.map_or(folder_and_name(paths[file]).0, |label| label.folder);
        folders.entry(folder).or_default().push(file);
    }
    folders.retain(|_, files| files.iter().any(|&file| labels[file].is_some()));
    let is_all_in_data = folders.keys().all(|folder| folder.starts_with("data/"));
    let subsets = folders.iter().map(|(&folder, files)| {
        let name = match folder {
            "" if folders.contains_key("data") => ".",
            "" | "data" => DEFAULT,
            _ if is_all_in_data => &folder["data/".len()..],
            _ => folder.strip_suffix("/data").unwrap_or(folder),
        };
        gather(name, files.iter().map(|&file| (file, labels[file])))
    });
    let subsets: Vec<_> = subsets.collect();

    // `wiki/train.jsonl` and `books/train.jsonl` are parts of one corpus. Folders are alternatives
    // if they share a split, and either have several splits or were written by `push_to_hub`.
    let is_pushed = |file: usize| {
        labels[file].is_some() && pushed_split(folder_and_name(paths[file]).1).is_some()
    };
    let num_splits: usize = subsets.iter().map(|subset| subset.splits.len()).sum();
    let needs_choice = num_splits > whole.splits.len()
        && (num_splits > subsets.len() || (0..paths.len()).any(is_pushed));
    let has_pushed_data = folders.get("data").is_some_and(|it| it.iter().any(|&it| is_pushed(it)));
    let default = if needs_choice { has_pushed_data.then_some(DEFAULT) } else { Some(ALL) };
    Layout { subsets, whole, default: default.map(str::to_owned) }
}
