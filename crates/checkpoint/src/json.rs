//! The JSON files of a checkpoint, such as its config and its trainer's state.

use serde_json::Value;
use trainio_core::{Result, text};

use crate::Node;
use crate::blob::Blob;
use crate::damage::damaged;
use crate::failed_download::refuse_failed_download;

/// Parses a JSON file. A file with several values in a row, such as a log, gives a list.
pub(crate) fn read(file: &Blob) -> Result<Value> {
    refuse_failed_download(file)?;
    let bytes = file.read_all()?;
    let values = trainio_json::parse_all(text::read_text(&file.name, &bytes)?);
    let mut values = values.map_err(|error| damaged(&file.name, error.message()))?;
    match values.len() {
        0 => Err(damaged(&file.name, "it holds no value")),
        1 => Ok(values.remove(0)),
        _ => Ok(values.into()),
    }
}

pub(crate) fn to_blob(value: &Value) -> Blob {
    Blob::memory(trainio_json::to_text(value).into())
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
        Value::String(text) => match trainio_json::non_finite_word(&text) {
            Some(word) => Node::Name(word.into()),
            None => Node::Str(text),
        },
        Value::Array(items) => Node::List(items.into_iter().map(to_node).collect()),
        Value::Object(entries) => Node::dict(entries.into_iter().map(|(k, v)| (k, to_node(v)))),
    }
}
