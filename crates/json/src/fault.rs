//! What is wrong with JSON text, and how to say it.

use trainio_core::display::excerpt;

use crate::MAX_DEPTH;

/// A mistake in JSON text.
#[derive(Debug)]
pub struct Fault {
    /// The byte offset at which the mistake was found.
    pub at: usize,
    /// The kind of mistake.
    pub cause: Cause,
}

/// A kind of mistake.
#[derive(Debug)]
pub enum Cause {
    /// The syntax requires this here, but the text has something else.
    Expected(&'static str),
    /// A string holds a control code that is not escaped.
    ControlCode,
    /// An escape such as `\ud83d` lacks the other half of its pair.
    LoneSurrogate,
    /// An object has this key twice, with different values.
    DuplicateKey(Box<str>),
    /// The nesting is deeper than [`MAX_DEPTH`].
    TooDeep,
}

impl Fault {
    /// The error message for this mistake in `text`. `unit` is what the message calls the text,
    /// such as "row" or "file".
    #[cold]
    pub fn describe(&self, text: &str, unit: &str) -> String {
        let (before, rest) = text.split_at(text.floor_char_boundary(self.at));
        let line_start = before.rfind(['\n', '\r']).map_or(0, |end| end + 1);
        let column = before[line_start..].chars().count() + 1;
        let position = match before.matches(['\n', '\r']).count() - before.matches("\r\n").count() {
            0 => format!("column {column}"),
            count => format!("line {} of the {unit}, column {column}", count + 1),
        };
        let found = rest.chars().take(16).take_while(|c| !matches!(c, '\n' | '\r'));
        let found = excerpt(&found.collect::<String>());
        match &self.cause {
            Cause::LoneSurrogate => {
                format!("lone surrogate `{}` at {position}", rest.get(..6).unwrap_or(rest))
            }
            Cause::DuplicateKey(key) => {
                format!("duplicate key `{}` with different values", excerpt(key))
            }
            Cause::TooDeep => format!("JSON is nested deeper than the limit of {MAX_DEPTH} levels"),
            Cause::ControlCode => {
                let code = rest.chars().next().unwrap_or_default().escape_default();
                format!("invalid JSON at {position}: a string holds an unescaped `{code}`")
            }
            Cause::Expected(what) if rest.is_empty() => {
                format!("invalid JSON: expected {what}, but the {unit} ends")
            }
            Cause::Expected(what) => {
                format!("invalid JSON at {position}: expected {what}, found `{found}`")
            }
        }
    }
}
