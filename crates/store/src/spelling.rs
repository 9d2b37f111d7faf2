//! Locations as text. The displayed form has no options. The "spelled" form includes them, as in
//! `s3+options=BASE64://bucket/key`. Neither form holds a secret.

use std::cell::Cell;
use std::fmt;

use serde::{Serialize, Serializer};
use trainio_core::{Error, Result};

use crate::Location;
use crate::remote::with_secrets_inline;

thread_local! {
    static SERIALISES_OPTIONS: Cell<bool> = const { Cell::new(false) };
}

/// JSON in which each [`Location`] and each [spelled](Location::spelled) name has its options and
/// its secrets, as a message to a worker. Never store or show it.
pub fn to_json_with_secrets(value: &impl Serialize) -> Result<String> {
    let json = with_spelled_locations(|| serde_json::to_string(value));
    json.map(|json| with_secrets_inline(&json)).map_err(|cause| Error::bad_input(cause.to_string()))
}

/// Runs `serialise` with each [`Location`] [spelled](Location::spelled).
pub fn with_spelled_locations<T>(serialise: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            SERIALISES_OPTIONS.set(self.0);
        }
    }
    let _restore = Restore(SERIALISES_OPTIONS.replace(true));
    serialise()
}

impl Location {
    /// The text that [`Location::parse`] reads back with all options, for code that takes a name or
    /// a glob as a string. It holds an id in place of any secrets, so it works in this process, in
    /// its forks, and in any other process that is given the same secrets.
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
            None if SERIALISES_OPTIONS.get() => serializer.serialize_str(&self.spelled()),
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
