//! From a folder or a glob to the files that are meant: data, of one split, and each once.

mod card;
mod layout;
mod merges;
mod naming;
mod repeats;
mod shards;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use trainio_core::{Error, ErrorKind, Result, display, parallel};
use trainio_store::Location;
use trainio_store::naming::Split;

use crate::names::{self, Role};
use crate::{Format, Input, InputFile, ReadOptions, short_list};

const ONE_BY_ONE: &str = "name the files one by one if this is meant";

/// What one of the user's inputs stands for.
#[derive(Default)]
pub(crate) struct Found {
    /// The files to read. Pipes are not opened yet.
    pub files: Vec<(Location, Option<InputFile>)>,
    /// Files that are not data.
    pub passed_over: Vec<Location>,
    pub notes: Vec<String>,
    /// Whether it is a folder or a glob, and so has splits to choose from.
    pub is_folder: bool,
    /// Whether `--subset` chose among its files.
    pub has_subset: bool,
}

/// What is known of a file before a split is chosen. Files of other splits are never opened.
enum Look {
    NotData,
    Data,
    /// Its name did not show whether it is data.
    Opened(InputFile),
}

/// Finds the files of `pattern`, which is a file, a folder or a glob.
pub(crate) fn find(pattern: &str, options: &ReadOptions) -> Result<Found> {
    let (given, mut in_folders) = (Location::parse(pattern)?, HashSet::new());
    let mut locations = trainio_store::expand_location(&given, &mut |location| {
        in_folders.insert(location.clone());
        true
    })?;
    // `data/**/*` matches a file both by its own name and by its folder's.
    let mut seen = HashSet::new();
    locations.retain(|location| seen.insert(location.clone()));
    let mut found = Found { is_folder: locations != [given.clone()], ..Found::default() };

    // `data/*` means the folder, but `data/*.md` means those files.
    let is_broad = pattern == "*" || pattern.ends_with("/*");
    let looks = map_files(given.is_local(), &locations, |location| {
        let is_named = !is_broad && !in_folders.contains(location);
        if is_named { Ok(Look::Data) } else { look_in_folder(location, options) }
    })?;
    for (location, look) in locations.into_iter().zip(looks) {
        match look {
            Look::NotData => found.passed_over.push(location),
            Look::Data => found.files.push((location, None)),
            Look::Opened(file) => found.files.push((location, Some(file))),
        }
    }
    if found.files.is_empty() {
        let names = display::names(found.passed_over.iter().map(Location::file_name));
        return Err(Error::bad_input(format!("`{pattern}` holds no data file; found {names}"))
            .with_hint("name the files themselves, or pass `--input-format` or `--encoding`"));
    }
    if found.is_folder {
        found.choose(&given, options)?;
    }
    found.files = map_files(given.is_local(), &found.files, |(location, file)| {
        let file = match file {
            None if !location.is_stream() => Some(InputFile::open(location, options)?),
            _ => file.clone(),
        };
        Ok((location.clone(), file))
    })?;
    Ok(found)
}

impl Found {
    /// Keeps the files of one subset and split.
    fn choose(&mut self, given: &Location, options: &ReadOptions) -> Result<()> {
        let root = trainio_store::glob_root(given)?;
        let paths: Vec<_> = self.files.iter().map(|(it, _)| it.path_below(&root)).collect();
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        let layout = card::layout(&root, &paths)?.unwrap_or_else(|| naming::layout(&paths));
        let asked_for = format!("{}/{}", root.file_name(), given.path_below(&root));

        let subset = layout.subset(options.subset.as_deref()).map_err(|it| it.at(given))?;
        self.has_subset = subset.is_some();
        let subset = subset.unwrap_or(&layout.whole);
        let chosen = subset.files(options, &asked_for, &paths).map_err(|it| it.at(given))?;
        let chosen_paths: Vec<_> = chosen.iter().map(|&file| paths[file]).collect();
        shards::check(&chosen_paths).map_err(|it| it.at(given))?;

        let in_splits: HashSet<_> = layout.whole.splits.values().flatten().collect();
        if options.subset.is_none()
            && subset.splits.values().flatten().collect::<HashSet<_>>() != in_splits
        {
            let all = display::names(layout.subsets.iter().map(|subset| &subset.name));
            let name = &subset.name;
            self.notes
                .push(format!("read the default subset `{name}` of `{given}`, which has {all}"));
        }
        let is_stray = |file: &usize| !chosen.contains(file) && !in_splits.contains(file);
        let strays: Vec<_> =
            (0..paths.len()).filter(is_stray).map(|it| &self.files[it].0).collect();
        if !strays.is_empty() {
            self.notes.push(format!("passed over as part of no split: {}", short_list(&strays)));
        }
        let mut numbers = 0..;
        self.files.retain(|_| numbers.next().is_some_and(|file| chosen.contains(&file)));
        Ok(())
    }
}

/// Refuses `files` of `input`, which one folder or glob brought in, if they hold some rows twice.
pub(crate) fn check_repeats(input: &Input, files: Range<usize>) -> Result<()> {
    repeats::check(input, files.clone())?;
    merges::check(input, files)
}

/// The files of the inputs so far: which input had each, and whether that is a folder or glob.
#[derive(Default)]
pub(crate) struct Overlaps<'a>(HashMap<Location, (&'a str, bool)>);

impl<'a> Overlaps<'a> {
    /// Refuses a file that another input has too, unless the user repeated its name.
    pub fn add(&mut self, pattern: &'a str, found: &Found) -> Result<()> {
        for (file, _) in &found.files {
            let earlier = self.0.insert(file.absolute()?, (pattern, found.is_folder));
            if earlier.is_some_and(|it| it.0 != pattern && (it.1 || found.is_folder)) {
                return Err(repeats::read_twice(format!(
                    "two inputs hold `{file}`, and one of them is a folder or glob"
                )));
            }
        }
        Ok(())
    }
}

/// A note if the names of the user's inputs show several splits. A shell may have made them from a glob.
pub(crate) fn mixed_splits_note(inputs: &[Location]) -> Option<String> {
    let splits = inputs.iter().filter_map(|input| Split::of(&input.file_name()));
    let splits: BTreeSet<_> = splits.map(Split::name).collect();
    (splits.len() > 1).then(|| format!("read several splits together: {}", display::names(splits)))
}

fn look_in_folder(location: &Location, options: &ReadOptions) -> Result<Look> {
    Ok(match names::role(location) {
        Role::Description => Look::NotData,
        _ if location.is_stream() || is_packing_metadata(location) => Look::NotData,
        role if role == Role::Data || options.format.is_some() => Look::Data,
        Role::Unnamed => match InputFile::open(location, options) {
            Ok(file) if file.format != Format::Text => Look::Opened(file),
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => Look::NotData,
        },
        Role::Data | Role::Other => Look::NotData,
    })
}

/// Whether this is the file that `pack` writes beside NeMo's packs.
fn is_packing_metadata(location: &Location) -> bool {
    let head = || location.open().and_then(|it| it.read_range(0..it.num_bytes().min(512)));
    location.file_name().ends_with("_metadata.jsonl")
        && head().is_ok_and(|it| memchr::memmem::find(&it, b"\"max_samples_per_bin\"").is_some())
}

/// Runs `work` for each file. Remote files go side by side, because each waits for the network.
fn map_files<T: Sync, R: Send>(
    is_local: bool,
    files: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (num_threads, mut results) = (if is_local { 1 } else { 16 }, Vec::new());
    let keep = |result| {
        results.push(result);
        Ok(())
    };
    parallel::for_each_ordered(num_threads, files.iter().map(Ok), || (), |(), it| work(it), keep)?;
    Ok(results)
}
