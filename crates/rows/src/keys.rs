//! Finding a key in a row whose writer spelled it in another letter case.

use serde_json::Value;
use trainio_core::{Error, Result, display};

use crate::Row;

/// The value under `key`, or else under the one key that differs from it only in letter case.
///
/// Two such keys and no exact one are a bad row, since either could be meant.
pub fn find_key<'row>(row: &'row Row, key: &str) -> Result<Option<&'row Value>> {
    if let Some(value) = row.get(key) {
        return Ok(Some(value));
    }
    let found = position(row.keys().map(String::as_str), key)?;
    Ok(found.and_then(|index| row.values().nth(index)))
}

/// As [`find_key`], but a missing key is a bad row that lists the keys found.
pub fn require_key<'row>(row: &'row Row, key: &str) -> Result<&'row Value> {
    find_key(row, key)?.ok_or_else(|| missing_key(key, row.keys()))
}

/// The bad-row error for a row that has the keys `found`, but not `key`.
pub fn missing_key(key: &str, found: impl IntoIterator<Item = impl std::fmt::Display>) -> Error {
    Error::bad_row(format!("there is no key `{key}`; found {}", display::names(found)))
}

/// Which of `names` stands for `key`, by the rule of [`find_key`].
pub(crate) fn position<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    key: &str,
) -> Result<Option<usize>> {
    if let Some(index) = names.clone().position(|name| name == key) {
        return Ok(Some(index));
    }
    let mut near = names.enumerate().filter(|(_, name)| same_but_for_case(name, key));
    match (near.next(), near.next()) {
        (Some((_, first)), Some((_, second))) => {
            Err(Error::bad_row(format!("`{key}` could mean `{first}` or `{second}`")))
        }
        (only, _) => Ok(only.map(|(index, _)| index)),
    }
}

pub(crate) fn same_but_for_case(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        return a.eq_ignore_ascii_case(b);
    }
    a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase))
}

/// Gives `each` the string in `value`, or each string of a list, once all are known to be strings.
pub(crate) fn visit_texts(
    key: &str,
    value: &Value,
    each: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if let Some(item) = items.iter().find(|item| !item.is_string()) {
        let list = if value.is_array() { "a list that holds " } else { "" };
        return Err(Error::bad_row(format!(
            "`{key}` is {list}{}, but must be a string or a list of strings",
            kind_of(item)
        )));
    }
    items.iter().filter_map(Value::as_str).try_for_each(each)
}

/// What `value` is, for a message: "a number", "a list", "null".
pub fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}
