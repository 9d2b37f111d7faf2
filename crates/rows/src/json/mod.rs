//! JSON as data tools write it.
//!
//! The parser is our own because serde_json refuses Python's `NaN`, keeps the last of two equal
//! keys without a word, and cannot validate a value that it skips. Tests hold the two together on
//! everything else.

mod cursor;
mod frame;
mod texts;
mod tree;

pub(crate) use frame::{Frame, Framer, frame, rows_of_lines};
pub use texts::TextBuffer;
pub(crate) use texts::find_texts;
pub(crate) use tree::{is_valid_start, parse_row, parse_value};

use trainio_core::{Error, ErrorKind, display};

use crate::{MAX_DEPTH, lines};

/// What is wrong with some JSON text, and at which byte.
#[derive(Debug)]
struct Fault {
    at: usize,
    cause: Cause,
}

#[derive(Debug)]
enum Cause {
    Expected(&'static str),
    ControlCode,
    LoneSurrogate,
    DuplicateKey(Box<str>),
    TooDeep,
}

/// How the ends of a row were found, which decides how far a syntax error reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bounds {
    /// By line ends or by Parquet, whatever the row holds.
    Certain,
    /// By counting brackets and quotes, so a broken row may have swallowed others.
    Counted,
}

impl Fault {
    #[cold]
    fn describe(&self, text: &str, bounds: Bounds) -> Error {
        let at = text.floor_char_boundary(self.at);
        let (before, rest) = text.split_at(at);
        let line_start = before.rfind(['\n', '\r']).map_or(0, |end| end + 1);
        let column = before[line_start..].chars().count() + 1;
        let position = match lines::count_ends(before.as_bytes()) {
            0 => format!("column {column}"),
            count => format!("line {} of the row, column {column}", count + 1),
        };
        let found = rest.chars().take(16).take_while(|c| !matches!(c, '\n' | '\r'));
        let found = display::excerpt(&found.collect::<String>());
        let error = Error::bad_row(match &self.cause {
            Cause::LoneSurrogate => {
                let escape = rest.get(..6).unwrap_or(rest);
                return Error::bad_row(format!("lone surrogate `{escape}` at {position}"));
            }
            Cause::DuplicateKey(key) => {
                let key = display::excerpt(key);
                return Error::bad_row(format!("duplicate key `{key}` with different values"));
            }
            Cause::TooDeep => format!("JSON is nested deeper than the limit of {MAX_DEPTH} levels"),
            Cause::ControlCode => {
                let code = rest.chars().next().unwrap_or_default().escape_default();
                format!("invalid JSON at {position}: a string holds an unescaped `{code}`")
            }
            Cause::Expected(what) if rest.is_empty() => {
                format!("invalid JSON: expected {what}, but the row ends")
            }
            Cause::Expected(what) => {
                format!("invalid JSON at {position}: expected {what}, found `{found}`")
            }
        });
        match bounds {
            Bounds::Certain => error,
            Bounds::Counted => unskippable(error),
        }
    }
}

fn unskippable(error: Error) -> Error {
    error.with_kind(ErrorKind::BadInput).with_hint(
        "fix the file, or name its format with `--input-format`; \
         only in JSON lines can a row with broken syntax be skipped",
    )
}
