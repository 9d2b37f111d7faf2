//! The files of a job: which they are, and what each holds.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result, display};
use trainio_store::{Fingerprint, Location, OpenFile, Staged, hidden_sibling, publish};

use crate::decode::Decoded;
use crate::detect::detect;
use crate::limits::Sizes;
use crate::place::LineCounts;
use crate::signatures::Compression;
use crate::table::Dialect;
use crate::{Format, ReadOptions, arrow_file, excel, lines, names, parquet};

/// The files that a job reads, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    pub(crate) files: Vec<InputFile>,
    pub(crate) passed_over: Vec<Location>,
    /// Notes on how the files were chosen.
    pub(crate) folder_notes: Vec<String>,
    /// One entry for all files, or one for each source.
    pub(crate) options: Vec<ReadOptions>,
    #[serde(skip)]
    pub(crate) sizes: Sizes,
    #[serde(skip)]
    pub(crate) line_counts: LineCounts,
    #[serde(skip)]
    pub(crate) kept: Kept,
    #[serde(skip)]
    pub(crate) last_object: Arc<Mutex<Option<OpenFile>>>,
}

/// One file of an [`Input`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputFile {
    /// Where it is. It is `<stdin>` for standard input, and their name for rows from memory.
    pub location: Location,
    /// Which of the user's inputs it came from, or which of the [joined](Input::joined) ones.
    pub source: usize,
    /// Its size as stored; unknown for a pipe.
    pub num_bytes: Option<u64>,
    /// How it holds its rows.
    pub format: Format,
    /// How it is compressed as a whole.
    pub compression: Option<Compression>,
    /// Whether its text is in another encoding than UTF-8.
    pub is_transcoded: bool,
    /// A value that is equal for files that may be copies: the hash of the first line, or for
    /// a binary format the file's size.
    #[serde(skip)]
    pub(crate) likeness: u64,
    pub(crate) is_empty: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) dialect: Option<Dialect>,
    /// The nameless file that holds rows from memory.
    #[serde(skip)]
    pub(crate) scratch: Option<OpenFile>,
    /// Its name on the Hub, if `location` is in the Hub's cache.
    pub(crate) hub_name: Option<String>,
    /// A copy of that file for other processes.
    pub(crate) copy: Option<Location>,
}

/// Files that stay open between calls.
#[derive(Default)]
pub(crate) struct OpenFiles {
    /// The pipes, by file index. They stay open because their first bytes have been read, and
    /// cannot be read again.
    pub pipes: HashMap<usize, Decoded>,
    /// The last Parquet file and its index, so that its parts share one reading of its footer.
    pub parquet: Option<(usize, Arc<parquet::File>)>,
}

#[derive(Clone, Default)]
pub(crate) struct Kept(Arc<Mutex<OpenFiles>>);

impl Kept {
    pub(crate) fn lock(&self) -> MutexGuard<'_, OpenFiles> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kept")
    }
}

impl Input {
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

    pub(crate) fn options_of(&self, file: &InputFile) -> &ReadOptions {
        self.options.get(file.source).unwrap_or(&self.options[0])
    }

    /// Sentences for a report, about what was not read or may not have been meant.
    pub fn notes(&self) -> Vec<String> {
        let such = |is_such: &dyn Fn(&InputFile) -> bool| -> Vec<_> {
            self.files.iter().filter(|file| is_such(file)).map(|file| &file.location).collect()
        };
        let is_mixed = self.files.iter().any(|file| file.format != Format::Text);
        let is_surprising_text = |file: &InputFile| {
            let is_named_so = names::format_hint(&file.location) == Some(Format::Text);
            let is_expected =
                self.options_of(file).input_format.is_some() || is_named_so && !is_mixed;
            file.format == Format::Text && !file.is_empty && !is_expected
        };
        let has_titles = |file: &InputFile| file.dialect.is_some_and(|it| it.num_title_rows > 0);
        let is_surprising_rows = |file: &InputFile| {
            let is_named_text = names::format_hint(&file.location) == Some(Format::Text);
            is_named_text
                && file.format != Format::Text
                && self.options_of(file).input_format.is_none()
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

    /// Opens one of the files. Opening an object takes a request, so the last object stays open for
    /// its other parts.
    pub fn open_file(&self, file: &InputFile) -> Result<OpenFile> {
        let last = || self.last_object.lock().unwrap_or_else(PoisonError::into_inner);
        if file.location.is_local() {
            return file.reopen();
        } else if let Some(source) = last().clone().filter(|it| *it.location() == file.location) {
            return Ok(source);
        }
        file.reopen().inspect(|source| *last() = Some(source.clone()))
    }

    /// The hash of one file's stored bytes. It advances `progress`, and begins no stage.
    pub fn fingerprint(&self, file: usize, progress: &dyn Progress) -> Result<Fingerprint> {
        self.files[file].reopen()?.fingerprint(progress)
    }

    /// Copies the rows that came from memory to hidden files beside `output`, where other processes
    /// can read them. The files are deleted when the result is dropped.
    pub fn share(&mut self, output: &Location, progress: &dyn Progress) -> Result<SharedRows> {
        let mut copies = SharedRows(Vec::new());
        for file in &mut self.files {
            let Some(scratch) = &file.scratch else { continue };
            let copy = hidden_sibling(output, &format!("rows-{}", scratch.fingerprint(progress)?));
            let mut staged = Staged::create_with_progress(&copy, progress)?;
            staged.overwrite();
            staged.take_mode_of(output)?;
            let copied = std::io::copy(&mut scratch.reader(0..u64::MAX), &mut staged);
            copied.map_err(|cause| Error::io("write", &copy, cause))?;
            publish([staged])?;
            copies.0.push(file.copy.insert(copy).clone());
        }
        Ok(copies)
    }
}

/// The files that [`Input::share`] wrote.
pub struct SharedRows(Vec<Location>);

impl Drop for SharedRows {
    fn drop(&mut self) {
        let _ = Location::remove_files(&self.0);
    }
}

/// The first few paths and a count of the rest. Paths are not shortened, because they usually
/// differ only at the end.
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
        match file.format {
            Format::Parquet => file.is_empty = parquet::is_empty(&source)?,
            Format::Arrow => file.is_empty = arrow_file::is_empty(&source)?,
            Format::Xlsx => excel::check(&source, options.sheet.as_deref())?,
            _ => {}
        }
        Ok(file)
    }

    /// Rows from memory, which `scratch` holds as JSON lines.
    pub(crate) fn of_scratch(name: &str, scratch: OpenFile) -> Self {
        Self {
            location: Path::new(name).into(),
            source: 0,
            num_bytes: Some(scratch.num_bytes()),
            format: Format::Jsonl,
            compression: None,
            is_transcoded: false,
            likeness: 0,
            is_empty: scratch.num_bytes() == 0,
            dialect: None,
            scratch: Some(scratch),
            hub_name: None,
            copy: None,
        }
    }

    /// What a record calls it. That does not depend on where the Hub's cache is.
    pub fn name(&self) -> String {
        self.hub_name.clone().unwrap_or_else(|| self.location.to_string())
    }

    /// Where another process finds the file's bytes.
    pub fn stored_at(&self) -> &Location {
        self.copy.as_ref().unwrap_or(&self.location)
    }

    pub(crate) fn of(
        location: &Location,
        num_bytes: Option<u64>,
        decoded: &Decoded,
        options: &ReadOptions,
    ) -> Result<Self> {
        let &Decoded { ref window, compression, encoding, has_bom, .. } = decoded;
        window.check()?;
        let detected = detect(
            window.view(),
            window.is_whole(),
            has_bom,
            names::format_hint(location),
            options,
        );
        let detected = detected.map_err(|error| error.at(location))?;
        let binary_name = detected.format.binary_name();
        if let Some(name) = binary_name.filter(|_| num_bytes.is_none() || compression.is_some()) {
            let message =
                format!("{name} is read from its end, so it cannot be piped or compressed whole");
            return Err(Error::unsupported(message).at(location).with_hint("give the plain file"));
        }
        let (format, dialect, is_empty) = (detected.format, detected.dialect, detected.is_empty);
        let location = location.clone();
        let text = lines::trim_start(window.view());
        let likeness = match binary_name {
            Some(_) => num_bytes.unwrap_or(0),
            None => Fingerprint::of(&text[lines::all(text).next().unwrap_or_default()]).0 as u64,
        };
        let is_transcoded = encoding != encoding_rs::UTF_8;
        Ok(Self {
            location,
            source: 0,
            num_bytes,
            format,
            compression,
            is_transcoded,
            likeness,
            is_empty,
            dialect,
            scratch: None,
            hub_name: None,
            copy: None,
        })
    }

    /// Opens the file again, and checks that its size has not changed since the input was opened.
    pub(crate) fn reopen(&self) -> Result<OpenFile> {
        if let Some(scratch) = &self.scratch {
            return Ok(scratch.clone());
        }
        let location = self.stored_at();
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
