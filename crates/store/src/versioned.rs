//! JSON documents that carry the name and version of their format.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

/// A JSON object in one of trainio's formats, stored with `format` and `version` as its first two
/// keys.
pub trait Versioned: Serialize + DeserializeOwned {
    /// The name of the format, such as `trainio.packed`.
    const FORMAT: &'static str;
    /// The version written. A release reads every version up to its own.
    const VERSION: u32;

    /// The document as indented JSON text.
    fn to_json(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Document<'a, T> {
            format: &'a str,
            version: u32,
            #[serde(flatten)]
            content: &'a T,
        }
        let document = Document { format: Self::FORMAT, version: Self::VERSION, content: self };
        let text = serde_json::to_string_pretty(&document);
        let text = text.map_err(|cause| Error::bad_input(cause.to_string()).at(Self::FORMAT))?;
        Ok(text + "\n")
    }

    /// Reads a document, refusing another format or a later version.
    fn from_json(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u32,
        }
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::bad_input(format!("not a valid `{}` record: {cause}", Self::FORMAT))
        };
        let Header { format, version } = serde_json::from_slice(text).map_err(|e| damaged(&e))?;
        if format != Self::FORMAT {
            return Err(damaged(&format!("its format is `{format}`")));
        }
        if version > Self::VERSION {
            return Err(Error::unsupported(format!(
                "this `{format}` record has version {version}, and this trainio reads up to {}",
                Self::VERSION
            ))
            .with_hint("upgrade trainio"));
        }
        serde_json::from_slice(text).map_err(|cause| damaged(&cause))
    }
}
