//! Shared support for groups of options.
//!
//! A group is one struct that derives `clap::Args`, `Serialize` and `Deserialize`. Each field is
//! then a flag of the command, a keyword in Python and a key of the stored metadata, and its doc
//! comment is the flag's help.

use clap::builder::{PossibleValuesParser, TypedValueParser};
#[doc(hidden)]
pub use clap::builder::{ValueParser, ValueParserFactory};
use serde::Serialize;
use serde::de::{self, DeserializeOwned, IntoDeserializer};
use serde_json::{Map, Value, json};

use crate::display::{self, excerpt};
use crate::{Error, Result};

/// Options by name.
pub type Table = Map<String, Value>;

/// `options` as a table.
pub fn to_table(options: &impl Serialize) -> Table {
    match json!(options) {
        Value::Object(table) => table,
        _ => Table::new(),
    }
}

/// Reads options from a table. The error names the key that is unknown or wrong.
pub fn from_table<T: Default + Serialize + DeserializeOwned>(table: Table) -> Result<T> {
    let known = to_table(&T::default());
    if let Some(key) = table.keys().find(|&key| !known.contains_key(key)) {
        let keys = Vec::from_iter(known.keys().map(String::as_str)).join(", ");
        return Err(Error::usage(format!("the key `{}` is unknown", excerpt(key)))
            .with_hint(format!("the known ones are {keys}")));
    }
    T::deserialize(&table).map_err(|cause| {
        // serde does not say which key was wrong, so each is tried alone.
        let wrong_alone = |(key, value): (&String, _)| {
            T::deserialize(json!({key: value})).err().map(|cause| wrong_value(key, cause))
        };
        table.iter().find_map(wrong_alone).unwrap_or_else(|| Error::usage(cause.to_string()))
    })
}

/// Removes one option from a table and returns its value.
pub fn take<T: DeserializeOwned>(table: &mut Table, key: &str) -> Result<Option<T>> {
    let value = table.shift_remove(key).map(serde_json::from_value);
    value.transpose().map_err(|cause| wrong_value(key, cause))
}

fn wrong_value(key: &str, cause: serde_json::Error) -> Error {
    Error::usage(format!("`{}` is wrong: {cause}", excerpt(key)))
}

/// A group with the defaults that its flags declare. It must have no required flag.
pub fn defaults<T: clap::Args>() -> T {
    let matches = T::augment_args(clap::Command::new("")).get_matches_from([""]);
    T::from_arg_matches(&matches).expect("every flag of the group is optional")
}

/// Parses a flag whose value is a JSON object.
pub fn json_object(text: &str) -> serde_json::Result<Table> {
    serde_json::from_str(text)
}

/// Makes an enum of unit variants usable as an option. Its serde names are the values of its flag,
/// and are also used by `Display` and `FromStr`.
#[macro_export]
macro_rules! choice {
    ($choice:ty) => {
        impl ::std::fmt::Display for $choice {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                ::serde::Serialize::serialize(self, f)
            }
        }

        impl ::std::str::FromStr for $choice {
            type Err = $crate::Error;

            fn from_str(name: &str) -> $crate::Result<Self> {
                $crate::options::parse(name)
            }
        }

        impl $crate::options::ValueParserFactory for $choice {
            type Parser = $crate::options::ValueParser;

            fn value_parser() -> Self::Parser {
                $crate::options::choice_parser::<Self>()
            }
        }
    };
}

/// Parses the variant called `name`. The error lists the valid names.
pub fn parse<T: DeserializeOwned>(name: &str) -> Result<T> {
    T::deserialize(name.into_deserializer()).map_err(|Choices(names)| {
        Error::usage(format!("`{}` is not one of {}", excerpt(name), display::names(names)))
    })
}

/// A parser that lists the choices in `--help` and in its errors.
pub fn choice_parser<T: DeserializeOwned + Clone + Send + Sync + 'static>() -> ValueParser {
    ValueParser::new(PossibleValuesParser::new(names::<T>()).try_map(|name| parse::<T>(&name)))
}

/// The names of all choices.
pub fn names<T: DeserializeOwned>() -> &'static [&'static str] {
    T::deserialize("".into_deserializer()).err().map_or(&[], |Choices(names)| names)
}

/// An error that keeps only the list of variants, which serde offers in no other way.
#[derive(Debug)]
struct Choices(&'static [&'static str]);

impl de::Error for Choices {
    fn custom<T>(_message: T) -> Self {
        Self(&[])
    }

    fn unknown_variant(_variant: &str, expected: &'static [&'static str]) -> Self {
        Self(expected)
    }
}

impl std::fmt::Display for Choices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&display::names(self.0))
    }
}

impl std::error::Error for Choices {}

#[cfg(test)]
mod tests {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Fit {
        Tight,
        FirstFit,
    }

    choice!(Fit);

    #[test]
    fn names_come_from_serde() {
        assert_eq!(super::names::<Fit>(), ["tight", "first_fit"]);
        assert_eq!(Fit::FirstFit.to_string().parse(), Ok(Fit::FirstFit));
        let error = "loose".parse::<Fit>().unwrap_err();
        assert_eq!(error.message(), "`loose` is not one of `tight`, `first_fit`");
    }
}
