//! Options with a few named values. The names that serde gives an enum serve everywhere: in
//! flags, in Python, in reports and in stored files.

use serde::de::{self, DeserializeOwned, IntoDeserializer};

use crate::display::{self, excerpt};
use crate::{Error, Result};

/// Implements `Display` and `FromStr` for an enum of unit variants, from its serde names.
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
                $crate::choice::parse(name)
            }
        }
    };
}

/// The choice called `name`. The error lists the choices.
pub fn parse<T: DeserializeOwned>(name: &str) -> Result<T> {
    T::deserialize(name.into_deserializer()).map_err(|Choices(names)| {
        Error::usage(format!("`{}` is not one of {}", excerpt(name), display::names(names)))
    })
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
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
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
