//! The one reader of JSON that users wrote: rows, configs and trainers' states.
//!
//! It is our own for three reasons. Python writes `NaN` and `Infinity`, which serde_json refuses.
//! A row with two values under one key must be an error, and not silently lose the first. And a
//! [`Cursor`] can find one text in a row, and validate the rest, without building a tree.
//! `docs/benchmarks.md` compares its speed with that of two libraries.

mod cursor;
mod fault;
mod scan;
mod spacing;
mod tree;

pub use cursor::{Cursor, Scalar, Step};
pub use fault::{Cause, Fault};
pub use scan::next_special;
use serde_json::Value;
pub use spacing::PythonSpacing;
use trainio_core::{Error, Result};
pub use tree::{Builder, Rules};

/// The deepest nesting of lists and objects, counting the outermost one.
pub const MAX_DEPTH: usize = 128;

const NON_FINITE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The one value in the text of a file, read by [`Rules::Python`].
pub fn parse(text: &str) -> Result<Value> {
    Builder::new(Rules::Python).whole(text, None).map_err(|fault| in_file(&fault, text))
}

/// The values that follow one another in the text of a file, read by [`Rules::Python`].
pub fn parse_all(text: &str) -> Result<Vec<Value>> {
    let (mut cursor, mut builder) = (Cursor::new(text), Builder::new(Rules::Python));
    let values = std::iter::from_fn(|| cursor.peek().map(|_| builder.value(&mut cursor)));
    values.collect::<Step<_>>().map_err(|fault| in_file(&fault, text))
}

fn in_file(fault: &Fault, text: &str) -> Error {
    Error::bad_input(fault.describe(text, "file"))
}

/// `NaN`, `Infinity` or `-Infinity`, if `string` stands for one of those in a parsed value.
pub fn non_finite_word(string: &str) -> Option<&str> {
    string.strip_prefix('\0').filter(|word| NON_FINITE_WORDS.contains(word))
}

/// A parsed value as indented text, with `NaN` and the infinities as Python writes them.
pub fn to_text(value: &Value) -> String {
    let unquote = |text: String, word: &&str| text.replace(&format!(r#""\u0000{word}""#), word);
    NON_FINITE_WORDS.iter().fold(format!("{value:#}\n"), unquote)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_python_writes_comes_back_as_it_was() {
        let text = "{\n  \"a\": [\n    NaN,\n    -Infinity,\n    \"NaN \\\"Infinity\"\n  ]\n}\n";
        assert_eq!(to_text(&parse(text).unwrap()), text);
    }

    #[test]
    fn the_last_of_two_equal_keys_counts_as_in_python() {
        assert_eq!(parse(r#"{"a": 1, "a": 2}"#), Ok(serde_json::json!({"a": 2})));
    }

    #[test]
    fn a_log_is_several_values_and_a_mistake_has_its_line() {
        assert_eq!(parse_all("{}\n[1] 2\n").map(|values| values.len()), Ok(3));
        let error = parse("{\r\n \"a\": 1,\r\n}").unwrap_err();
        assert!(error.message().contains("line 3 of the file, column 1"), "{error}");
    }
}
