//! A row's columns, looked up by name, with a record of which ones were used.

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
    pub fn new(raw: &RawRow) -> Result<Self> {
        let mut inexact = Vec::new();
        Ok(Self { row: raw.parse_noting_inexact(&mut inexact)?, inexact })
    }
}

pub(crate) struct Columns<'a> {
    pub row: &'a Row,
    inexact: &'a [String],
    used: RefCell<Vec<&'a Value>>,
}

impl<'a> Columns<'a> {
    pub fn new(ParsedRow { row, inexact }: &'a ParsedRow) -> Self {
        Self { row, inexact, used: RefCell::default() }
    }

    pub fn find(&self, name: &str) -> Option<&'a Value> {
        // An ambiguous name counts as missing here; `require` says why.
        find_key(self.row, name).ok().flatten()
    }

    /// Whether the column holds a value. Tables give null to the columns that a row lacks.
    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some_and(|value| !value.is_null())
    }

    /// The first of `names` that holds a value.
    pub fn first_of(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.has(name))
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        let value = self.find(name).filter(|value| !value.is_null())?;
        self.used.borrow_mut().push(value);
        Some(value)
    }

    pub fn require(&self, name: &str) -> Result<&'a Value> {
        require_key(self.row, name)?;
        self.get(name).ok_or_else(|| Error::bad_row(format!("`{name}` is null")))
    }

    /// A column of text. A number stands for its digits, as it would in a CSV file.
    pub fn text(&self, name: &str) -> Result<Cow<'a, str>> {
        match self.require(name)? {
            Value::String(text) => Ok(Cow::Borrowed(text)),
            Value::Number(number) => Ok(Cow::Owned(number.to_string())),
            other => Err(wrong_type(name, "text", other)),
        }
    }

    /// A column of text that may be missing or empty.
    pub fn optional_text(&self, name: &str) -> Result<Option<Cow<'a, str>>> {
        let text = self.get(name).map(|_| self.text(name)).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    pub fn list(&self, name: &str) -> Result<Cow<'a, [Value]>> {
        as_list(name, self.require(name)?)
    }

    /// A column with a list that may be missing or an empty cell.
    pub fn optional_list(&self, name: &str) -> Result<Option<Cow<'a, [Value]>>> {
        self.get(name).filter(|value| *value != "").map(|value| as_list(name, value)).transpose()
    }

    pub fn names(&self) -> String {
        names(self.row.keys())
    }

    fn is_used(&self, value: &Value) -> bool {
        self.used.borrow().iter().any(|used| std::ptr::eq(*used, value))
    }

    /// The columns with a value that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &'a str> {
        let unused = self.row.iter().filter(|(_, value)| !value.is_null() && !self.is_used(value));
        unused.map(|(key, _)| key.as_str())
    }

    pub fn is_any_used_inexact(&self) -> bool {
        self.inexact.iter().filter_map(|name| self.row.get(name)).any(|value| self.is_used(value))
    }
}

/// A list, also when it is stored as JSON text, as CSV files and many Parquet files have it.
pub(crate) fn as_list<'a>(name: &str, value: &'a Value) -> Result<Cow<'a, [Value]>> {
    match value {
        Value::Array(items) => Ok(Cow::Borrowed(items)),
        Value::String(text) => trainio_chat::parse_json(text).map(Cow::Owned).map_err(|cause| {
            Error::bad_row(format!("`{name}` is text, but not a JSON list: {cause}"))
        }),
        other => Err(wrong_type(name, "a list", other)),
    }
}

pub(crate) fn wrong_type(name: &str, expected: &str, found: &Value) -> Error {
    Error::bad_row(format!("`{name}` must be {expected}, found `{}`", excerpt(&found.to_string())))
}
