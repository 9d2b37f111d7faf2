//! Chooses the files to read from a folder or glob: only data files, of one split, and each once.

mod card;
mod hub;
mod layout;
mod merges;
mod naming;
mod repeats;
mod saved;
mod shards;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use trainio_core::{Error, ErrorKind, Progress, Result, display, parallel};
use trainio_store::Location;
use trainio_store::naming::Split;

use crate::names::{self, Role};
use crate::{Format, Input, InputFile, ReadOptions, short_list};

const NAME_FILES_HINT: &str = "name the files one by one if this is meant";

/// The files that one of the user's inputs expands to.
#[derive(Default)]
pub(crate) struct Found {
    /// For a data set on the Hub, its folder in the cache and the name of its commit.
    snapshot: Option<(Location, String)>,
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
enum FileKind {
    NotData,
    Data,
    /// Its name did not show whether it is data.
    Opened(Box<InputFile>),
}

/// Finds the files of `pattern`, which is a file, a folder, a glob or a data set on the Hub.
pub(crate) fn find(pattern: &str, options: &ReadOptions, progress: &dyn Progress) -> Result<Found> {
    let mut found = match pattern.starts_with("hf://") {
        true => hub::download(pattern, options, progress)?,
        false => find_stored(pattern, options)?,
    };
    let is_local = found.files.iter().all(|(location, _)| location.is_local());
    found.files = map_files(is_local, &found.files, |(location, file)| {
        let mut file = match file {
            None if !location.is_stream() => Some(InputFile::open(location, options)?),
            _ => file.clone(),
        };
        if let Some((file, (root, name))) = file.as_mut().zip(found.snapshot.as_ref()) {
            file.hub_name = Some(format!("{name}/{}", location.path_below(root)));
        }
        Ok((location.clone(), file))
    })?;
    Ok(found)
}

fn find_stored(pattern: &str, options: &ReadOptions) -> Result<Found> {
    let (given, mut in_folders) = (Location::parse(pattern)?, HashSet::new());
    let mut locations = trainio_store::expand_location(&given, &mut |location| {
        in_folders.insert(location.clone());
        true
    })?;
    // `data/**/*` matches a file both by its own name and by its folder's.
    let mut seen = HashSet::new();
    locations.retain(|location| seen.insert(location.clone()));
    let mut found = Found { is_folder: locations != [given.clone()], ..Found::default() };

    // `data/*` is treated like the folder, whose files are filtered, but `data/*.md` selects
    // exactly those files.
    let is_broad = pattern == "*" || pattern.ends_with("/*");
    let kinds = map_files(given.is_local(), &locations, |location| {
        let is_named = !is_broad && !in_folders.contains(location);
        if is_named { Ok(FileKind::Data) } else { classify(location, options) }
    })?;
    for (location, kind) in locations.into_iter().zip(kinds) {
        match kind {
            FileKind::NotData => found.passed_over.push(location),
            FileKind::Data => found.files.push((location, None)),
            FileKind::Opened(file) => found.files.push((location, Some(*file))),
        }
    }
    found.fall_back_on_workbooks();
    if found.files.is_empty() {
        let names = display::names(found.passed_over.iter().map(Location::file_name));
        return Err(Error::bad_input(format!("`{pattern}` holds no data file; found {names}"))
            .with_hint("name the files themselves, or pass `--input-format` or `--encoding`"));
    }
    if found.is_folder {
        saved::keep_listed(&mut found, Location::try_exists)?;
        let root = trainio_store::glob_root(&given)?;
        let asked_for = format!("{}/{}", root.file_name(), given.path_below(&root));
        found.choose(&given.to_string(), (&root, &asked_for), options)?;
    }
    Ok(found)
}

impl Found {
    fn fall_back_on_workbooks(&mut self) {
        if self.files.is_empty() {
            let workbooks = self.passed_over.extract_if(.., |it| names::role(it) == Role::Workbook);
            self.files = workbooks.map(|location| (location, None)).collect();
        }
    }

    /// Keeps the files of one subset and split. They lie below `root`, and `asked_for` is the end of
    /// the name that the user has `given`.
    fn choose(
        &mut self,
        given: &str,
        (root, asked_for): (&Location, &str),
        options: &ReadOptions,
    ) -> Result<()> {
        let paths: Vec<_> = self.files.iter().map(|(it, _)| it.path_below(root)).collect();
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        let described = match saved::layout(root, &paths)? {
            None => card::layout(root, &paths)?,
            layout => layout,
        };
        let layout = described.unwrap_or_else(|| naming::layout(&paths));
        let options = &if options.is_test_data { layout.test_options() } else { options.clone() };

        let subset = layout.subset(options.subset.as_deref()).map_err(|it| it.at(given))?;
        self.has_subset = subset.is_some();
        let subset = subset.unwrap_or(&layout.whole);
        let chosen = subset.files(options, asked_for, &paths).map_err(|it| it.at(given))?;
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

/// Refuses `files` of `input`, which came from one folder or glob, if they hold some rows twice.
pub(crate) fn check_repeats(input: &Input, files: Range<usize>) -> Result<()> {
    repeats::check(input, files.clone())?;
    merges::check(input, files)
}

/// The files of the inputs so far: which input had each, and whether that is a folder or glob.
#[derive(Default)]
pub(crate) struct Overlaps<'a>(HashMap<Location, (&'a str, bool)>);

impl<'a> Overlaps<'a> {
    /// Refuses a file that another input has too, unless the user repeated its name.
    pub(crate) fn add(&mut self, pattern: &'a str, found: &Found) -> Result<()> {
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

/// A note if the names of the user's inputs show several splits. The user may not have meant that,
/// because a shell may have expanded a glob into them.
pub(crate) fn mixed_splits_note(inputs: &[Location]) -> Option<String> {
    let splits = inputs.iter().filter_map(|input| Split::of(&input.file_name()));
    let splits: BTreeSet<_> = splits.map(Split::name).collect();
    (splits.len() > 1).then(|| format!("read several splits together: {}", display::names(splits)))
}

fn classify(location: &Location, options: &ReadOptions) -> Result<FileKind> {
    Ok(match names::role(location) {
        Role::Description => FileKind::NotData,
        _ if location.is_stream() || is_packing_metadata(location) => FileKind::NotData,
        role if role == Role::Data || options.input_format.is_some() => FileKind::Data,
        Role::Unnamed => match InputFile::open(location, options) {
            Ok(file) if file.format != Format::Text => FileKind::Opened(file.into()),
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => FileKind::NotData,
        },
        Role::Data | Role::Workbook | Role::Other => FileKind::NotData,
    })
}

/// Whether this is the file that `pack` writes beside NeMo's packs.
fn is_packing_metadata(location: &Location) -> bool {
    let head = || location.open().and_then(|it| it.read_range(0..it.num_bytes().min(512)));
    location.file_name().ends_with("_metadata.jsonl")
        && head().is_ok_and(|it| memchr::memmem::find(&it, b"\"max_samples_per_bin\"").is_some())
}

/// Runs `work` for each file. Remote files are handled concurrently, because each waits for the
/// network.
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
