//! Rows from JSON, Parquet, CSV and text files.

mod input;
mod keys;
mod options;
mod skipped;

pub use input::{Batch, Input, InputFile, Part, Place, RawRow, TextBuffer};
pub use keys::{find_key, kind_of, missing_key, require_key};
pub use options::{Format, OnBadRow, ReadOptions, TextRows};
pub use skipped::{SkippedRow, SkippedRows};

/// One row, with its keys in the order of the file.
pub type Row = serde_json::Map<String, serde_json::Value>;
