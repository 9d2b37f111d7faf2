//! JSON input as a template's values.

use serde_json::Value as Json;

use super::{Outcome, Value};
use crate::origin::{Source, Text};

impl<'a> Value<'a> {
    /// JSON data in which every key and string comes from `source`.
    pub fn from_json(json: &'a Json, source: Source) -> Outcome<Self> {
        Self::convert(json, &|text| Text::Borrowed(text, source))
    }

    /// The same, for data that does not live as long as the render.
    pub fn copy_of_json(json: &Json, source: Source) -> Outcome<Self> {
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
                Self::list(items.iter().map(|x| Self::convert(x, text)).collect::<Outcome<_>>()?)?
            }
            Json::Object(fields) => {
                let entry = |(key, value): (&'j String, _)| {
                    Ok((Self::Str(text(key)), Self::convert(value, text)?))
                };
                Self::dict(fields.iter().map(entry).collect::<Outcome<_>>()?, None)?
            }
        })
    }
}
