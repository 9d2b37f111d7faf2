//! The files of a job, read as JSON lines.

use std::fmt;
use std::io::{BufRead, BufReader};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Location};

use crate::{Format, ReadOptions, Row, keys};

/// The files that a job reads, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    files: Vec<InputFile>,
    passed_over: Vec<Location>,
}

/// One file of an [`Input`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputFile {
    /// Where it is.
    pub location: Location,
    /// Its size as stored; unknown for a pipe.
    pub num_bytes: Option<u64>,
    /// How it holds its rows.
    pub format: Format,
}

/// A piece of an [`Input`] that can be read by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Part {
    /// Its file, as an index into [`Input::files`].
    pub file: usize,
    /// About how many stored bytes it covers.
    pub num_bytes: u64,
}

impl Input {
    /// Finds the files, globs and folders in `patterns`; `-` is standard input.
    pub fn open(patterns: &[String], _options: &ReadOptions) -> Result<Self> {
        let mut files = Vec::new();
        for pattern in patterns {
            for location in trainio_store::expand(pattern, &mut |_| true)? {
                let num_bytes = Some(location.open()?.num_bytes());
                files.push(InputFile { location, num_bytes, format: Format::Jsonl });
            }
        }
        Ok(Self { files, passed_over: Vec::new() })
    }

    /// The files, in reading order.
    pub fn files(&self) -> &[InputFile] {
        &self.files
    }

    /// Files in the given folders that are not data, such as `README.md`.
    pub fn passed_over(&self) -> &[Location] {
        &self.passed_over
    }

    /// Sentences for a report about what was not read.
    pub fn notes(&self) -> Vec<String> {
        let names = trainio_core::display::names(&self.passed_over);
        self.passed_over.iter().take(1).map(|_| format!("passed over {names}")).collect()
    }

    /// The stored size of all files, unless one is a pipe.
    pub fn num_bytes(&self) -> Option<u64> {
        self.files.iter().map(|file| file.num_bytes).sum()
    }

    /// Whether the input can be read more than once.
    pub fn is_repeatable(&self) -> bool {
        self.num_bytes().is_some()
    }

    /// The hash of each file's bytes. It advances `progress`, and begins no stage.
    pub fn fingerprints(&self, progress: &dyn Progress) -> Result<Vec<Fingerprint>> {
        self.files.iter().map(|file| file.location.open()?.fingerprint(progress)).collect()
    }

    /// Pieces of about `target_bytes`, in order.
    pub fn parts(&self, _target_bytes: u64) -> Result<Vec<Part>> {
        Ok(self.whole_files())
    }

    fn whole_files(&self) -> Vec<Part> {
        let sizes = self.files.iter().map(|file| file.num_bytes.unwrap_or(0));
        sizes.enumerate().map(|(file, num_bytes)| Part { file, num_bytes }).collect()
    }

    /// All rows, in batches.
    pub fn batches(&self) -> impl Iterator<Item = Result<Batch>> + Send + '_ {
        self.batches_of(&self.whole_files())
    }

    /// The rows of `parts`, in batches. No batch spans two parts.
    pub fn batches_of<'a>(
        &'a self,
        parts: &[Part],
    ) -> impl Iterator<Item = Result<Batch>> + Send + use<'a> {
        let files: Vec<_> = parts.iter().map(|part| &self.files[part.file]).collect();
        files.into_iter().flat_map(|file| {
            let mut reader = file.location.open_stream().map(BufReader::new);
            let mut next_line = 1;
            let mut pull = move || {
                let reader = reader.as_mut().map_err(|error| error.clone())?;
                let (mut bytes, first_line) = (Vec::new(), next_line);
                let failed = |cause| Error::io("read", &file.location, cause);
                while bytes.len() < 256 << 10
                    && reader.read_until(b'\n', &mut bytes).map_err(failed)? > 0
                {
                    next_line += 1;
                }
                let location = file.location.clone();
                Ok((!bytes.is_empty()).then_some(Batch { location, bytes, first_line }))
            };
            std::iter::from_fn(move || pull().transpose())
        })
    }
}

/// Rows that are not parsed yet.
pub struct Batch {
    location: Location,
    bytes: Vec<u8>,
    first_line: u64,
}

impl Batch {
    /// The stored bytes that this batch stands for.
    pub fn num_input_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl Iterator<Item = RawRow<'_>> {
        let lines = self.bytes.split(|&byte| byte == b'\n').zip(self.first_line..);
        let rows = lines.map(|(bytes, line)| RawRow { location: &self.location, bytes, line });
        rows.filter(|row| !row.bytes.trim_ascii().is_empty())
    }
}

/// Room that [`RawRow::visit_texts`] reuses from row to row.
#[derive(Debug, Default)]
pub struct TextBuffer(Row);

/// One row of a [`Batch`].
#[derive(Clone, Copy)]
pub struct RawRow<'a> {
    location: &'a Location,
    bytes: &'a [u8],
    line: u64,
}

impl RawRow<'_> {
    /// The whole row.
    pub fn parse(&self) -> Result<Row> {
        serde_json::from_slice(self.bytes).map_err(|cause| Error::bad_row(cause.to_string()))
    }

    /// Gives `each` the string under `key`, or each string of a list there.
    ///
    /// A bad row fails before the first call. Keys are found as by [`find_key`](crate::find_key).
    pub fn visit_texts(
        &self,
        key: &str,
        buffer: &mut TextBuffer,
        mut each: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        buffer.0 = self.parse()?;
        keys::visit_texts(key, keys::require_key(&buffer.0, key)?, &mut each)
    }

    /// Where the row is.
    pub fn place(&self) -> Place {
        Place(self.location.clone(), self.line)
    }
}

/// A file, and a line or row in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place(Location, u64);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0, self.1)
    }
}
