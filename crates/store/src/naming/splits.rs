//! Finds each file's split from the words in file and folder names, following the `datasets`
//! library.
//!
//! Where that library would put validation data into `train`, these rules are stricter. They know
//! more words, ignore letter case, and see `training_data/val.jsonl` as validation data.

use std::collections::{BTreeSet, HashMap};

/// Words that add nothing to the name of a split, as in `testset` and `test_data`.
const FILLERS: [&str; 5] = ["dataset", "set", "data", "split", "of"];

/// One of the usual splits of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Split {
    /// Training data.
    Train,
    /// Validation data.
    Validation,
    /// Test data.
    Test,
}

impl Split {
    /// Its name in the `datasets` library.
    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }

    /// Whether it must not be trained on.
    pub fn is_held_out(self) -> bool {
        self != Self::Train
    }

    /// The split that one word stands for, such as `val` or `TestSet`.
    pub fn of_word(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        match FILLERS.iter().find_map(|filler| word.strip_suffix(filler)).unwrap_or(&word) {
            "train" | "training" => Some(Self::Train),
            "validation" | "valid" | "val" | "dev" => Some(Self::Validation),
            "test" | "testing" | "eval" | "evaluation" | "devtest" | "heldout" | "holdout" => {
                Some(Self::Test)
            }
            _ => None,
        }
    }

    /// The splits that `name` mentions, in order.
    pub fn all_in(name: &str) -> Vec<Self> {
        let mut previous = "";
        let split = |word| {
            let before = std::mem::replace(&mut previous, word);
            match word.eq_ignore_ascii_case("out") {
                true => Self::of_word(&format!("{before}out")),
                false => Self::of_word(word),
            }
        };
        words(name).filter_map(split).collect()
    }

    /// The split of `name`. A held-out word wins, so `train_data_val` is validation data.
    pub fn of(name: &str) -> Option<Self> {
        Self::all_in(name).into_iter().max_by_key(|split| split.is_held_out())
    }
}

/// The runs of letters in `name`.
pub fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty())
}

/// The second word of a name such as `test_utils` or `dev_blogs`, which may say what the text is
/// about rather than which split it is.
pub fn topic(name: &str) -> Option<&str> {
    let mut words = words(name.split('.').next()?);
    let (first, second) = (words.next()?, words.next()?);
    let is_among = |word: &str, list: &[&str]| list.iter().any(|it| it.eq_ignore_ascii_case(word));
    let is_topic = is_among(first, &["test", "dev"]) && !is_among(second, &FILLERS);
    (is_topic && Split::all_in(name).len() == 1).then_some(second)
}

/// `a/b/c` as `a/b` and `c`.
pub fn folder_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The split of a file.
#[derive(Clone, Copy, Debug)]
pub struct Label<'a> {
    /// Which it is.
    pub split: Split,
    /// The folder whose split it is: `en` for `en/test.jsonl` and for `en/test/a.jsonl`.
    pub folder: &'a str,
    /// Whether the split comes from a folder's name rather than from the file's own name.
    pub is_by_folder: bool,
}

/// The split of each of `paths`, which are relative to one folder.
pub fn labels<'a>(paths: &[&'a str]) -> Vec<Option<Label<'a>>> {
    let folders = Folders::new(paths);
    let by_folder: Vec<_> = paths.iter().map(|path| folders.label(path)).collect();
    let has_held_out_folder = by_folder.iter().flatten().any(|it| it.0.split.is_held_out());
    let label = |(path, by_folder): (&&'a str, Option<(Label<'a>, bool)>)| {
        let (folder, name) = folder_and_name(path);
        let Some(split) = Split::of(name) else { return by_folder.map(|it| it.0) };
        let own = Label { split, folder, is_by_folder: false };
        let Some((outer, holds_several)) = by_folder else { return Some(own) };
        let name_wins = match outer.split {
            // Beside `test/`, `train/test_utils.jsonl` is training data.
            Split::Train => !(has_held_out_folder && topic(name).is_some()),
            _ => holds_several,
        };
        let name_wins = name_wins && split.is_held_out();
        Some(if name_wins { Label { folder: outer.folder, ..own } } else { outer })
    };
    paths.iter().zip(by_folder).map(label).collect()
}

/// For each folder that is named like a split: that split, and the splits that the names inside it
/// mention.
struct Folders<'a>(HashMap<&'a str, (Split, BTreeSet<Split>)>);

impl<'a> Folders<'a> {
    fn new(paths: &[&'a str]) -> Self {
        let mut folders = HashMap::new();
        for path in paths {
            for folder in folders_of(path) {
                let Some(split) = Split::of(folder_and_name(folder).1) else { continue };
                let (_, inside) = folders.entry(folder).or_insert((split, BTreeSet::new()));
                let rest = &path[folder.len() + 1..];
                // What lies deeper in a training folder is training data unless it says otherwise.
                if split.is_held_out() || !rest.contains('/') {
                    inside.extend(rest.split('/').filter_map(Split::of));
                }
            }
        }
        for folder in paths.first().into_iter().flat_map(|path| folders_of(path)) {
            // A name such as `train_test_split` says nothing if all files are in that folder.
            let named = BTreeSet::from_iter(Split::all_in(folder_and_name(folder).1));
            let holds = |path: &&str| folders_of(path).any(|it| it == folder);
            if named.len() > 1 && paths.iter().all(holds) {
                folders.remove(folder);
            }
        }
        // With training data and held-out data of its own, a folder is a subset and not a split.
        folders.retain(|_, (_, inside)| inside.len() < 2 || !inside.contains(&Split::Train));
        Self(folders)
    }

    /// The label that its folders give to `path`, and whether that folder holds several splits.
    fn label(&self, path: &'a str) -> Option<(Label<'a>, bool)> {
        let labels = folders_of(path).filter_map(|folder| {
            let (split, inside) = self.0.get(folder)?;
            let folder = folder_and_name(folder).0;
            Some((Label { split: *split, folder, is_by_folder: true }, inside.len() > 1))
        });
        labels.max_by_key(|(label, _)| label.split.is_held_out())
    }
}

/// `a` and `a/b` for `a/b/c`.
fn folders_of(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(at, _)| &path[..at])
}
