//! JSON input as a template's values.

use serde_json::Value as Json;

use super::{Fault, Outcome, Value};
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
                None => Self::Float(exact_float(number.as_f64().unwrap_or_default())?),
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

/// The JSON parser turns an integer beyond 64 bits into a float. One that needs all the digits of a
/// float has probably lost some, which Python would have kept.
fn exact_float(number: f64) -> Outcome<f64> {
    const SAFE_DECIMALS: usize = 14;
    if number.abs() >= i64::MAX as f64 && format!("{number:.SAFE_DECIMALS$e}").parse() != Ok(number)
    {
        let message = format!("the number {number:e} may have lost digits; write it as a string");
        return Err(Fault::failed(message));
    }
    Ok(number)
}
