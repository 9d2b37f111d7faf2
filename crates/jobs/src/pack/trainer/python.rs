//! Values written as Python source.

use serde_json::Value;
use trainio_core::display::is_unprintable;

/// A JSON value as a Python expression.
pub(super) fn literal(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => string(text),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", "))
        }
        Value::Object(entries) => {
            let entry = |(key, value): (&String, _)| format!("{}: {}", string(key), literal(value));
            format!("{{{}}}", Vec::from_iter(entries.iter().map(entry)).join(", "))
        }
    }
}

/// A string literal that holds nothing which the command would escape again when it prints.
pub(super) fn string(text: &str) -> String {
    // JSON's escapes are also Python's. Every unprintable character fits in four hex digits.
    let escape = |c: char| match is_unprintable(c) {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    Value::from(text).to_string().chars().map(escape).collect()
}
