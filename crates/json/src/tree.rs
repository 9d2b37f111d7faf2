//! The full parse, which builds a value and decides what is valid.

use serde_json::map::Entry;
use serde_json::{Map, Number, Value};

use crate::Cause;
use crate::cursor::{Cursor, Scalar, Step};

/// How to treat two things that Python reads but a [`Value`] cannot hold: non-finite numbers and
/// duplicate keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rules {
    /// `NaN` and the infinities become null. Two different values under one key are a fault.
    Rows,
    /// `NaN` and the infinities become strings that [`non_finite_word`](crate::non_finite_word)
    /// recognises. Of two values under one key, the last counts.
    Python,
}

/// Builds values from JSON text.
pub struct Builder {
    rules: Rules,
    unescaped: String,
    /// How many numbers so far were not finite, or were integers beyond 64 bits.
    pub num_inexact: usize,
}

impl Builder {
    /// A builder that follows `rules`.
    pub fn new(rules: Rules) -> Self {
        Self { rules, unescaped: String::new(), num_inexact: 0 }
    }

    /// Parses `text`, which must hold exactly one value. If that is an object, each of its keys
    /// whose value contains an inexact number (see [`Self::num_inexact`]) is appended to `inexact`.
    pub fn whole(&mut self, text: &str, inexact: Option<&mut Vec<String>>) -> Step<Value> {
        let mut cursor = Cursor::new(text);
        let value = match cursor.peek() {
            Some(b'{') => self.object(&mut cursor, inexact)?,
            _ => self.value(&mut cursor)?,
        };
        cursor.finish().map(|()| value)
    }

    pub(crate) fn value(&mut self, cursor: &mut Cursor<'_>) -> Step<Value> {
        match cursor.peek() {
            Some(b'{') => self.object(cursor, None),
            Some(b'[') => {
                let mut list = Vec::new();
                cursor.items(b']', |cursor| self.value(cursor).map(|item| list.push(item)))?;
                Ok(Value::Array(list))
            }
            Some(b'"') => {
                let span = cursor.string(self.cleared_buffer(cursor))?;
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
        // Messages and schemas have up to four keys, and growing an object rebuilds its table.
        let mut object = Map::with_capacity(4);
        cursor.items(b'}', |cursor| {
            let span = cursor.key(self.cleared_buffer(cursor))?;
            let key = span.map_or(&*self.unescaped, |span| &cursor.text[span]).to_owned();
            let num_inexact = self.num_inexact;
            let value = self.value(cursor)?;
            if let Some(keys) = inexact.as_mut().filter(|_| self.num_inexact > num_inexact) {
                keys.push(key.clone());
            }
            match object.entry(key) {
                Entry::Vacant(entry) => drop(entry.insert(value)),
                Entry::Occupied(mut entry) if self.rules == Rules::Python => {
                    drop(entry.insert(value))
                }
                Entry::Occupied(entry) if *entry.get() == value => {}
                Entry::Occupied(entry) => {
                    return cursor.fault(Cause::DuplicateKey(entry.key().as_str().into()));
                }
            }
            Ok(())
        })?;
        Ok(Value::Object(object))
    }

    /// Clears the buffer for unescaped text, and reserves enough for any later string of this row.
    fn cleared_buffer(&mut self, cursor: &Cursor<'_>) -> &mut String {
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
            Scalar::Float(number) => match float(number) {
                None if number.starts_with('-') => {
                    return self.scalar(Scalar::NotFinite("-Infinity"));
                }
                None => return self.scalar(Scalar::NotFinite("Infinity")),
                finite => (finite, None),
            },
            Scalar::NotFinite(word) if self.rules == Rules::Python => {
                return format!("\0{word}").into();
            }
            Scalar::NotFinite(_) => (None, None),
        };
        self.num_inexact += usize::from(exact.is_none());
        exact.or(nearest).map_or(Value::Null, Value::Number)
    }
}
