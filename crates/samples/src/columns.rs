//! Looks up a row's columns by name, and tracks which ones were used.

use std::borrow::Cow;
use std::cell::RefCell;

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};
use trainio_rows::{RawRow, Row, find_key, require_key};

/// A row, and the columns in which reading replaced a value that JSON cannot hold.
pub(crate) struct ParsedRow {
    pub row: Row,
    pub inexact: Vec<String>,
}

impl ParsedRow {
    pub(crate) fn new(raw: &RawRow) -> Result<Self> {
        let mut inexact = Vec::new();
        Ok(Self { row: raw.parse_noting_inexact(&mut inexact)?, inexact })
    }
}

#[derive(Clone)]
pub(crate) struct Columns<'a> {
    pub row: &'a Row,
    inexact: &'a [String],
    /// The columns that count as missing, because the user asked to leave them out.
    ignored: &'a [String],
    used: RefCell<Vec<&'a Value>>,
}

impl<'a> Columns<'a> {
    pub(crate) fn new(ParsedRow { row, inexact }: &'a ParsedRow, ignored: &'a [String]) -> Self {
        Self { row, inexact, ignored, used: RefCell::default() }
    }

    pub(crate) fn find(&self, name: &str) -> Option<&'a Value> {
        // Most lookups miss, and a linear scan of a few keys is the fastest way to find that out.
        let is_missing = !self.row.keys().any(|key| key.eq_ignore_ascii_case(name));
        if is_missing && name.is_ascii() || is_among(name, self.ignored) {
            return None;
        }
        // An ambiguous name counts as missing here; `require` says why.
        find_key(self.row, name).ok().flatten()
    }

    /// Whether the column holds a value. Tables give null to the columns that a row lacks.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some_and(|value| !value.is_null())
    }

    /// The first of `names` that holds a value.
    pub(crate) fn first_of(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.has(name))
    }

    /// The first of `names` whose value is not empty.
    pub(crate) fn first_filled(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.find(name).is_some_and(|value| !is_empty(value)))
    }

    /// The first of `names` that is not blank, or else the first that is not null.
    pub(crate) fn best_of(&self, names: &[&'static str]) -> Option<&'static str> {
        let is_written = |name: &&str| self.find(name).is_some_and(|value| !is_blank(value));
        names.iter().copied().find(is_written).or_else(|| self.first_of(names))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a Value> {
        let value = self.find(name).filter(|value| !value.is_null())?;
        self.used.borrow_mut().push(value);
        Some(value)
    }

    pub(crate) fn require(&self, name: &str) -> Result<&'a Value> {
        require_key(self.row, name)?;
        self.get(name).ok_or_else(|| match is_among(name, self.ignored) {
            true => Error::usage(format!("`{name}` is needed, but `--ignore-columns` names it")),
            false => Error::bad_row(format!("`{name}` is null")),
        })
    }

    /// Reads a text column. A number is converted to text, as it would be in a CSV file.
    pub(crate) fn text(&self, name: &str) -> Result<Cow<'a, str>> {
        match self.require(name)? {
            Value::String(text) => Ok(Cow::Borrowed(text)),
            Value::Number(number) => Ok(Cow::Owned(number.to_string())),
            other => Err(wrong_type(name, "text", other)),
        }
    }

    /// A column of text that may be missing or empty.
    pub(crate) fn optional_text(&self, name: &str) -> Result<Option<Cow<'a, str>>> {
        let text = self.get(name).map(|_| self.text(name)).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    pub(crate) fn list(&self, name: &str) -> Result<Cow<'a, [Value]>> {
        as_list(name, self.require(name)?)
    }

    /// A column with a list that may be missing or an empty cell.
    pub(crate) fn optional_list(&self, name: &str) -> Result<Option<Cow<'a, [Value]>>> {
        self.get(name).filter(|value| *value != "").map(|value| as_list(name, value)).transpose()
    }

    /// The text of the `--valid-key` column, which is read even if `--ignore-columns` names it.
    pub(crate) fn split_key(&self, name: &str) -> Result<String> {
        let value = require_key(self.row, name)?;
        if is_empty(value) {
            return Err(Error::bad_row(format!("`{name}`, the column of `--valid-key`, is empty")));
        }
        self.used.borrow_mut().push(value);
        Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    pub(crate) fn names(&self) -> String {
        names(self.row.keys())
    }

    /// Marks every column as used, because all of them are written out.
    pub(crate) fn use_all(&self) {
        let kept = self.row.iter().filter(|(name, _)| !is_among(name, self.ignored));
        self.used.borrow_mut().extend(kept.map(|(_, value)| value));
    }

    pub(crate) fn is_used(&self, value: &Value) -> bool {
        self.used.borrow().iter().any(|used| std::ptr::eq(*used, value))
    }

    /// The non-empty columns that were neither read nor ignored.
    pub(crate) fn unused(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let columns = self.row.iter().map(|(name, value)| (name.as_str(), value));
        columns.filter(|(name, value)| {
            !self.is_used(value) && !is_empty(value) && !is_among(name, self.ignored)
        })
    }

    /// The name and value of each text column that was read.
    pub(crate) fn used_texts(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let texts = self.row.iter().filter(|(_, value)| value.is_string() && self.is_used(value));
        texts.filter_map(|(name, value)| Some((name.as_str(), value.as_str()?)))
    }

    /// Gives `each` every string, at any depth, in the columns that were read.
    pub(crate) fn visit_used_texts(&self, each: &mut dyn FnMut(&str)) {
        let used = self.used.borrow();
        let firsts =
            (0..used.len()).filter(|&at| !used[..at].iter().any(|it| std::ptr::eq(*it, used[at])));
        firsts.for_each(|at| visit_strings(used[at], each));
    }

    /// Whether reading replaced a value in this column, such as NaN.
    pub(crate) fn is_inexact(&self, name: &str) -> bool {
        is_among(name, self.inexact) && !is_among(name, self.ignored)
    }

    pub(crate) fn is_any_used_inexact(&self) -> bool {
        self.inexact.iter().filter_map(|name| self.row.get(name)).any(|value| self.is_used(value))
    }
}

/// Gives `each` every string in `value`. Messages and tool calls may be stored as JSON text, whose
/// strings are then given in its place.
fn visit_strings(value: &Value, each: &mut dyn FnMut(&str)) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| visit_strings(item, each)),
        Value::Object(fields) => fields.values().for_each(|item| visit_strings(item, each)),
        Value::String(text) => {
            let may_be_json =
                text.starts_with("[{") || text.starts_with(['[', '{']) && text.contains('\\');
            match may_be_json.then(|| serde_json::from_str::<Value>(text).ok()).flatten() {
                Some(inner) => visit_strings(&inner, each),
                None => each(text),
            }
        }
        _ => {}
    }
}

/// Reads a list, which may be stored as JSON text, as in CSV files and many Parquet files.
pub(crate) fn as_list<'a>(name: &str, value: &'a Value) -> Result<Cow<'a, [Value]>> {
    match value {
        Value::Array(items) => Ok(Cow::Borrowed(items)),
        Value::String(_) if is_blank(value) => Err(Error::bad_row(format!("`{name}` is empty"))),
        Value::String(text) if is_printed_list(text) => Err(printed_by_python(name)),
        Value::String(text) => trainio_chat::parse_json(text).map(Cow::Owned).map_err(|cause| {
            Error::bad_row(format!("`{name}` is text, but not a JSON list: {cause}"))
        }),
        other => Err(wrong_type(name, "a list", other)),
    }
}

/// Whether a text is a list as Python prints it, which is what `Dataset.to_csv` writes.
pub(crate) fn is_printed_list(text: &str) -> bool {
    ["[{'", "['", "[['", "[array("].iter().any(|start| text.starts_with(start))
        && ["}]", "']", "\"]", "]]", ")]"].iter().any(|end| text.ends_with(end))
}

/// Whether a text is a message or a list of messages as Python prints it.
pub(crate) fn is_printed_chat(text: &str) -> bool {
    const SPEAKERS: &[&str] =
        &["'role': 'user'", "'role': 'assistant'", "'from': 'human'", "'from': 'gpt'"];
    (is_printed_list(text) || text.starts_with("{'") && text.ends_with('}'))
        && SPEAKERS.iter().any(|speaker| text.contains(speaker))
}

pub(crate) fn printed_by_python(name: &str) -> Error {
    Error::bad_row(format!("`{}` holds Python's printed form of a value, not JSON", excerpt(name)))
        .with_hint(
            "`to_csv` writes lists and objects in this form; save the data as JSONL or Parquet",
        )
}

pub(crate) fn wrong_type(name: &str, expected: &str, found: &Value) -> Error {
    let (name, found) = (excerpt(name), excerpt(&found.to_string()));
    Error::bad_row(format!("`{name}` must be {expected}, found `{found}`"))
}

/// The value of `key`, unless it is null. For a few keys, a linear scan is faster than hashing.
pub(crate) fn field<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    let mut fields = object.as_object()?.iter();
    fields.find(|(name, _)| *name == key).map(|(_, value)| value).filter(|value| !value.is_null())
}

/// The first of `keys` that is not null in `object`, with its value.
pub(crate) fn first_field<'a>(
    object: &'a Value,
    keys: &[&'static str],
) -> Option<(&'static str, &'a Value)> {
    keys.iter().find_map(|key| Some((*key, field(object, key)?)))
}

/// Whether a value holds nothing. Tables fill the cells that a row lacks with such values.
pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => matches!(text.trim(), "" | "[]" | "{}" | "null"),
        Value::Array(items) => items.iter().all(Value::is_null),
        Value::Object(fields) => fields.values().all(Value::is_null),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Whether a value is null or an empty CSV cell. Unlike [`is_empty`], this treats `[]` as text.
pub(crate) fn is_blank(value: &Value) -> bool {
    value.as_str().map_or(value.is_null(), |text| text.trim().is_empty())
}

/// Matches `system_prompt` also as `systemPrompt` and `System Prompt`.
pub(crate) fn is_one_of(name: &str, names: &[&str]) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_- ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    names.iter().any(|other| letters(other).eq(letters(name)))
}

/// Whether one of the words of a name is among `words`, as `cot` is in `Long_CoT` and `longCot`.
pub(crate) fn has_word(name: &str, words: &[&str]) -> bool {
    let is_wanted = |word: &str| words.iter().any(|it| it.eq_ignore_ascii_case(word));
    name.split(['_', '-', ' '])
        .any(|part| is_wanted(part) || snake_case(part).split('_').any(is_wanted))
}

pub(crate) fn is_among(name: &str, names: &[String]) -> bool {
    names.iter().any(|other| other.eq_ignore_ascii_case(name))
}

/// Converts `lossMask`, `Loss-Mask` and `loss mask` to `loss_mask`.
pub(crate) fn snake_case(name: &str) -> Cow<'_, str> {
    if name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
        return Cow::Borrowed(name);
    }
    let (mut snake, mut follows_lowercase) = (String::new(), false);
    for character in name.trim().chars() {
        if follows_lowercase && character.is_uppercase() {
            snake.push('_');
        }
        follows_lowercase = character.is_lowercase();
        snake.push(if character.is_alphanumeric() { character.to_ascii_lowercase() } else { '_' });
    }
    Cow::Owned(snake)
}
