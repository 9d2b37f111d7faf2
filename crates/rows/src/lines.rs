//! Lines and paragraphs. LF, CRLF and a lone CR each end a line. Unicode separators such as U+2028
//! are ordinary text.

use std::ops::Range;

use encoding_rs::{Encoding, UTF_8};
use memchr::{memchr, memchr_iter, memchr2};
use trainio_core::text::without_bom;
use trainio_core::{Error, Result};

use crate::TextRows;

const WRONG_ENCODING: &str = "name the file's encoding, as in `--encoding windows-1252`, \
    or leave out such rows with `--on-bad-row skip`";
/// The decoder writes this for bytes that it cannot decode. It never occurs in UTF-8, so it makes
/// its own row invalid and no other.
pub(crate) const UNDECODABLE: u8 = 0xff;
pub(crate) const BOM: &[u8] = trainio_core::text::BOM.as_bytes();

/// `bytes` without leading white space and byte-order marks.
pub(crate) fn trim_start(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.trim_ascii_start().strip_prefix(BOM) {
        bytes = rest;
    }
    bytes.trim_ascii_start()
}

pub(crate) fn is_blank(bytes: &[u8]) -> bool {
    trim_start(bytes).is_empty()
}

/// The number of line ends in `bytes`, which must not stop between a CR and its LF.
pub(crate) fn count_ends(bytes: &[u8]) -> u64 {
    let lone_returns = memchr_iter(b'\r', bytes).filter(|&at| bytes.get(at + 1) != Some(&b'\n'));
    (memchr_iter(b'\n', bytes).count() + lone_returns.count()) as u64
}

/// The first line end at or after `from`.
pub(crate) fn next_end(bytes: &[u8], from: usize) -> Option<Range<usize>> {
    let at = from + memchr2(b'\n', b'\r', bytes.get(from..)?)?;
    Some(at..at + if bytes[at..].starts_with(b"\r\n") { 2 } else { 1 })
}

/// Every line, without its end.
pub(crate) fn all(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = Some(next).filter(|&start| start < bytes.len())?;
        let end = next_end(bytes, start).unwrap_or(bytes.len()..bytes.len());
        next = end.end;
        Some(start..end.start)
    })
}

/// The first offset after `from` where a row is certain to start, whatever follows `bytes`.
pub(crate) fn next_boundary(bytes: &[u8], from: usize, unit: TextRows) -> Option<usize> {
    // A CR at the very end may be half of a CRLF.
    let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
    let mut start = next_end(bytes, from)?.end;
    match unit {
        TextRows::Line => Some(start),
        TextRows::File => None,
        TextRows::Paragraph => loop {
            let end = next_end(bytes, start)?;
            if is_blank(&bytes[start..end.start]) {
                return Some(end.end);
            }
            start = end.end;
        },
    }
}

/// Where the rows of `bytes` are.
pub(crate) fn rows(bytes: &[u8], unit: TextRows) -> Vec<Range<usize>> {
    if unit == TextRows::File {
        return (!is_blank(bytes)).then_some(0..bytes.len()).into_iter().collect();
    }
    let mut rows: Vec<Range<usize>> = Vec::new();
    let mut joins_last = false;
    for line in all(bytes) {
        let has_text = !is_blank(&bytes[line.clone()]);
        match rows.last_mut() {
            _ if !has_text => {}
            Some(paragraph) if joins_last => paragraph.end = line.end,
            _ => rows.push(line),
        }
        joins_last = has_text && unit == TextRows::Paragraph;
    }
    rows
}

/// `bytes` as text, or a bad row.
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| {
        let at = bytes.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
        let before = text_before(bytes, at);
        Error::bad_row(format!("invalid UTF-8: byte 0x{:02x} after `{before}`", bytes[at]))
            .with_hint(WRONG_ENCODING)
    })
}

/// Refuses a row of transcoded text in which the decoder has marked bytes as undecodable.
pub(crate) fn check_decoded(bytes: &[u8], encoding: &'static Encoding) -> Result<()> {
    let at = (encoding != UTF_8).then(|| memchr(UNDECODABLE, bytes)).flatten();
    at.map_or(Ok(()), |at| {
        let (name, before) = (encoding.name(), text_before(bytes, at));
        Err(Error::bad_row(format!("invalid {name} after `{before}`")).with_hint(WRONG_ENCODING))
    })
}

/// Replaces a hint to pass `--encoding`, which has no effect on a file with a byte-order mark.
pub(crate) fn with_bom_hint(error: Error) -> Error {
    if !error.hint().is_some_and(|hint| hint.contains("--encoding")) {
        return error;
    }
    error.with_hint(
        "the file's byte-order mark gives its encoding, so repair the text or export it again",
    )
}

/// The few characters before `at`, to quote in a message.
fn text_before(bytes: &[u8], at: usize) -> String {
    let before = String::from_utf8_lossy(&bytes[at.saturating_sub(20)..at]);
    trainio_core::display::excerpt(before.trim_start_matches('\u{fffd}'))
}

/// Whether `bytes` stop in the middle of a character.
pub(crate) fn ends_inside_character(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err_and(|error| error.error_len().is_none())
}

/// A row of plain text with its line ends turned into LF and its byte-order marks removed.
pub(crate) fn clean_text<'a>(bytes: &'a [u8], buffer: &'a mut String) -> Result<&'a str> {
    let text = utf8(without_bom(bytes))?;
    let bytes = text.as_bytes();
    let has_mark = || memchr_iter(b'\n', bytes).any(|at| bytes[at + 1..].starts_with(BOM));
    if memchr(b'\r', bytes).is_none() && !has_mark() {
        return Ok(text);
    }
    buffer.clear();
    for line in all(bytes) {
        let has_end = line.end < bytes.len();
        buffer.push_str(text[line].trim_start_matches('\u{feff}'));
        buffer.extend(has_end.then_some('\n'));
    }
    Ok(buffer)
}
