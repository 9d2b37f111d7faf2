//! Flags whose values are the library's own enums.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;
use trainio_core::choice;

/// A parser that lists the choices in `--help` and in its errors.
pub fn choice<T: DeserializeOwned + Clone + Send + Sync + 'static>()
-> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choice::names::<T>()).try_map(|name| choice::parse::<T>(&name))
}
