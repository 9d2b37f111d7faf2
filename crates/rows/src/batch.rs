//! Rows that are found but not parsed, on their way to the thread that will use them.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use trainio_core::{Error, Result};

use crate::json::{self, Bounds, Frame, TextBuffer};
use crate::limits::{cut_off, cut_off_character};
use crate::place::{Origin, Place};
use crate::{Row, TEXT_KEY, TextRows, keys, lines, parquet, table};

/// About 256 kB of whole rows from one file. It may hold none.
pub struct Batch {
    pub(crate) origin: Arc<Origin>,
    pub(crate) num_input_bytes: u64,
    pub(crate) content: Content,
}

pub(crate) enum Content {
    Text(Chunk),
    Parquet(parquet::Rows),
}

/// Whole rows of a text format. Only a file's last chunk can stop short of a line end.
pub(crate) struct Chunk {
    pub bytes: Bytes,
    /// Counted from the start of the part.
    pub num_lines_before: u64,
    pub syntax: Syntax,
    /// The encoding of the file. `bytes` are UTF-8 already.
    pub encoding: &'static encoding_rs::Encoding,
    /// Whether a byte-order mark gave the encoding.
    pub is_marked: bool,
    /// The rows, for the syntaxes in which they had to be found in order to cut the chunk.
    pub spans: Vec<Range<usize>>,
}

pub(crate) enum Syntax {
    JsonLines,
    Text(TextRows),
    Json { num_rows_before: u64, follows_row: bool },
    Table(Arc<table::Header>),
}

impl Batch {
    /// The stored bytes that this batch stands for. Over a file they add up to its size.
    pub fn num_input_bytes(&self) -> u64 {
        self.num_input_bytes
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = RawRow<'_>> {
        let spans = match &self.content {
            Content::Parquet(rows) => vec![0..0; rows.len()],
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

/// One row of a [`Batch`].
///
/// Its errors do not name its place; [`SkippedRows::handle`](crate::SkippedRows::handle) adds it.
#[derive(Clone, Copy)]
pub struct RawRow<'a> {
    batch: &'a Batch,
    index: usize,
    start: usize,
    end: usize,
}

impl<'a> RawRow<'a> {
    /// The whole row.
    pub fn parse(&self) -> Result<Row> {
        self.parse_noting_inexact(&mut Vec::new())
    }

    /// As [`Self::parse`], and adds to `inexact` each key whose value has a part that JSON values
    /// cannot hold: `NaN` and infinities (now null), integers beyond 64 bits (rounded), and from
    /// Parquet binary data (null) and timestamps (reworded). A caller that uses such a key may
    /// want to refuse the row.
    pub fn parse_noting_inexact(&self, inexact: &mut Vec<String>) -> Result<Row> {
        let chunk = match &self.batch.content {
            Content::Parquet(rows) => return rows.parse(self.index, inexact),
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

    /// Gives `each` the string under `key`, or each string of a list there, building no tree.
    ///
    /// A bad row fails before the first call. Keys are found as by [`find_key`](crate::find_key).
    /// JSON is checked as strictly as by [`Self::parse`]; of Parquet, only this column is.
    pub fn visit_texts(
        &self,
        key: &str,
        buffer: &mut TextBuffer,
        mut each: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let chunk = match &self.batch.content {
            Content::Parquet(rows) => return rows.visit_texts(self.index, key, &mut each),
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
            Content::Parquet(rows) => {
                let row = Some(rows.num_rows_before + self.index as u64 + 1);
                return Place { location: origin.location.clone(), line: None, row };
            }
        };
        let before = &chunk.bytes[..self.start];
        let mut place = origin.place(chunk.num_lines_before + lines::count_ends(before));
        if let Syntax::Json { num_rows_before, follows_row } = chunk.syntax {
            let previous = self.index.checked_sub(1).map(|index| chunk.spans[index].start);
            let shares_line = (previous.is_some() || follows_row)
                && lines::next_end(before, previous.unwrap_or(0)).is_none();
            place.row = shares_line.then_some(num_rows_before + self.index as u64 + 1);
        }
        place
    }

    fn bytes(&self, chunk: &'a Chunk) -> Result<&'a [u8]> {
        let sizes = self.batch.origin.sizes;
        if self.end - self.start > sizes.max_row_bytes {
            return Err(sizes.row_too_long());
        }
        let bytes = lines::strip_bom(&chunk.bytes[self.start..self.end]);
        let explain = |error| if chunk.is_marked { lines::despite_mark(error) } else { error };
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

/// Whether a last line that does not parse is the start of an object, not one with a mistake in it.
fn is_cut_json(line: &[u8]) -> bool {
    // A crash can leave zeros where the rest should be.
    let line = line.trim_ascii();
    let written = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)];
    written.is_empty()
        || written.starts_with(b"{")
            && json::frame(written) == Frame::Open
            && (!written.ends_with(b"}") || json::is_valid_start(written))
}
