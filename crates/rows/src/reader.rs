//! Cuts a stream of text into batches of whole rows.

use std::ops::Range;
use std::sync::Arc;

use trainio_core::Result;

use crate::batch::{Chunk, Content, RowBatch, Syntax};
use crate::decode::Decoded;
use crate::framing::Found;
use crate::limits::Sizes;
use crate::place::PartInfo;
use crate::window::Window;
use crate::{TextRows, json, lines, table};

/// How the rows of a stream are told apart.
pub(crate) enum Splitter {
    JsonLines,
    Text(TextRows),
    Json(json::Framer),
    Table(table::Framer),
}

pub(crate) struct TextReader {
    origin: Arc<PartInfo>,
    decoded: Decoded,
    splitter: Splitter,
    num_lines: u64,
    num_rows: u64,
    /// Whether the last row of the previous batch started on the line on which the next batch
    /// starts.
    has_row_on_line: bool,
}

impl TextReader {
    pub(crate) fn new(origin: PartInfo, decoded: Decoded, splitter: Splitter) -> Self {
        let origin = Arc::new(origin);
        Self { origin, decoded, splitter, num_lines: 0, num_rows: 0, has_row_on_line: false }
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<RowBatch>> {
        let Sizes { batch_bytes, .. } = self.origin.sizes;
        // Reading a little extra usually reaches the end of the last row. Only the bytes left over
        // after that row are copied.
        self.decoded.window.fill(batch_bytes + batch_bytes / 16);
        let Decoded { encoding, has_bom, .. } = self.decoded;
        let explain = |error| if has_bom { lines::with_bom_hint(error) } else { error };
        let mut spans = Vec::new();
        let num_bytes = match self.splitter {
            Splitter::JsonLines => self.cut_lines(TextRows::Line)?,
            Splitter::Text(unit) => self.cut_lines(unit)?,
            Splitter::Json(_) | Splitter::Table(_) => self.cut_rows(&mut spans).map_err(explain)?,
        };
        let num_input_bytes = self.decoded.take_num_stored_bytes();
        if num_bytes == 0 && num_input_bytes == 0 {
            return Ok(None);
        }
        let bytes = self.decoded.window.take_front(num_bytes);
        let (num_rows_before, follows_row) = (self.num_rows, self.has_row_on_line);
        self.num_rows += spans.len() as u64;
        let last_start = spans.last().map(|span| span.start);
        self.has_row_on_line = (last_start.is_some() || follows_row)
            && lines::next_end(&bytes, last_start.unwrap_or(0)).is_none();
        let syntax = match &self.splitter {
            Splitter::JsonLines => Syntax::JsonLines,
            Splitter::Text(unit) => Syntax::Text(*unit),
            Splitter::Json(_) => Syntax::Json { num_rows_before, follows_row },
            Splitter::Table(framer) => Syntax::Table(framer.header()),
        };
        let num_lines_before = self.num_lines;
        self.num_lines += lines::count_ends(&bytes);
        let content =
            Content::Text(Chunk { bytes, num_lines_before, syntax, encoding, has_bom, spans });
        Ok(Some(RowBatch { origin: Arc::clone(&self.origin), num_input_bytes, content }))
    }

    /// The length of the next batch, found without looking at the rows before its last.
    fn cut_lines(&mut self, unit: TextRows) -> Result<usize> {
        let (window, sizes) = (&mut self.decoded.window, self.origin.sizes);
        let failure = match find_boundary(window, sizes.batch_bytes, unit, sizes) {
            Ok(Some(boundary)) => return Ok(boundary),
            Ok(None) => sizes.row_too_long(),
            Err(error) => error,
        };
        let next = |&from: &usize| lines::next_boundary(window.view(), from, unit);
        match std::iter::successors(next(&0), next).last() {
            // The complete rows are returned first, and the next call meets the failure again.
            Some(boundary) => Ok(boundary),
            None => window.check().and(Err(failure.at(self.origin.place(self.num_lines)))),
        }
    }

    /// The length of the next batch, whose rows are added to `spans`.
    fn cut_rows(&mut self, spans: &mut Vec<Range<usize>>) -> Result<usize> {
        let (window, sizes) = (&mut self.decoded.window, self.origin.sizes);
        let mut at = 0;
        while at < sizes.batch_bytes {
            let (rest, is_whole) = (&window.view()[at..], window.is_whole());
            let found = match &mut self.splitter {
                Splitter::Json(framer) => framer.next(rest, is_whole),
                Splitter::Table(framer) => framer.next(rest, is_whole),
                Splitter::JsonLines | Splitter::Text(_) => Found::End,
            };
            let failure = match found {
                Found::Row { length, end } => {
                    spans.push(at..at + length);
                    at += end;
                    continue;
                }
                Found::Skip(length) => {
                    at += length;
                    continue;
                }
                Found::End => break,
                // The complete rows are returned first, and the next call starts from here.
                Found::NeedMore | Found::Failure(_) if at > 0 => break,
                Found::Failure(error) => error,
                Found::NeedMore if rest.len() > sizes.max_row_bytes + 2 => sizes.row_too_long(),
                Found::NeedMore => {
                    window.grow()?;
                    continue;
                }
            };
            let mut place = self.origin.place(self.num_lines);
            place.row = self.has_row_on_line.then_some(self.num_rows + 1);
            return Err(failure.at(place));
        }
        Ok(at)
    }
}

/// Reads on to the first start of a row after `from`, or to the end. `None` if a row is too long.
pub(crate) fn find_boundary(
    window: &mut Window,
    from: usize,
    unit: TextRows,
    sizes: Sizes,
) -> Result<Option<usize>> {
    loop {
        let bytes = window.view();
        match lines::next_boundary(bytes, from, unit) {
            Some(boundary) => return Ok(Some(boundary)),
            None if window.is_whole() => return Ok(Some(bytes.len())),
            None if bytes.len() > from + sizes.max_row_bytes + 4 => return Ok(None),
            None => window.grow()?,
        }
    }
}
