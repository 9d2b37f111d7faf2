//! Where JSON values end, found by counting brackets and quotes without parsing.

use std::ops::Range;

use memchr::memmem::Finder;
use trainio_core::{Error, display};
use trainio_json::next_special;

use super::{Bounds, first_fault, row_error, unskippable};
use crate::framing::Found;
use crate::limits::cut_off;
use crate::{MAX_DEPTH, TextRows, lines};

/// How the value at the start of some bytes ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// The value ends after this many bytes.
    Whole(usize),
    /// The value does not end within the bytes.
    Open,
    /// The value is invalid: its first this many bytes hold a line end inside a string, or nesting
    /// that is too deep.
    Broken(usize),
}

pub(crate) fn frame(bytes: &[u8]) -> Frame {
    if !matches!(bytes.first(), Some(b'{' | b'[' | b'"')) {
        let is_end = |byte: &u8| matches!(byte, b',' | b']') || byte.is_ascii_whitespace();
        return bytes
            .iter()
            .skip(1)
            .position(is_end)
            .map_or(Frame::Open, |at| Frame::Whole(at + 1));
    }
    let (mut at, mut depth) = (0, 0);
    while let Some(&byte) = bytes.get(at) {
        at += 1;
        match byte {
            b'{' | b'[' if depth == MAX_DEPTH => return Frame::Broken(at),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b'"' => loop {
                at = next_special(bytes, at) + 1;
                match bytes.get(at - 1) {
                    Some(b'"') => break,
                    Some(b'\\') => at = bytes.len().min(at + 1),
                    Some(_) => return Frame::Broken(at),
                    None => return Frame::Open,
                }
            },
            _ => continue,
        }
        if depth == 0 {
            return Frame::Whole(at);
        }
    }
    Frame::Open
}

/// The byte ranges of the rows in JSON lines.
///
/// Concatenating files that lack a final line end puts two objects on one line. Both count as rows.
pub(crate) fn rows_of_lines(bytes: &[u8]) -> Vec<Range<usize>> {
    let joints = [Finder::new("}{\""), Finder::new("}\u{feff}")];
    let has_joint = |bytes: &[u8]| joints.iter().any(|joint| joint.find(bytes).is_some());
    let lines = lines::rows(bytes, TextRows::Line);
    if !has_joint(bytes) {
        return lines;
    }
    let mut rows = Vec::with_capacity(lines.len());
    for Range { mut start, end } in lines {
        let is_joined = has_joint(&bytes[start..end]);
        while is_joined && let value = lines::trim_start(&bytes[start..end]) {
            let Frame::Whole(length) = frame(value) else { break };
            let (joint, rest) = (end - value.len() + length, lines::trim_start(&value[length..]));
            if !value.starts_with(b"{") || rest.first().is_some_and(|&byte| byte != b'{') {
                break;
            }
            rows.push(start..joint);
            start = end - rest.len();
        }
        rows.extend((start < end).then_some(start..end));
    }
    rows
}

/// Finds the rows of a stream of arrays and objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Framer {
    #[default]
    Outside,
    BeforeItem,
    AfterItem,
}

impl Framer {
    /// Finds what is at the front of `bytes`. `is_whole` says that they are all that is left of the
    /// stream.
    pub(crate) fn next(&mut self, bytes: &[u8], is_whole: bool) -> Found {
        if !is_whole && bytes.len() < lines::BOM.len() {
            return Found::NeedMore;
        }
        let num_blank = bytes.len() - lines::trim_start(bytes).len();
        if num_blank > 0 {
            // A final CR is not consumed until the next byte is known, so that a CRLF counts as one
            // line end.
            let may_be_half = !is_whole && num_blank == bytes.len() && bytes.ends_with(b"\r");
            return Found::Skip(num_blank - usize::from(may_be_half));
        }
        *self = match (*self, bytes.first()) {
            (Self::Outside, None) => return Found::End,
            (_, None) => return Found::Failure(cut_off("the JSON array")),
            (Self::Outside, Some(b'[')) | (Self::AfterItem, Some(b',')) => Self::BeforeItem,
            (Self::BeforeItem | Self::AfterItem, Some(b']')) => Self::Outside,
            (Self::Outside, Some(b'{')) | (Self::BeforeItem, _) => {
                return self.row(bytes, is_whole);
            }
            (Self::Outside, _) => return unexpected("`{` or `[`", bytes, is_whole),
            (Self::AfterItem, _) => return unexpected("`,` or `]`", bytes, is_whole),
        };
        Found::Skip(1)
    }

    fn row(&mut self, bytes: &[u8], is_whole: bool) -> Found {
        let (known, is_broken) = match frame(bytes) {
            Frame::Whole(length) => {
                if *self == Self::BeforeItem {
                    *self = Self::AfterItem;
                }
                return Found::Row { length, end: length };
            }
            Frame::Open if !is_whole => return Found::NeedMore,
            Frame::Open => (bytes, false),
            Frame::Broken(length) => (&bytes[..length], true),
        };
        // A missing bracket also leaves a row open, and the parser can say where that was.
        let text = String::from_utf8_lossy(known);
        let longest_token = "\\ud83d\\ude00".len();
        let is_cause = |at: usize| is_broken || at + longest_token < text.len();
        Found::Failure(match first_fault(&text) {
            Some(fault) if is_cause(fault.at) => {
                unskippable(row_error(&fault, &text, Bounds::Counted))
            }
            _ => cut_off("a JSON object"),
        })
    }
}

fn unexpected(expected: &str, bytes: &[u8], is_whole: bool) -> Found {
    const MAX_SHOWN_BYTES: usize = 16;
    if !is_whole && bytes.len() < MAX_SHOWN_BYTES {
        return Found::NeedMore;
    }
    let shown = &bytes[..bytes.len().min(MAX_SHOWN_BYTES)];
    let shown = &shown[lines::all(shown).next().unwrap_or_default()];
    let found = display::excerpt(&String::from_utf8_lossy(shown));
    let message = format!("invalid JSON: expected {expected}, found `{found}`");
    Found::Failure(unskippable(Error::bad_input(message)))
}
