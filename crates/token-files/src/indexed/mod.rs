//! Megatron's token files: `PREFIX.bin` and `PREFIX.idx`, plus the sidecar `PREFIX.trainio.json`.
//!
//! The `.bin` holds token values back to back. The `.idx` cuts them into *sequences* (a whole
//! text, or one sentence) and groups those into *documents*. The sidecar, a [`TokenRecord`], says
//! how they were made; files without one open too.
//!
//! Threads fill [`Documents`], a [`TokenWriter`] appends them, and a [`TokenFile`] reads them.
//!
//! ```
//! use trainio_core::Silent;
//! use trainio_token_files::indexed::{Documents, TokenFile, TokenType, TokenWriter};
//!
//! # let folder = tempfile::tempdir()?;
//! # let prefix = trainio_store::Location::from(folder.path().join("web"));
//! let mut documents = Documents::new(TokenType::U16);
//! documents.push_ids(&[5, 6, 7])?;
//! documents.end_document();
//!
//! let mut writer = TokenWriter::create(&prefix, TokenType::U16, &Silent)?;
//! writer.append(&documents)?;
//! writer.finish(None, serde_json::Value::Null, &Silent)?.publish()?;
//!
//! assert_eq!(TokenFile::open(&prefix)?.sequence(0)?.to_ids()?, [5, 6, 7]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod documents;
mod layout;
mod names;
mod reader;
mod record;
mod source;
mod survey;
#[cfg(test)]
mod tests;
mod tokens;
mod writer;

pub use documents::{Documents, Extent};
pub use layout::Counts;
pub use names::{FileNames, find_prefixes};
pub use reader::{IndexArrays, TokenFile};
pub use record::{TokenRecord, TokenizerRecord, spaced_blocks};
pub use source::TokenSource;
pub use survey::{Survey, Verdict, survey, verify};
pub use tokens::{TokenType, Tokens};
pub use writer::{SavedWriter, StagedTokenFile, TokenWriter, WriterClaim};

pub use crate::Lengths;
