//! Reads the settings of a config, with errors that name the key at fault.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

pub(crate) type Object = Map<String, Value>;

/// The entries of a JSON object. Any other value gives an empty map.
pub(crate) fn object(value: Value) -> Object {
    if let Value::Object(entries) = value { entries } else { Object::new() }
}

/// The fields of a struct, by name.
pub(crate) fn fields_of(value: &impl Serialize) -> Object {
    object(serde_json::json!(value))
}

/// The value of a key, unless it is missing or null.
pub(crate) fn given<'a>(config: &'a Object, key: &str) -> Option<&'a Value> {
    config.get(key).filter(|value| !value.is_null())
}

/// The value of a key as a `T`, unless it is missing or null.
pub(crate) fn setting<T: DeserializeOwned>(config: &Object, key: &str) -> Result<Option<T>> {
    given(config, key)
        .map(|value| T::deserialize(value).map_err(unreadable(key, value)))
        .transpose()
}

/// Whether a key is true. One that is missing is false.
pub(crate) fn flag(config: &Object, key: &str) -> Result<bool> {
    Ok(setting(config, key)?.unwrap_or(false))
}

fn unreadable(key: &str, value: &Value) -> impl Fn(serde_json::Error) -> Error {
    move |cause| {
        Error::unsupported(match value.as_str().and_then(trainio_json::non_finite_word) {
            Some(word) => format!("`{key}` is {word}, and must be a finite number"),
            None => format!("`{key}` is {}: {cause}", excerpt(&value.to_string())),
        })
    }
}

/// Builds a struct from `(key, field, value)` triples. `key` is the field's name in the user's
/// file, and is used in error messages. A null value counts as missing.
pub(crate) fn from_fields<'a, T: DeserializeOwned>(
    fields: impl IntoIterator<Item = (&'a str, &'a str, &'a Value)>,
) -> Result<T> {
    let mut all = Object::new();
    for (key, field, value) in fields.into_iter().filter(|(.., value)| !value.is_null()) {
        let one = Object::from_iter([(field.to_owned(), value.clone())]);
        T::deserialize(Value::from(one)).map_err(unreadable(key, value))?;
        all.insert(field.to_owned(), value.clone());
    }
    T::deserialize(Value::from(all)).map_err(|cause| Error::bad_input(cause.to_string()))
}

/// Builds a struct from the keys of `config` that have the names of its fields.
pub(crate) fn same_named<T: Default + Serialize + DeserializeOwned>(config: &Object) -> Result<T> {
    let names = fields_of(&T::default());
    from_fields(names.keys().filter_map(|it| Some((it.as_str(), it.as_str(), config.get(it)?))))
}

/// Parses a value from one of the constant tables. Text that is not JSON, such as `silu`, is taken
/// as a string.
pub(crate) fn literal(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// Whether two values are equal but for the rounding of floats, as in `1 / sqrt(x)` and `x^-0.5`.
pub(crate) fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(x), Value::Number(y)) if x.is_f64() || y.is_f64() => {
            (x.as_f64().zip(y.as_f64())).is_some_and(|(x, y)| (x - y).abs() <= 1e-9 * x.abs())
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_same(a, b)))
        }
        _ => a == b,
    }
}

/// Fails if `key` is set to anything other than `only`.
pub(crate) fn require(config: &Object, key: &str, only: &Value) -> Result<()> {
    match given(config, key).filter(|value| !is_same(value, only)) {
        None => Ok(()),
        Some(value) => Err(Error::unsupported(format!(
            "`{key}` is {}, which has no counterpart on the other side",
            excerpt(&value.to_string())
        ))
        .with_hint(format!("only a model with `{key}` = {only} converts exactly"))),
    }
}

/// [`require`] for each `(key, value)` of a constant table.
pub(crate) fn require_all(config: &Object, table: &[(&str, &str)]) -> Result<()> {
    table.iter().try_for_each(|(key, only)| require(config, key, &literal(only)))
}

pub(crate) fn no_counterpart(key: &str, value: &str) -> Error {
    Error::unsupported(format!("`{key}` is `{}`, which no known family has", excerpt(value)))
}

/// A flag for each layer, which Megatron gives as a list or as a period. `is_set` takes a layer's
/// index and the period.
pub(crate) fn layer_flags(
    config: &Object,
    key: &str,
    num_layers: u64,
    is_set: fn(u64, u64) -> bool,
) -> Result<Option<Vec<bool>>> {
    if let Some(period @ 1..) = given(config, key).and_then(Value::as_u64) {
        return Ok(Some((0..num_layers).map(|layer| is_set(layer, period)).collect()));
    }
    let Some(listed) = setting::<Vec<u8>>(config, key)? else { return Ok(None) };
    check_length(key, listed.len(), num_layers)?;
    Ok(Some(listed.iter().map(|it| *it != 0).collect()))
}

/// Flags as the list of ones and zeros that Megatron takes.
pub(crate) fn as_numbers(flags: impl IntoIterator<Item = bool>) -> Value {
    flags.into_iter().map(u8::from).collect()
}

/// Fails unless the list `key` has an entry for each layer.
pub(crate) fn check_length(key: &str, length: usize, num_layers: u64) -> Result<()> {
    match length as u64 == num_layers {
        true => Ok(()),
        false => Err(Error::bad_input(format!(
            "`{key}` has {length} entries, and the model has {num_layers} layers"
        ))),
    }
}
