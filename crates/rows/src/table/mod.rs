//! CSV and TSV. Every cell stays text: `007` and `NA` are not numbers or nulls.

mod dialect;
mod guess;
mod record;

use std::collections::HashSet;
use std::sync::Arc;

use trainio_core::text::without_bom;
use trainio_core::{Error, Result, display};

pub(crate) use dialect::Dialect;
pub(crate) use guess::guess;
use record::{Cell, Ending};

use crate::framing::Found;
use crate::limits::{MAX_COLUMNS, MAX_NAME_BYTES, cut_off, cut_off_character};
use crate::{Row, lines};

const STRAY_QUOTE: &str = "text follows the closing quote of a cell";
const QUOTING: &str = "put such a cell in quotes, and double each quote in it";

/// The names of the columns. An unnamed one, such as pandas' index, has an empty name.
#[derive(Debug, Default)]
pub(crate) struct Header {
    dialect: Dialect,
    names: Vec<String>,
    /// The number of columns up to the last one that has a name.
    num_required: usize,
    /// The header's line, so that a repeat of it is recognised in concatenated files.
    line: Vec<u8>,
    /// CRLF or CR, if the file's lines end with that. Line ends inside cells are then assumed to be
    /// the same, and are turned into LF.
    foreign_line_end: Option<&'static str>,
}

impl Header {
    fn new(line: &[u8], line_end: &[u8], dialect: Dialect) -> Result<Self> {
        let as_input =
            |error: Error| Error::bad_input(format!("in the header, {}", error.message()));
        let hint = "name the file's encoding, as in `--encoding windows-1252`";
        lines::utf8(line).map_err(|error| as_input(error).with_hint(hint))?;
        let mut names = Vec::new();
        let keep = |cell: Cell<'_>| names.extend((names.len() <= MAX_COLUMNS).then(|| cell.name()));
        if let Ending::StrayQuote(_) = record::scan(line, true, &dialect, keep) {
            return Err(as_input(Error::bad_row(STRAY_QUOTE)).with_hint(QUOTING));
        }
        if names.len() > MAX_COLUMNS || names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
            let [columns, bytes] =
                [MAX_COLUMNS, MAX_NAME_BYTES].map(|it| display::grouped(it as u64));
            return Err(Error::bad_input(format!(
                "the header is beyond the limits of {columns} columns and {bytes} bytes in a name"
            ))
            .with_hint("check that the first line names the columns, and that it ends"));
        }
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            let message = format!("the header has two columns named `{}`", display::excerpt(name));
            return Err(Error::bad_input(message).with_hint("rename one of them"));
        }
        let foreign_line_end = ["\r\n", "\r"].into_iter().find(|end| end.as_bytes() == line_end);
        let num_required = names.iter().rposition(|name| !name.is_empty()).map_or(0, |at| at + 1);
        let line = without_bom(line).to_vec();
        Ok(Self { dialect, names, num_required, line, foreign_line_end })
    }

    /// Whether a record has several lines, each with the header's number of separators.
    fn could_be_rows(&self, record: &[u8]) -> bool {
        let (Some(separator), record) = (self.dialect.separator, record.trim_ascii_end()) else {
            return false;
        };
        let is_row =
            |line: &[u8]| line.split(|&byte| byte == separator).count() == self.names.len();
        self.names.len() > 1
            && record.contains(&b'\n')
            && record.split(|&it| it == b'\n').all(is_row)
    }

    pub(crate) fn parse(&self, bytes: &[u8], lacks_line_end: bool) -> Result<Row> {
        if lacks_line_end && lines::ends_inside_character(bytes) {
            return Err(cut_off_character("its last row"));
        }
        let mut cells = Vec::with_capacity(self.num_required.min(bytes.len()));
        let (mut num_cells, mut is_long) = (0, false);
        let ending = record::scan(bytes, true, &self.dialect, |cell| {
            is_long |= num_cells >= self.names.len() && !cell.is_empty();
            cells.extend((num_cells < self.num_required).then_some(cell));
            num_cells += 1;
        });
        if let Ending::StrayQuote(_) = ending {
            return Err(Error::bad_row(STRAY_QUOTE).with_hint(QUOTING));
        }
        if self.dialect.has_bare_quotes && self.could_be_rows(bytes) {
            return Err(Error::bad_row("a quotation spans lines that each look like a whole row")
                .with_hint(
                    "if they are rows, enclose those cells in quotes and double their own",
                ));
        }
        // Empty cells past the header, and unnamed columns at its end, are a spreadsheet's padding.
        let is_short = num_cells < self.num_required;
        if is_short && lacks_line_end {
            return Err(cut_off("its last row"));
        }
        if is_short || is_long {
            let found = display::counted(num_cells as u64, "cell");
            let message = format!("the row has {found}, but the header has {}", self.names.len());
            return Err(Error::bad_row(message));
        }
        lines::utf8(bytes)?;
        let named = self.names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let text = |cell: Cell<'_>| match self.foreign_line_end {
            Some(end) if cell.bytes.contains(&b'\r') => cell.text().replace(end, "\n"),
            _ => cell.text().into_owned(),
        };
        Ok(named.map(|(name, cell)| (name.clone(), text(cell).into())).collect())
    }
}

/// Finds the header, then the rows.
pub(crate) struct Framer {
    dialect: Dialect,
    num_title_bytes: usize,
    header: Option<Arc<Header>>,
}

impl Framer {
    pub(crate) fn new(dialect: Dialect) -> Self {
        Self { dialect, num_title_bytes: dialect.header_offset, header: None }
    }

    pub(crate) fn header(&self) -> Arc<Header> {
        self.header.clone().unwrap_or_default()
    }

    /// Finds what is at the front of `bytes`. `is_whole` says that they are all that is left of the
    /// stream.
    pub(crate) fn next(&mut self, bytes: &[u8], is_whole: bool) -> Found {
        if bytes.is_empty() && is_whole {
            return Found::End;
        }
        if (1..=bytes.len()).contains(&self.num_title_bytes) {
            return Found::Skip(std::mem::take(&mut self.num_title_bytes));
        }
        // pandas writes the empty text of a lone column as `""`, which is a row.
        let is_lone = self.dialect.separator.is_none();
        let mut is_empty = true;
        let note = |cell: Cell<'_>| is_empty &= cell.is_empty() && !(is_lone && cell.is_quoted);
        let ending = record::scan(bytes, false, &self.dialect, note);
        let from = match ending {
            Ending::Whole(at) | Ending::StrayQuote(at) => at,
            Ending::InQuotes if is_whole => return Found::Failure(unclosed_quote()),
            Ending::InQuotes => return Found::NeedMore,
        };
        let (length, end) = match lines::next_end(bytes, from) {
            Some(end) if is_whole || end.end < bytes.len() => (end.start, end.end),
            None if is_whole => (bytes.len(), bytes.len()),
            _ => return Found::NeedMore,
        };
        let line = &bytes[..length];
        if let Ending::StrayQuote(_) = ending {
            // The start of the next row is certain only if this record is one line and its quotes
            // are paired.
            if memchr::memchr_iter(b'"', line).count() % 2 == 1 || lines::count_ends(line) > 0 {
                return Found::Failure(Error::bad_input(STRAY_QUOTE).with_hint(QUOTING));
            }
            is_empty = false;
        }
        match &self.header {
            _ if is_empty => {}
            None => match Header::new(line, &bytes[length..end], self.dialect) {
                Ok(header) => self.header = Some(Arc::new(header)),
                Err(error) => return Found::Failure(error),
            },
            Some(header)
                if header.line == without_bom(line)
                    && (!is_lone || line.starts_with(lines::BOM)) => {}
            Some(_) => return Found::Row { length, end },
        }
        Found::Skip(end)
    }
}

fn unclosed_quote() -> Error {
    cut_off("a quoted cell").with_hint("copy or download it again, or close the quote")
}
