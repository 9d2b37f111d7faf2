//! Rows from files, the Hub and memory: the one place that reads users' input.
//!
//! An [`Input`] is a list of files whose formats are known. It yields a [`RowBatch`] at a time,
//! doing no more than finding where rows end, so that one thread can feed many. The thread that
//! holds a batch parses each [`RawRow`]: whole, or only the text under one key. A large input also
//! divides into [`Part`]s for other processes. Rows, errors and line numbers never depend on where
//! batches or parts end.
//!
//! An error of kind `BadRow` loses one row, and [`SkippedRows`] applies the user's policy to it.
//! Any other kind means that rows may be missing, and ends the job.
//!
//! ```
//! use trainio_rows::{Input, OnBadRow, ReadOptions, SkippedRows};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("a.jsonl").display().to_string();
//! std::fs::write(&path, "{\"text\": \"one\"}\n{\"text\": \n{\"text\": \"two\"}\n")?;
//! let (mut rows, mut skipped) = (Vec::new(), SkippedRows::default());
//! for batch in Input::open(&[path], &ReadOptions::default())?.batches() {
//!     for raw in batch?.rows() {
//!         match raw.parse() {
//!             Ok(row) => rows.push(row),
//!             Err(error) => skipped.handle(OnBadRow::Skip, &raw, error)?,
//!         }
//!     }
//! }
//! assert_eq!((rows.len(), skipped.num_rows), (2, 1));
//! assert!(skipped.first[0].place.ends_with("a.jsonl:2"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arrow_file;
mod batch;
mod columnar;
mod decode;
mod detect;
mod excel;
mod folder;
mod framing;
mod given;
mod input;
mod json;
mod keys;
mod limits;
mod lines;
mod names;
mod open;
mod options;
mod parquet;
mod parquet_reader;
mod parts;
mod place;
mod reader;
mod signatures;
mod skipped;
mod table;
#[cfg(test)]
mod tests;
mod window;

pub use batch::{BatchPosition, LineCounter, RawRow, RowBatch};
pub use given::{GivenRows, RowChunk};
pub use input::{Input, InputFile, SharedRows, short_list};
pub use json::TextBuffer;
pub use keys::{find_key, kind_of, missing_key, require_key};
pub use limits::MAX_ROW_BYTES;
pub use names::is_named_as_rows;
pub use options::{Format, OnBadRow, ReadOptions, TextRows};
pub use parts::Part;
pub use place::Place;
pub use signatures::Compression;
pub use skipped::{SkippedRow, SkippedRows};
use trainio_json::MAX_DEPTH;

/// One row, with its keys in the order of the file.
pub type Row = serde_json::Map<String, serde_json::Value>;

/// The one key of a row of plain text.
pub const TEXT_KEY: &str = "text";
