//! What every trainio crate shares: one [`Error`], one way to report [`Progress`], one way to
//! spread [`parallel`] work without changing its order, and safe [`display`] of users' text.

pub mod display;
mod error;
pub mod parallel;
mod progress;

pub use error::{Error, ErrorKind, Result};
pub use progress::{Progress, Silent, Unit};

/// The version of trainio, recorded in the files that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Reads one choice of an enum by its serialised name. The error lists the choices.
pub fn parse_choice<T: serde::de::DeserializeOwned>(name: &str) -> Result<T> {
    serde_json::from_value(name.into()).map_err(|cause| Error::usage(cause.to_string()))
}
