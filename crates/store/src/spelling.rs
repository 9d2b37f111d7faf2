//! Locations as text: shown without secrets, or spelled with them.

use std::cell::Cell;
use std::fmt;

use serde::{Serialize, Serializer};
use trainio_core::{Error, Result};

use crate::Location;

thread_local! {
    static SERIALISES_SECRETS: Cell<bool> = const { Cell::new(false) };
}

/// JSON in which each [`Location`] is [spelled](Location::spelled), so that another process can
/// use it. Never store or show it.
pub fn to_json_with_secrets(value: &impl Serialize) -> Result<String> {
    with_secrets(|| serde_json::to_string(value))
        .map_err(|cause| Error::bad_input(cause.to_string()))
}

/// Runs `serialise` with each [`Location`] spelled, as [`to_json_with_secrets`] does.
pub fn with_secrets<T>(serialise: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            SERIALISES_SECRETS.set(self.0);
        }
    }
    let _restore = Restore(SERIALISES_SECRETS.replace(true));
    serialise()
}

impl Location {
    /// The text that [`Location::parse`] reads back with all options, for whatever takes a name or
    /// a glob as text. It holds any credentials, so never store or show it.
    pub fn spelled(&self) -> String {
        self.remote().map_or_else(|| self.to_string(), |(address, path)| address.spelled(path))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.remote() {
            Some((address, path)) => f.pad(&address.shown(path)),
            None => self.path().display().fmt(f),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Location").field(&self.to_string()).finish()
    }
}

impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.local_path() {
            Some(path) => path.serialize(serializer),
            None if SERIALISES_SECRETS.get() => serializer.serialize_str(&self.spelled()),
            None => serializer.collect_str(self),
        }
    }
}

impl TryFrom<String> for Location {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::parse(&name)
    }
}

impl std::str::FromStr for Location {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::parse(name)
    }
}
