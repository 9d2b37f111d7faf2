//! JSON as Python writes it, which may hold `NaN`, `Infinity` and `-Infinity`.
//!
//! A [`Value`] has no such numbers, so each is held as a string that starts with a NUL.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use serde_json::{Deserializer, Value};
use trainio_core::Result;

use crate::blob::Blob;
use crate::{Node, damaged, formats};

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The value in a file. Several values in a row, as a log has them, give a list.
pub(crate) fn read(file: &Blob) -> Result<Value> {
    formats::refuse_stand_in(file)?;
    let bytes = file.read_all()?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut values: Vec<Value> =
        or_with_words(text, |it| Deserializer::from_slice(it).into_iter().collect())
            .map_err(|cause| damaged(&file.name, cause))?;
    match values.len() {
        0 => Err(damaged(&file.name, "it holds no value")),
        1 => Ok(values.remove(0)),
        _ => Ok(values.into()),
    }
}

/// The one value in `text`.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    or_with_words(text.as_bytes(), |it| serde_json::from_slice(it))
}

fn or_with_words<T>(
    text: &[u8],
    parse: impl Fn(&[u8]) -> serde_json::Result<T>,
) -> serde_json::Result<T> {
    parse(text).or_else(|_| parse(&with_words_quoted(text)))
}

fn with_words_quoted(text: &[u8]) -> Cow<'_, [u8]> {
    static STRING_OR_WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)"(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is valid")
    });
    STRING_OR_WORD.replace_all(text, |found: &Captures| match &found[0] {
        string @ [b'"', ..] => string.to_vec(),
        word => [br#""\u0000"#, word, b"\""].concat(),
    })
}

/// Indented text, with those numbers as Python wrote them.
pub fn to_text(value: &Value) -> String {
    let unquote = |text: String, word: &&str| text.replace(&format!(r#""\u0000{word}""#), word);
    WORDS.iter().fold(format!("{value:#}\n"), unquote)
}

pub(crate) fn to_blob(value: &Value) -> Blob {
    Blob::memory(to_text(value).into())
}

pub(crate) fn to_node(value: Value) -> Node {
    match value {
        Value::Null => Node::None,
        Value::Bool(flag) => Node::Bool(flag),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => Node::Int(whole),
            (_, Some(float)) if number.is_f64() => Node::Float(float),
            _ => Node::Name(number.to_string()),
        },
        Value::String(text) => match text.strip_prefix('\0').filter(|it| WORDS.contains(it)) {
            Some(word) => Node::Name(word.into()),
            None => Node::Str(text),
        },
        Value::Array(items) => Node::List(items.into_iter().map(to_node).collect()),
        Value::Object(entries) => Node::dict(entries.into_iter().map(|(k, v)| (k, to_node(v)))),
    }
}
