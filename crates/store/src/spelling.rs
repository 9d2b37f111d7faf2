//! Locations as text: shown without options, or spelled with them. Neither holds a secret.

use std::cell::Cell;
use std::fmt;

use serde::{Serialize, Serializer};
use trainio_core::{Error, Result};

use crate::Location;
use crate::remote::{ids_in, vault, with_secrets_inline};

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

/// The secrets that the spelled names in `text` need, or with no text all that this process holds,
/// as a message for [`import_secrets`] in a worker. `None` if there are none. Never store or show it.
pub fn export_secrets(text: Option<&str>) -> Option<Vec<u8>> {
    let secrets = vault::export(text.map(ids_in).as_deref());
    (!secrets.is_empty()).then(|| serde_json::json!(secrets).to_string().into_bytes())
}

/// Makes the spelled names of the process that [exported](export_secrets) `message` work here.
pub fn import_secrets(message: &[u8]) -> Result<()> {
    serde_json::from_slice(message)
        .map(vault::import)
        .map_err(|_| Error::bad_input("the credentials that were sent to this process are damaged"))
}

impl Location {
    /// The text that [`Location::parse`] reads back with all options, for whatever takes a name or
    /// a glob as text. It holds an id in place of any secrets, so it works in this process, in its
    /// forks, and in any other that is given the same secrets.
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
