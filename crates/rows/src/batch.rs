//! Batches of rows that are delimited but not yet parsed, which are passed to worker threads.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use trainio_core::text::without_bom;
use trainio_core::{Error, Result};

use crate::json::{self, Bounds, Frame, TextBuffer};
use crate::limits::{cut_off, cut_off_character};
use crate::place::{PartInfo, Place};
use crate::{Row, TEXT_KEY, TextRows, columnar, keys, lines, table};

/// About 256 kB of whole rows from one file. It may hold none.
pub struct RowBatch {
    pub(crate) origin: Arc<PartInfo>,
    pub(crate) num_input_bytes: u64,
    pub(crate) content: Content,
}

pub(crate) enum Content {
    Text(Chunk),
    Columns(columnar::Rows),
}

/// Whole rows of a text format. Only a file's last chunk can lack a final line end.
pub(crate) struct Chunk {
    pub bytes: Bytes,
    /// The number of lines before this chunk, counted from the start of the part.
    pub num_lines_before: u64,
    pub syntax: Syntax,
    /// The encoding of the file. `bytes` are UTF-8 already.
    pub encoding: &'static encoding_rs::Encoding,
    /// Whether a byte-order mark gave the encoding.
    pub has_bom: bool,
    /// The byte ranges of the rows, for JSON and tables, where the rows had to be found to end the
    /// chunk. Empty for formats with a row per line or paragraph.
    pub spans: Vec<Range<usize>>,
}

pub(crate) enum Syntax {
    JsonLines,
    Text(TextRows),
    Json { num_rows_before: u64, follows_row: bool },
    Table(Arc<table::Header>),
}

impl RowBatch {
    /// How many stored bytes this batch accounts for. Over a file they add up to its size.
    pub fn num_input_bytes(&self) -> u64 {
        self.num_input_bytes
    }

    /// Its file, as an index into [`Input::files`](crate::Input::files).
    pub fn file(&self) -> usize {
        self.origin.file
    }

    /// A counter for the lines of this batch's rows.
    pub fn line_counter(&self) -> LineCounter<'_> {
        LineCounter { batch: self, offset: 0, num_lines: 0 }
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = RawRow<'_>> {
        let spans = match &self.content {
            Content::Columns(rows) => vec![0..0; rows.len()],
            Content::Text(Chunk { bytes, syntax, spans, .. }) => match syntax {
                Syntax::JsonLines => json::rows_of_lines(bytes),
                Syntax::Text(unit) => lines::rows(bytes, *unit),
                Syntax::Json { .. } | Syntax::Table(_) => spans.clone(),
            },
        };
        let spans = spans.into_iter().enumerate();
        spans.map(|(index, Range { start, end })| RawRow { batch: self, index, start, end })
    }
}

/// Numbers the rows of a batch in one pass, without reading anything before their part.
pub struct LineCounter<'a> {
    batch: &'a RowBatch,
    offset: usize,
    /// The lines of the batch that end before `offset`.
    num_lines: u64,
}

/// Where a batch lies in the input.
#[derive(Clone, Copy, Debug)]
pub struct BatchPosition {
    /// Its file, as an index into [`Input::files`](crate::Input::files).
    pub file: usize,
    /// The byte of that file from which its lines are counted, which is where its part starts.
    pub part_start: u64,
    /// The lines from there to the end of the batch.
    pub num_lines: u64,
}

impl LineCounter<'_> {
    /// The line of `row` in its part, counted from 1. If the file has no lines, or the row shares its
    /// line with the one before, it is the number of the row. Rows must be given in order.
    pub fn line_of(&mut self, row: &RawRow) -> u64 {
        let line = self.count_to(row.index, row.start) + 1;
        row.number_on_shared_line().unwrap_or(line)
    }

    /// Counts the rest of the batch.
    pub fn finish(mut self) -> BatchPosition {
        let origin = &self.batch.origin;
        let (part_start, num_lines) = match &self.batch.content {
            Content::Text(chunk) => (origin.offset, self.count_to(0, chunk.bytes.len())),
            Content::Columns(rows) => (0, self.count_to(rows.len(), 0)),
        };
        BatchPosition { file: origin.file, part_start, num_lines }
    }

    fn count_to(&mut self, row: usize, offset: usize) -> u64 {
        match &self.batch.content {
            Content::Columns(rows) => rows.num_rows_before + row as u64,
            Content::Text(chunk) => {
                self.num_lines += lines::count_ends(&chunk.bytes[self.offset..offset]);
                self.offset = offset;
                chunk.num_lines_before + self.num_lines
            }
        }
    }
}

/// One row of a [`RowBatch`].
///
/// Its errors do not name the file and line; [`SkippedRows::handle`](crate::SkippedRows::handle)
/// adds those.
#[derive(Clone, Copy)]
pub struct RawRow<'a> {
    batch: &'a RowBatch,
    index: usize,
    start: usize,
    end: usize,
}

impl<'a> RawRow<'a> {
    /// The whole row.
    pub fn parse(&self) -> Result<Row> {
        self.parse_noting_inexact(&mut Vec::new())
    }

    /// As [`Self::parse`], and adds to `inexact` each key whose value JSON cannot represent
    /// exactly. `NaN` and infinities become null, and integers beyond 64 bits are rounded. From
    /// Parquet, binary data becomes null and timestamps become text. A caller that uses such a key
    /// may want to refuse the row.
    pub fn parse_noting_inexact(&self, inexact: &mut Vec<String>) -> Result<Row> {
        let chunk = match &self.batch.content {
            Content::Columns(rows) => return rows.parse(self.index, inexact),
            Content::Text(chunk) => chunk,
        };
        let bytes = self.bytes(chunk)?;
        let lacks_line_end = self.end == chunk.bytes.len();
        match &chunk.syntax {
            Syntax::Json { .. } => json::parse_row(bytes, Bounds::Counted, inexact),
            Syntax::JsonLines => {
                json::parse_row(bytes, Bounds::Certain, inexact).map_err(|error| {
                    if lacks_line_end && is_cut_json(bytes) {
                        cut_off("its last row")
                    } else {
                        error
                    }
                })
            }
            Syntax::Table(header) => header.parse(bytes, lacks_line_end),
            Syntax::Text(_) => {
                let text = self.plain_text(chunk, &mut String::new())?.into();
                Ok(Row::from_iter([(TEXT_KEY.to_owned(), text)]))
            }
        }
    }

    /// Calls `each` with the string under `key`, or with each string of a list there, without
    /// building the row's JSON value.
    ///
    /// A bad row fails before the first call. Keys are found as by [`find_key`](crate::find_key).
    /// JSON is checked as strictly as by [`Self::parse`]. In Parquet, only this column is checked.
    pub fn visit_texts(
        &self,
        key: &str,
        buffer: &mut TextBuffer,
        mut each: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let chunk = match &self.batch.content {
            Content::Columns(rows) => return rows.visit_texts(self.index, key, &mut each),
            Content::Text(chunk) => chunk,
        };
        match chunk.syntax {
            Syntax::Text(_) if key == TEXT_KEY => {
                return each(self.plain_text(chunk, &mut buffer.unescaped)?);
            }
            Syntax::JsonLines | Syntax::Json { .. } => {
                if let Some(mut texts) = json::find_texts(self.bytes(chunk)?, key, buffer) {
                    return texts.try_for_each(each);
                }
            }
            Syntax::Text(_) | Syntax::Table(_) => {}
        }
        keys::visit_texts(key, keys::require_key(&self.parse()?, key)?, &mut each)
    }

    /// Where the row starts. In a [`Part`](crate::Part), the first call reads the file up to it.
    pub fn place(&self) -> Place {
        let origin = &self.batch.origin;
        let chunk = match &self.batch.content {
            Content::Text(chunk) => chunk,
            Content::Columns(rows) => {
                let row = Some(rows.num_rows_before + self.index as u64 + 1);
                return Place { location: origin.location.clone(), line: None, row };
            }
        };
        let before = &chunk.bytes[..self.start];
        let place = origin.place(chunk.num_lines_before + lines::count_ends(before));
        Place { row: self.number_on_shared_line(), ..place }
    }

    /// The number of the row in its file, if it starts on the line of the row before it.
    fn number_on_shared_line(&self) -> Option<u64> {
        let Content::Text(chunk) = &self.batch.content else { return None };
        let Syntax::Json { num_rows_before, follows_row } = chunk.syntax else { return None };
        let previous = self.index.checked_sub(1).map(|index| chunk.spans[index].start);
        let shares_line = (previous.is_some() || follows_row)
            && lines::next_end(&chunk.bytes[..self.start], previous.unwrap_or(0)).is_none();
        shares_line.then_some(num_rows_before + self.index as u64 + 1)
    }

    fn bytes(&self, chunk: &'a Chunk) -> Result<&'a [u8]> {
        let sizes = self.batch.origin.sizes;
        if self.end - self.start > sizes.max_row_bytes {
            return Err(sizes.row_too_long());
        }
        let bytes = without_bom(&chunk.bytes[self.start..self.end]);
        let explain = |error| if chunk.has_bom { lines::with_bom_hint(error) } else { error };
        lines::check_decoded(bytes, chunk.encoding).map(|()| bytes).map_err(explain)
    }

    fn plain_text<'b>(&self, chunk: &'a Chunk, buffer: &'b mut String) -> Result<&'b str>
    where
        'a: 'b,
    {
        let bytes = self.bytes(chunk)?;
        let is_cut = || self.end == chunk.bytes.len() && lines::ends_inside_character(bytes);
        let explain =
            |error: Error| if is_cut() { cut_off_character("a character") } else { error };
        lines::clean_text(bytes, buffer).map_err(explain)
    }
}

/// Whether a last line that does not parse is a truncated object rather than a malformed one.
fn is_cut_json(line: &[u8]) -> bool {
    // A crash can leave zeros where the rest should be.
    let line = line.trim_ascii();
    let written = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)];
    written.is_empty()
        || written.starts_with(b"{")
            && json::frame(written) == Frame::Open
            && (!written.ends_with(b"}") || json::is_valid_start(written))
}
