//! The files of a job: which they are, and what each holds.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result, display};
use trainio_store::{Fingerprint, Location, Source};

use crate::decode::{Compression, Decoded};
use crate::detect::detect;
use crate::folder::{self, Found};
use crate::limits::Sizes;
use crate::place::LineCounts;
use crate::table::Dialect;
use crate::{Format, ReadOptions, lines, names, parquet};

/// The name that stands for standard input.
const STDIN: &str = "-";

/// The files that a job reads, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    files: Vec<InputFile>,
    passed_over: Vec<Location>,
    /// Notes on how the files were chosen.
    folder_notes: Vec<String>,
    pub(crate) options: ReadOptions,
    #[serde(skip)]
    pub(crate) sizes: Sizes,
    #[serde(skip)]
    pub(crate) line_counts: LineCounts,
    #[serde(skip)]
    pub(crate) kept: Kept,
    #[serde(skip)]
    last_object: Arc<Mutex<Option<Source>>>,
}

/// One file of an [`Input`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputFile {
    /// Where it is; `<stdin>` for standard input.
    pub location: Location,
    /// Its size as stored; unknown for a pipe.
    pub num_bytes: Option<u64>,
    /// How it holds its rows.
    pub format: Format,
    /// How it is compressed as a whole.
    pub compression: Option<Compression>,
    /// Whether its text is in another encoding than UTF-8.
    pub is_transcoded: bool,
    /// Equal for files that may be copies: a hash of the first line, or the size of Parquet.
    #[serde(skip)]
    pub(crate) likeness: u64,
    pub(crate) is_empty: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) dialect: Option<Dialect>,
}

/// Files that stay open between calls.
#[derive(Default)]
pub(crate) struct OpenFiles {
    /// By file index. Their first bytes have been read, and cannot be read again.
    pub pipes: HashMap<usize, Decoded>,
    /// The last Parquet file and its index, so that its parts share one reading of its footer.
    pub parquet: Option<(usize, Arc<parquet::File>)>,
}

#[derive(Clone, Default)]
pub(crate) struct Kept(Arc<Mutex<OpenFiles>>);

impl Kept {
    pub fn lock(&self) -> MutexGuard<'_, OpenFiles> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kept")
    }
}

impl Input {
    /// Finds the files, globs and folders in `patterns`, where `-` is standard input.
    ///
    /// It reads the start of each file, so that one that cannot be read fails before any work.
    /// A folder or glob is refused if it mixes splits or subsets, lacks a shard or repeats a file.
    pub fn open(patterns: &[String], options: &ReadOptions) -> Result<Self> {
        if patterns.is_empty() {
            return Err(Error::usage("no input is given"));
        }
        if patterns.iter().filter(|pattern| *pattern == STDIN).count() > 1 {
            return Err(Error::usage("standard input (`-`) can be given only once"));
        }
        options.encoding()?;
        let mut input = Self {
            files: Vec::new(),
            passed_over: Vec::new(),
            folder_notes: Vec::new(),
            options: options.clone(),
            sizes: Sizes::default(),
            line_counts: LineCounts::default(),
            kept: Kept::default(),
            last_object: Arc::default(),
        };
        let (mut has_folder, mut has_subset, mut named) = (false, false, Vec::new());
        let mut overlaps = folder::Overlaps::default();
        for pattern in patterns {
            if pattern == STDIN {
                input.add_pipe(Location::parse("<stdin>")?, io::stdin())?;
                continue;
            }
            let found = folder::find(pattern, options)?;
            overlaps.add(pattern, &found)?;
            has_folder |= found.is_folder;
            has_subset |= found.has_subset;
            if !found.is_folder || options.split.is_none() {
                named.push(Location::parse(pattern)?);
            }
            input.add_found(found)?;
        }
        input.folder_notes.extend(folder::mixed_splits_note(&named));
        let flags =
            [("split", &options.split, has_folder), ("subset", &options.subset, has_subset)];
        for (flag, value, is_used) in flags {
            if let Some(name) = value.as_ref().filter(|_| !is_used) {
                let message = format!("`--{flag} {name}` selects nothing: no input has {flag}s");
                return Err(Error::usage(message).with_hint(format!(
                    "give the data set's folder or a glob in quotes, or leave out `--{flag}`"
                )));
            }
        }
        match &input.files[..] {
            files if files.iter().any(|file| !file.is_empty) => Ok(input),
            [file] => {
                Err(Error::bad_input("the input is empty: it has no rows").at(&file.location))
            }
            files => Err(Error::bad_input(format!(
                "the input is empty: there are no rows in {}",
                short_list(&files.iter().map(|file| &file.location).collect::<Vec<_>>())
            ))),
        }
    }

    fn add_found(&mut self, found: Found) -> Result<()> {
        let first = self.files.len();
        self.passed_over.extend(found.passed_over);
        self.folder_notes.extend(found.notes);
        for (location, file) in found.files {
            match file {
                Some(file) => self.files.push(file),
                None => {
                    let stream = location.open_stream()?;
                    self.add_pipe(location, stream)?;
                }
            }
        }
        folder::check_repeats(self, first..self.files.len())
    }

    fn add_pipe(
        &mut self,
        location: Location,
        stream: impl io::Read + Send + 'static,
    ) -> Result<()> {
        let decoded = Decoded::open(&location, stream, self.options.encoding()?)?;
        let file = InputFile::of(&location, None, &decoded, &self.options)?;
        self.kept.lock().pipes.insert(self.files.len(), decoded);
        self.files.push(file);
        Ok(())
    }

    /// The files, in reading order.
    pub fn files(&self) -> &[InputFile] {
        &self.files
    }

    /// Where the files are, for a report. [`short_list`] shortens the list for a terminal.
    pub fn locations(&self) -> Vec<Location> {
        self.files.iter().map(|file| file.location.clone()).collect()
    }

    /// Files in the given folders that are not data, such as `README.md`.
    pub fn passed_over(&self) -> &[Location] {
        &self.passed_over
    }

    /// Sentences for a report, about what was not read or may not have been meant.
    pub fn notes(&self) -> Vec<String> {
        let such = |is_such: &dyn Fn(&InputFile) -> bool| -> Vec<_> {
            self.files.iter().filter(|file| is_such(file)).map(|file| &file.location).collect()
        };
        let is_mixed = self.files.iter().any(|file| file.format != Format::Text);
        let is_surprising_text = |file: &InputFile| {
            let is_named_so = names::format_hint(&file.location) == Some(Format::Text);
            let is_expected = self.options.format.is_some() || is_named_so && !is_mixed;
            file.format == Format::Text && !file.is_empty && !is_expected
        };
        let has_titles = |file: &InputFile| file.dialect.is_some_and(|it| it.num_title_rows > 0);
        let is_surprising_rows = |file: &InputFile| {
            let is_named_text = names::format_hint(&file.location) == Some(Format::Text);
            is_named_text && file.format != Format::Text && self.options.format.is_none()
        };
        let mut seen = HashSet::new();
        let repeated = self.files.iter().map(|file| &file.location).filter(|it| !seen.insert(*it));
        let groups = [
            ("passed over as not data", self.passed_over.iter().collect()),
            ("found no rows in", such(&|file| file.is_empty)),
            ("read as plain text", such(&is_surprising_text)),
            ("read as JSON or a table, not as plain text", such(&is_surprising_rows)),
            ("read more than once", repeated.collect()),
            ("passed over the title rows above the header of", such(&has_titles)),
        ];
        let groups = groups.into_iter().filter(|(_, locations)| !locations.is_empty());
        let notes = groups.map(|(what, locations)| format!("{what}: {}", short_list(&locations)));
        notes.chain(self.folder_notes.iter().cloned()).collect()
    }

    /// The stored size of all files, unless one is a pipe.
    pub fn num_bytes(&self) -> Option<u64> {
        self.files.iter().map(|file| file.num_bytes).sum()
    }

    /// Whether the input can be read more than once, which a pipe cannot.
    pub fn is_repeatable(&self) -> bool {
        self.num_bytes().is_some()
    }

    /// Opens one of the files. Opening an object takes a request, so its parts share the last one.
    pub(crate) fn source(&self, file: &InputFile) -> Result<Source> {
        let last = || self.last_object.lock().unwrap_or_else(PoisonError::into_inner);
        if file.location.is_local() {
            return file.source();
        } else if let Some(source) = last().clone().filter(|it| *it.location() == file.location) {
            return Ok(source);
        }
        file.source().inspect(|source| *last() = Some(source.clone()))
    }

    /// The hash of each file's stored bytes. It advances `progress`, and begins no stage.
    pub fn fingerprints(&self, progress: &dyn Progress) -> Result<Vec<Fingerprint>> {
        self.files.iter().map(|file| file.source()?.fingerprint(progress)).collect()
    }
}

/// The first few paths and a count of the rest. Paths are not cut, because they differ at the end.
pub fn short_list(locations: &[impl fmt::Display]) -> String {
    const MAX_SHOWN: usize = 5;
    let shown: Vec<_> = locations.iter().take(MAX_SHOWN).map(|it| format!("`{it}`")).collect();
    match locations.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), display::grouped(more as u64)),
    }
}

impl InputFile {
    pub(crate) fn open(location: &Location, options: &ReadOptions) -> Result<Self> {
        let source = location.open()?;
        let stored = source.reader(0..source.num_bytes());
        let decoded = Decoded::open(location, stored, options.encoding()?)?;
        let mut file = Self::of(location, Some(source.num_bytes()), &decoded, options)?;
        if file.format == Format::Parquet {
            file.is_empty = parquet::is_empty(&source)?;
        }
        Ok(file)
    }

    fn of(
        location: &Location,
        num_bytes: Option<u64>,
        decoded: &Decoded,
        options: &ReadOptions,
    ) -> Result<Self> {
        let &Decoded { ref window, compression, encoding, is_marked, .. } = decoded;
        window.check()?;
        let detected = detect(
            window.view(),
            window.is_whole(),
            is_marked,
            names::format_hint(location),
            options,
        );
        let detected = detected.map_err(|error| error.at(location))?;
        if detected.format == Format::Parquet && (num_bytes.is_none() || compression.is_some()) {
            let message = "Parquet is read from its end, so it cannot be piped or compressed whole";
            return Err(Error::unsupported(message).at(location).with_hint("give the plain file"));
        }
        let (format, dialect, is_empty) = (detected.format, detected.dialect, detected.is_empty);
        let location = location.clone();
        let text = lines::trim_start(window.view());
        let likeness = match format {
            Format::Parquet => num_bytes.unwrap_or(0),
            _ => Fingerprint::of(&text[lines::all(text).next().unwrap_or_default()]).0 as u64,
        };
        let is_transcoded = encoding != encoding_rs::UTF_8;
        Ok(Self {
            location,
            num_bytes,
            format,
            compression,
            is_transcoded,
            likeness,
            is_empty,
            dialect,
        })
    }

    /// Opens the file again, and checks that it is still the one that was planned for.
    fn source(&self) -> Result<Source> {
        let location = &self.location;
        let Some(expected) = self.num_bytes else {
            return Err(Error::usage(format!(
                "`{location}` is a pipe, which can be read only once"
            ))
            .with_hint("write the data to a file first"));
        };
        let source = location.open()?;
        if source.num_bytes() != expected {
            let found = source.num_bytes();
            return Err(Error::bad_input(format!(
                "`{location}` changed during the job: it had {expected} bytes and now has {found}"
            ))
            .with_hint("run again when nothing writes to it"));
        }
        Ok(source)
    }
}
