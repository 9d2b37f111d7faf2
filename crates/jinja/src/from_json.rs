//! JSON input as a template's values.

use serde_json::Value as Json;

use crate::origin::{ChatPlace, Text};
use crate::{Outcome, Value};

impl<'a> Value<'a> {
    /// Converts JSON without copying its strings. Every key and string gets the origin `source`.
    pub fn from_json(json: &'a Json, source: ChatPlace) -> Outcome<Self> {
        Self::convert(json, &|text| Text::Borrowed(text, source))
    }

    /// Like [`Self::from_json`], but copies the strings, so `json` need not outlive the render.
    pub fn copy_of_json(json: &Json, source: ChatPlace) -> Outcome<Self> {
        Self::convert(json, &|text| Text::owned(text, source))
    }

    fn convert<'j>(json: &'j Json, text: &impl Fn(&'j str) -> Text<'a>) -> Outcome<Self> {
        Ok(match json {
            Json::Null => Self::None,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => match number.as_i128() {
                Some(whole) => Self::int(whole),
                None => Self::Float(number.as_f64().unwrap_or_default()),
            },
            Json::String(string) => Self::Str(text(string)),
            Json::Array(items) => {
                let mut values = Vec::with_capacity(items.len());
                for item in items {
                    values.push(Self::convert(item, text)?);
                }
                Self::list(values)?
            }
            Json::Object(fields) => {
                let mut entries = Vec::with_capacity(fields.len());
                for (key, value) in fields {
                    entries.push((Self::Str(text(key)), Self::convert(value, text)?));
                }
                Self::dict(entries, None)?
            }
        })
    }
}
