//! Content hashes: 128-bit XXH3, which `xxhsum -H2` also prints.
//!
//! They detect change and damage at memory speed. They are not signatures.

use std::{fmt, io};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// The hash of some content, stored as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(pub u128);

impl Fingerprint {
    /// The hash of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(xxh3_128(bytes))
    }

    /// The hash of a list of parts, given this hash of all parts before `bytes`.
    #[must_use]
    pub fn followed_by(self, bytes: &[u8]) -> Self {
        Self::of([self, Self::of(bytes)].map(|hash| hash.0.to_le_bytes()).as_flattened())
    }

    /// Whether `text` is 32 lower-case hexadecimal digits, as a displayed hash is. This identifies
    /// file names that trainio chose.
    pub fn is_spelled(text: &str) -> bool {
        text.len() == 32 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    }

    /// The hash of a JSON value as it is written, key order included.
    pub fn of_json(value: &serde_json::Value) -> Self {
        Self::of(value.to_string().as_bytes())
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string()
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = Error;

    fn try_from(digits: String) -> Result<Self> {
        let parsed = u128::from_str_radix(&digits, 16);
        parsed.map(Self).map_err(|_| Error::bad_input(format!("`{digits}` is not a fingerprint")))
    }
}

/// Computes a [`Fingerprint`] piece by piece.
#[derive(Clone, Default)]
pub struct Hasher(Box<Xxh3>);

impl Hasher {
    /// A hasher that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `bytes`.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The hash of all bytes added so far.
    pub fn finish(&self) -> Fingerprint {
        Fingerprint(self.0.digest128())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
