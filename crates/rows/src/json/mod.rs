//! Rows of JSON: where they end, their values, and the texts under one key.

mod frame;
mod texts;

pub(crate) use frame::{Frame, Framer, frame, rows_of_lines};
use serde_json::Value;
pub use texts::TextBuffer;
pub(crate) use texts::find_texts;
use trainio_core::{Error, ErrorKind, Result};
use trainio_json::{Builder, Cause, Fault, Rules};

use crate::{Row, kind_of, lines};

/// How the ends of a row were found, which decides whether a row with a syntax error can be
/// skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bounds {
    /// By line ends or by Parquet, so the bounds are right even if the row is broken.
    Certain,
    /// By counting brackets and quotes, so a broken row may have swallowed others.
    Counted,
}

/// Parses one row, and adds to `inexact` each key that holds a number which `Value` cannot.
pub(crate) fn parse_row(bytes: &[u8], bounds: Bounds, inexact: &mut Vec<String>) -> Result<Row> {
    let text = lines::utf8(bytes)?;
    let mut builder = Builder::new(Rules::Rows);
    match builder.whole(text, Some(inexact)).map_err(|fault| row_error(&fault, text, bounds))? {
        Value::Object(row) => Ok(row),
        other => Err(Error::bad_row(format!("the row is {}, not a JSON object", kind_of(&other)))),
    }
}

/// Parses any value, and sets `is_inexact` if it holds a number which `Value` cannot.
pub(crate) fn parse_value(text: &str, is_inexact: &mut bool) -> Result<Value> {
    let mut builder = Builder::new(Rules::Rows);
    let value =
        builder.whole(text, None).map_err(|fault| row_error(&fault, text, Bounds::Certain))?;
    *is_inexact |= builder.num_inexact > 0;
    Ok(value)
}

/// Whether `bytes` are a value, or could be one if more followed.
pub(crate) fn is_valid_start(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    first_fault(&text).is_none_or(|fault| fault.at == text.len())
}

fn first_fault(text: &str) -> Option<Fault> {
    Builder::new(Rules::Rows).whole(text, None).err()
}

#[cold]
fn row_error(fault: &Fault, text: &str, bounds: Bounds) -> Error {
    let error = Error::bad_row(fault.describe(text, "row"));
    let is_syntax_sound = matches!(fault.cause, Cause::LoneSurrogate | Cause::DuplicateKey(_));
    if bounds == Bounds::Certain || is_syntax_sound { error } else { unskippable(error) }
}

fn unskippable(error: Error) -> Error {
    error.with_kind(ErrorKind::BadInput).with_hint(
        "fix the file, or name its format with `--input-format`; \
         only in JSON lines can a row with broken syntax be skipped",
    )
}

/// Appends `string` to `text` as a JSON string.
pub(crate) fn write_string(string: &str, text: &mut Vec<u8>) {
    const BLOCK: usize = 16;
    let is_special = |byte: u8| (byte < 0x20) | (byte == b'"') | (byte == b'\\');
    let mut rest = string.as_bytes();
    text.reserve(rest.len() + 2);
    text.push(b'"');
    loop {
        // Whole blocks are checked without a branch, so that the compiler uses vectors.
        let is_plain =
            |block: &&[u8; BLOCK]| !block.iter().fold(false, |any, &it| any | is_special(it));
        let start = BLOCK * rest.as_chunks().0.iter().take_while(is_plain).count();
        let end = start + rest[start..].iter().take_while(|&&it| !is_special(it)).count();
        text.extend_from_slice(&rest[..end]);
        match rest.get(end) {
            None => return text.push(b'"'),
            Some(b'\n') => text.extend_from_slice(b"\\n"),
            Some(b'\t') => text.extend_from_slice(b"\\t"),
            Some(b'\r') => text.extend_from_slice(b"\\r"),
            Some(&byte @ (b'"' | b'\\')) => text.extend_from_slice(&[b'\\', byte]),
            Some(byte) => text.extend_from_slice(format!("\\u{byte:04x}").as_bytes()),
        }
        rest = &rest[end + 1..];
    }
}
