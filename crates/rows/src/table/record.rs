//! One record of a CSV or TSV file.
//!
//! The csv crate never fails: it reads a cut-off or stray quote as text that swallows later rows.
//! This scanner tells the cases apart.

use std::borrow::Cow;

use memchr::{memchr, memchr_iter, memchr3};

use trainio_core::text::without_bom;

use super::Dialect;

/// A cell, without the quotes around it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell<'a> {
    pub bytes: &'a [u8],
    pub is_quoted: bool,
}

impl Cell<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.trim_ascii().is_empty()
    }

    /// The text of the cell, with its doubled quotes undone.
    pub(super) fn text(&self) -> Cow<'_, str> {
        let mut text = match simdutf8::basic::from_utf8(self.bytes) {
            Ok(text) => Cow::Borrowed(text),
            Err(_) => String::from_utf8_lossy(self.bytes),
        };
        if self.is_quoted && memchr(b'"', self.bytes).is_some() {
            text = text.replace("\"\"", "\"").into();
        }
        text
    }

    pub(super) fn name(&self) -> String {
        self.text().trim().to_owned()
    }
}

/// How a record ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The record ends after this many bytes, at a line end or at the end of the bytes.
    Whole(usize),
    /// The bytes end in a quoted cell.
    InQuotes,
    /// Text follows a closing quote. This is the offset just after the quote.
    StrayQuote(usize),
}

/// Gives `each` the cells of the record at the start of `bytes`.
///
/// If `is_one_record`, `bytes` are known to be exactly one record, so a quote that is never closed
/// is ordinary text.
pub(super) fn scan<'a>(
    bytes: &'a [u8],
    is_one_record: bool,
    dialect: &Dialect,
    mut each: impl FnMut(Cell<'a>),
) -> Ending {
    let separator = dialect.separator.unwrap_or(b'\n');
    let is_cell_end =
        |at: usize| bytes.get(at).is_none_or(|b| [separator, b'\n', b'\r'].contains(b));
    let mut at = bytes.len() - without_bom(bytes).len();
    loop {
        let start = at;
        let mut quoted = None;
        let close = (bytes.get(start) == Some(&b'"')).then(|| closing_quote(bytes, start + 1));
        if close == Some(None) && !is_one_record {
            return Ending::InQuotes;
        }
        if let Some(Some(close)) = close {
            at = close + 1 + bytes[close + 1..].iter().take_while(|&&byte| byte == b' ').count();
            if is_cell_end(at) {
                quoted = Some(&bytes[start + 1..close]);
            } else if !dialect.has_bare_quotes {
                return Ending::StrayQuote(close + 1);
            }
        }
        if quoted.is_none() {
            let length = memchr3(separator, b'\n', b'\r', &bytes[start..]);
            at = length.map_or(bytes.len(), |length| start + length);
        }
        each(Cell { bytes: quoted.unwrap_or(&bytes[start..at]), is_quoted: quoted.is_some() });
        if dialect.separator.is_none() || bytes.get(at) != Some(&separator) {
            return Ending::Whole(at);
        }
        at += 1 + usize::from(dialect.is_padded && bytes.get(at + 1) == Some(&b' '));
    }
}

/// The first quote at or after `from` that is not doubled.
fn closing_quote(bytes: &[u8], from: usize) -> Option<usize> {
    let mut quotes = memchr_iter(b'"', &bytes[from..]).map(|at| from + at);
    loop {
        let at = quotes.next()?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        quotes.next();
    }
}
