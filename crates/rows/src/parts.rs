//! Splits an input into parts that can be read independently, and reads them.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Hasher};

use crate::arrow_file::ArrowReader;
use crate::decode::Decoded;
use crate::parquet_reader::ParquetReader;
use crate::place::PartInfo;
use crate::reader::{Splitter, TextReader, find_boundary};
use crate::window::Window;
use crate::{Format, Input, InputFile, RowBatch, TextRows, excel, json, parquet, table};

/// A piece of an [`Input`] that starts and ends between rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// Its file, as an index into [`Input::files`].
    pub file: usize,
    /// How many stored bytes it covers; 0 for a pipe.
    pub num_bytes: u64,
    /// Its range of bytes, or in Parquet its range of row groups. `None` if it is the whole file.
    range: Option<Range<u64>>,
}

impl Input {
    /// Pieces of `target_bytes` or a little more, whose rows in order are the rows of the input.
    ///
    /// Parquet splits between row groups. JSON lines and plain text split if they are stored as
    /// uncompressed UTF-8. Any other file is one piece. The cuts depend on content and
    /// `target_bytes` alone, and finding one reads about as much as one row.
    pub fn parts(&self, target_bytes: u64) -> Result<Vec<Part>> {
        let mut parts = Vec::with_capacity(self.files().len());
        for (whole, file) in self.whole_files().zip(self.files()) {
            let is_plain = file.compression.is_none() && !file.is_transcoded;
            let pieces = match (file.format, self.options_of(file).text_rows) {
                _ if whole.num_bytes <= target_bytes || !is_plain => Vec::new(),
                (Format::Parquet, _) => self.parquet_file(whole.file)?.split(target_bytes),
                (Format::Jsonl, _) => self.split_lines(file, TextRows::Line, target_bytes)?,
                (Format::Text, unit) if unit != TextRows::File => {
                    self.split_lines(file, unit, target_bytes)?
                }
                _ => Vec::new(),
            };
            if pieces.len() <= 1 {
                parts.push(whole);
                continue;
            }
            let part =
                |(range, num_bytes)| Part { file: whole.file, num_bytes, range: Some(range) };
            parts.extend(pieces.into_iter().map(part));
        }
        Ok(parts)
    }

    /// The hash of the stored bytes that the rows of `part` come from. It fails for a pipe.
    /// `progress` can stop it, and is not advanced.
    pub fn part_fingerprint(&self, part: &Part, progress: &dyn Progress) -> Result<Fingerprint> {
        const BLOCK_BYTES: u64 = 128 << 10;
        let file = self.files().get(part.file).ok_or_else(foreign_part)?;
        let source = self.open_file(file)?;
        let ranges = match (part.range.clone(), file.format) {
            (Some(groups), Format::Parquet) => self.parquet_file(part.file)?.byte_ranges(groups)?,
            (range, _) => vec![range.unwrap_or(0..source.num_bytes())],
        };
        let mut hasher = Hasher::new();
        let mut buffer = vec![0; BLOCK_BYTES.min(source.num_bytes()) as usize];
        for Range { start, end } in ranges {
            // A damaged Parquet footer may point past the end, which reading the rows will report.
            let end = end.min(source.num_bytes());
            let mut reader = source.reader(start..end);
            for offset in (start..end).step_by(BLOCK_BYTES as usize) {
                let block = &mut buffer[..BLOCK_BYTES.min(end - offset) as usize];
                reader
                    .read_exact(block)
                    .map_err(|cause| Error::io("read", &file.location, cause))?;
                hasher.update(block);
                progress.advance(0)?;
            }
        }
        Ok(hasher.finish())
    }

    fn parquet_file(&self, index: usize) -> Result<Arc<parquet::File>> {
        if let Some((_, file)) = self.kept.lock().parquet.as_ref().filter(|kept| kept.0 == index) {
            return Ok(Arc::clone(file));
        }
        let source = self.open_file(&self.files()[index])?;
        let keys = self.options_of(&self.files()[index]).only_keys.as_deref();
        let file = Arc::new(parquet::File::open(source, keys)?);
        self.kept.lock().parquet = Some((index, Arc::clone(&file)));
        Ok(file)
    }

    fn whole_files(&self) -> impl Iterator<Item = Part> {
        (0..self.files().len()).map(|file| self.whole_file(file))
    }

    pub(crate) fn whole_file(&self, file: usize) -> Part {
        Part { file, num_bytes: self.files()[file].num_bytes.unwrap_or(0), range: None }
    }

    fn split_lines(
        &self,
        file: &InputFile,
        unit: TextRows,
        target_bytes: u64,
    ) -> Result<Vec<(Range<u64>, u64)>> {
        const FIRST_LOOK_BYTES: usize = 4 << 10;
        const NUM_CUTS_AHEAD: usize = 16;
        let source = self.open_file(file)?;
        let (mut pieces, mut start, size) = (Vec::new(), 0, source.num_bytes());
        while start < size {
            let from = size.min(start + target_bytes.saturating_sub(1));
            if pieces.len() % NUM_CUTS_AHEAD == 0 {
                // Each cut depends on the one before, but lies within about a row's length of a
                // multiple of `target_bytes` further on, so the likely ranges are prefetched.
                let likely = (0..NUM_CUTS_AHEAD as u64)
                    .map(|it| from.saturating_add(it.saturating_mul(target_bytes)));
                trainio_store::OpenFile::prefetch(
                    likely.map(|at| (&source, at..at.saturating_add(32 << 10))),
                )?;
            }
            let mut window = Window::new(&file.location, source.reader(from..size));
            window.fill(FIRST_LOOK_BYTES);
            // A row that is too long is no error here. It fails when it is read, in input order and
            // with its line number.
            let length = find_boundary(&mut window, 0, unit, self.sizes)?;
            let end = length.map_or(size, |length| from + length as u64);
            pieces.push((start..end, end - start));
            start = end;
        }
        Ok(pieces)
    }

    /// All rows, in batches. The iterator ends after an error.
    pub fn batches(&self) -> impl Iterator<Item = Result<RowBatch>> + Send + '_ {
        Batches::new(self, self.whole_files().collect())
    }

    /// The rows of `parts`, in batches. No batch spans two parts, and the iterator ends after an
    /// error.
    pub fn batches_of<'a>(
        &'a self,
        parts: &[Part],
    ) -> impl Iterator<Item = Result<RowBatch>> + Send + use<'a> {
        Batches::new(self, parts.to_vec())
    }
}

fn foreign_part() -> Error {
    Error::usage("a part does not belong to this input")
}

enum PartReader {
    Text(TextReader),
    Parquet(ParquetReader),
    Arrow(ArrowReader),
}

struct Batches<'a> {
    input: &'a Input,
    parts: std::vec::IntoIter<Part>,
    reader: Option<PartReader>,
}

impl<'a> Batches<'a> {
    fn new(input: &'a Input, parts: Vec<Part>) -> Self {
        Self { input, parts: parts.into_iter(), reader: None }
    }

    fn pull(&mut self) -> Result<Option<RowBatch>> {
        loop {
            let batch = match &mut self.reader {
                Some(PartReader::Text(reader)) => reader.next_batch()?,
                Some(PartReader::Parquet(reader)) => reader.next_batch()?,
                Some(PartReader::Arrow(reader)) => reader.next_batch()?,
                None => None,
            };
            if batch.is_some() {
                return Ok(batch);
            }
            self.reader = None;
            let Some(part) = self.parts.next() else { return Ok(None) };
            self.reader = Some(self.open(part)?);
        }
    }

    fn open(&self, part: Part) -> Result<PartReader> {
        let input = self.input;
        let file = input.files().get(part.file).ok_or_else(foreign_part)?;
        let (location, options) = (&file.location, input.options_of(file));
        let origin = PartInfo {
            location: location.clone(),
            stored: file.clone(),
            file: part.file,
            offset: part.range.as_ref().map_or(0, |range| range.start),
            line_counts: Arc::clone(&input.line_counts),
            sizes: input.sizes,
        };
        let splitter = match file.format {
            Format::Jsonl => Splitter::JsonLines,
            Format::Json => Splitter::Json(json::Framer::default()),
            Format::Text => Splitter::Text(options.text_rows),
            Format::Csv | Format::Tsv => {
                Splitter::Table(table::Framer::new(file.dialect.unwrap_or_default()))
            }
            Format::Xlsx => {
                let lines = excel::to_lines(&input.open_file(file)?, options.sheet.as_deref())?;
                let decoded = Decoded::converted(location, lines, part.num_bytes);
                return Ok(PartReader::Text(TextReader::new(origin, decoded, Splitter::JsonLines)));
            }
            Format::Arrow => {
                return ArrowReader::new(origin, &input.open_file(file)?).map(PartReader::Arrow);
            }
            Format::Parquet => {
                let opened = input.parquet_file(part.file)?;
                let reader = ParquetReader::new(origin, opened, part.range, part.num_bytes);
                return Ok(PartReader::Parquet(reader.ok_or_else(foreign_part)?));
            }
        };
        let pipe = input.kept.lock().pipes.remove(&part.file);
        let decoded = match (pipe, part.range) {
            (Some(pipe), _) => pipe,
            (None, Some(range)) => Decoded::plain(location, input.open_file(file)?.reader(range)),
            (None, None) if file.scratch.is_some() || file.copy.is_some() => {
                Decoded::plain(location, input.open_file(file)?.reader(0..u64::MAX))
            }
            (None, None) => {
                let stored = input.open_file(file)?.reader(0..u64::MAX);
                Decoded::open(location, stored, options.encoding()?)?
            }
        };
        Ok(PartReader::Text(TextReader::new(origin, decoded, splitter)))
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<RowBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = self.pull();
        if batch.is_err() {
            *self = Self::new(self.input, Vec::new());
        }
        batch.transpose()
    }
}
