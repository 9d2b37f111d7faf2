//! The full parse, which decides what is valid and words every error.

use serde_json::map::Entry;
use serde_json::{Number, Value};
use trainio_core::{Error, Result};

use super::cursor::{Cursor, Scalar, Step};
use super::{Bounds, Cause, Fault};
use crate::{Row, kind_of, lines};

/// Parses one row, and adds to `inexact` each key that holds a number which `Value` cannot.
pub(crate) fn parse_row(bytes: &[u8], bounds: Bounds, inexact: &mut Vec<String>) -> Result<Row> {
    let text = lines::utf8(bytes)?;
    let mut builder = Builder::default();
    match builder.whole(text, Some(inexact)).map_err(|fault| fault.describe(text, bounds))? {
        Value::Object(row) => Ok(row),
        other => Err(Error::bad_row(format!("the row is {}, not a JSON object", kind_of(&other)))),
    }
}

/// Parses any value, and sets `is_inexact` if it holds a number which `Value` cannot.
pub(crate) fn parse_value(text: &str, is_inexact: &mut bool) -> Result<Value> {
    let mut builder = Builder::default();
    let value = builder.whole(text, None).map_err(|fault| fault.describe(text, Bounds::Certain))?;
    *is_inexact |= builder.num_inexact > 0;
    Ok(value)
}

/// Whether `bytes` are a value, or could be one if more followed.
pub(crate) fn is_valid_start(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    first_fault(&text).is_none_or(|fault| fault.at == text.len())
}

pub(super) fn first_fault(text: &str) -> Option<Fault> {
    Builder::default().whole(text, None).err()
}

#[derive(Default)]
struct Builder {
    unescaped: String,
    num_inexact: usize,
}

impl Builder {
    fn whole(&mut self, text: &str, inexact: Option<&mut Vec<String>>) -> Step<Value> {
        let mut cursor = Cursor::new(text);
        let value = match cursor.peek() {
            Some(b'{') => self.object(&mut cursor, inexact)?,
            _ => self.value(&mut cursor)?,
        };
        cursor.finish().map(|()| value)
    }

    fn value(&mut self, cursor: &mut Cursor<'_>) -> Step<Value> {
        match cursor.peek() {
            Some(b'{') => self.object(cursor, None),
            Some(b'[') => {
                let mut list = Vec::new();
                cursor.items(b']', |cursor| self.value(cursor).map(|item| list.push(item)))?;
                Ok(Value::Array(list))
            }
            Some(b'"') => {
                let span = cursor.string(self.room(cursor))?;
                Ok(Value::String(span.map_or(&*self.unescaped, |span| &cursor.text[span]).into()))
            }
            _ => Ok(self.scalar(cursor.scalar()?)),
        }
    }

    fn object(
        &mut self,
        cursor: &mut Cursor<'_>,
        mut inexact: Option<&mut Vec<String>>,
    ) -> Step<Value> {
        let mut object = Row::new();
        cursor.items(b'}', |cursor| {
            let span = cursor.key(self.room(cursor))?;
            let key = span.map_or(&*self.unescaped, |span| &cursor.text[span]).to_owned();
            let num_inexact = self.num_inexact;
            let value = self.value(cursor)?;
            if let Some(keys) = inexact.as_mut().filter(|_| self.num_inexact > num_inexact) {
                keys.push(key.clone());
            }
            match object.entry(key) {
                Entry::Vacant(entry) => drop(entry.insert(value)),
                Entry::Occupied(entry) if *entry.get() == value => {}
                Entry::Occupied(entry) => {
                    return cursor.fault(Cause::DuplicateKey(entry.key().as_str().into()));
                }
            }
            Ok(())
        })?;
        Ok(Value::Object(object))
    }

    /// The emptied buffer, large enough that no later string of this row makes it grow.
    fn room(&mut self, cursor: &Cursor<'_>) -> &mut String {
        self.unescaped.clear();
        self.unescaped.reserve(cursor.text.len() - cursor.at);
        &mut self.unescaped
    }

    fn scalar(&mut self, scalar: Scalar<'_>) -> Value {
        let float = |number: &str| number.parse().ok().and_then(Number::from_f64);
        let (exact, nearest) = match scalar {
            Scalar::Null => return Value::Null,
            Scalar::Bool(value) => return Value::Bool(value),
            Scalar::Integer(number) => {
                let signed = number.parse::<i64>().map(Number::from);
                match signed.or_else(|_| number.parse::<u64>().map(Number::from)) {
                    Ok(integer) => (Some(integer), None),
                    Err(_) => (None, float(number)),
                }
            }
            Scalar::Float(number) => (float(number), None),
            Scalar::NotFinite => (None, None),
        };
        self.num_inexact += usize::from(exact.is_none());
        exact.or(nearest).map_or(Value::Null, Value::Number)
    }
}
