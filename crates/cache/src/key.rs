//! The cache key, which describes the inputs and options that a result is built from.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use trainio_core::changes;
use trainio_store::Fingerprint;

const MAX_SLUG_CHARS: usize = 80;

/// A readable name, and named parts that together decide the result.
///
/// The order of parts, and of the keys of any object in them, does not count. Parts are stored in
/// the result's record and quoted in messages, so they must hold no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    name: String,
    parts: Map<String, Value>,
}

impl Key {
    /// A key with no parts yet. Any text will do as the name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), parts: Map::new() }
    }

    /// Adds a part, such as the source's identity, the options or the converter's version.
    #[must_use]
    pub fn with(mut self, part: &str, value: impl Into<Value>) -> Self {
        self.parts.insert(part.to_owned(), value.into());
        self
    }

    /// The name. A cache miss is explained by comparing the key with others of the same name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parts.
    pub fn parts(&self) -> &Map<String, Value> {
        &self.parts
    }

    /// The start of the entry's folder name. It has only letters, digits, `-` and `_`, so it cannot
    /// point outside the cache.
    pub(crate) fn slug(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let words: Vec<_> = self.name.split(|c| !is_plain(c)).filter(|it| !it.is_empty()).collect();
        let slug = words.join("-");
        // The end of a long path says more than its start.
        match slug[slug.len().saturating_sub(MAX_SLUG_CHARS)..].trim_start_matches('-') {
            "" => "entry".to_owned(),
            slug => slug.to_owned(),
        }
    }

    pub(crate) fn entry_name(&self) -> String {
        let mut whole = json!([self.name, self.parts]);
        whole.sort_all_objects();
        format!("{}-{}", self.slug(), Fingerprint::of_json(&whole))
    }

    /// Describes each part that differs from the one in `old`.
    pub(crate) fn changes_from(&self, old: &Self) -> Vec<String> {
        changes(&old.parts, &self.parts)
    }
}
