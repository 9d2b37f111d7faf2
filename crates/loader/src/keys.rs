//! Options from a table, with errors that name the key.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

pub(crate) type Table = Map<String, Value>;

pub(crate) fn defaults<T: Default + Serialize>() -> Table {
    json!(T::default()).as_object().cloned().unwrap_or_default()
}

fn wrong_value(key: &str, cause: serde_json::Error) -> Error {
    Error::usage(format!("`{}` is wrong: {cause}", excerpt(key)))
}

pub(crate) fn take<T: DeserializeOwned>(table: &mut Table, key: &str) -> Result<Option<T>> {
    let value = table.shift_remove(key).map(serde_json::from_value);
    value.transpose().map_err(|cause| wrong_value(key, cause))
}

/// Options from their keys. Each is read alone first, since serde does not say which was wrong.
pub fn read_keys<T: Default + Serialize + DeserializeOwned>(table: Table) -> Result<T> {
    let known = defaults::<T>();
    for (key, value) in &table {
        if !known.contains_key(key) {
            return Err(Error::usage(format!("the key `{}` is unknown", excerpt(key)))
                .with_hint("the keys are the arguments of the datasets and of `Loader`"));
        }
        serde_json::from_value::<T>(json!({key: value}))
            .map_err(|cause| wrong_value(key, cause))?;
    }
    serde_json::from_value(table.into()).map_err(|cause| Error::usage(cause.to_string()))
}
