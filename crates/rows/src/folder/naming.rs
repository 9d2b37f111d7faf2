//! Infers splits and subsets from file and folder names, where no README describes them.

use std::collections::{BTreeMap, BTreeSet};

use trainio_store::naming::{self, ShardName, Split, folder_and_name, words};

use super::layout::{ALL, DEFAULT, Layout, Subset, TRAIN, is_held_out};

/// A file's split, which may have any name, and the folder whose split it is.
#[derive(Clone, Copy)]
struct Label<'a> {
    split: &'a str,
    folder: &'a str,
}

/// The `SPLIT` of `SPLIT-00000-of-00002.parquet`, which is how `push_to_hub` names its files.
fn pushed_split(name: &str) -> Option<&str> {
    let shard = ShardName::of(name).filter(|shard| shard.num_digits == 5)?;
    let is_allowed = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
    shard.before.strip_suffix('-').filter(|it| !it.is_empty() && it.chars().all(is_allowed))
}

fn labels<'a>(paths: &[&'a str]) -> Vec<Option<Label<'a>>> {
    // In these folders any name before the numbers is a split, such as `train_sft` or `unlabeled`.
    let pushed_folders = paths.iter().filter_map(|path| {
        let (folder, name) = folder_and_name(path);
        let first_word = words(pushed_split(name)?).next().and_then(Split::of_word);
        (folder == "data" || first_word.is_some()).then_some(folder)
    });
    let pushed_folders: BTreeSet<_> = pushed_folders.collect();
    let usual = naming::labels(paths);
    let folders_decide = usual.iter().flatten().any(|it| it.is_by_folder && it.split.is_held_out());
    let label = |(path, usual): (&&'a str, Option<naming::Label<'a>>)| {
        let (folder, name) = folder_and_name(path);
        let is_own_name = |split: &&str| {
            let may_decide = !(folders_decide && usual.is_some_and(|it| it.is_by_folder));
            let is_unusual = Split::of(name).is_none() || words(split).count() > 1;
            may_decide && pushed_folders.contains(folder) && (folder == "data" || is_unusual)
        };
        let split = pushed_split(name).filter(is_own_name).or(usual.map(|it| it.split.name()))?;
        Some(Label { split, folder: usual.map_or(folder, |it| it.folder) })
    };
    paths.iter().zip(usual).map(label).collect()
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
    if !subset.others.is_empty() && subset.splits.keys().all(|split| is_held_out(split)) {
        subset.splits.insert(TRAIN.to_owned(), std::mem::take(&mut subset.others));
    }
    subset
}

/// The splits of `files`, which are pairs of a number and a path below the subset's folder.
pub(super) fn subset(name: &str, files: &[(usize, &str)]) -> Subset {
    let (numbers, paths): (Vec<_>, Vec<_>) = files.iter().copied().unzip();
    gather(name, numbers.into_iter().zip(labels(&paths)))
}

/// The layout of a folder that no README describes. Each folder with splits in it is a subset.
pub(super) fn layout(paths: &[&str]) -> Layout {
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

    // `wiki/train.jsonl` and `books/train.jsonl` are parts of one corpus, and are read together.
    // The user must choose a subset if folders share a split, and either have several splits or
    // were written by `push_to_hub`.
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
