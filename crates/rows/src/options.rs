//! The choices that a user has about reading.

use serde::{Deserialize, Serialize};
use trainio_core::choice;

/// How to read an [`Input`](crate::Input).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReadOptions {
    /// The format of every file (`--input-format`). By default each file's own is found.
    pub format: Option<Format>,
    /// What makes a row of plain text (`--text-rows`).
    pub text_rows: TextRows,
    /// The only keys that the caller will look at, if it knows. Parquet then decodes no other.
    pub columns: Option<Vec<String>>,
    /// The split to read from a folder that holds several, such as `train` (`--split`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// The subset to read from a folder that holds several (`--subset`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    /// The encoding of text files that have no byte-order mark (`--encoding`). By default UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
}

/// How a file holds its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// One JSON object on each line.
    Jsonl,
    /// JSON objects in an array, or one after another over any number of lines.
    Json,
    /// Apache Parquet.
    Parquet,
    /// A header and rows of cells, with any common separator.
    Csv,
    /// A header and rows of cells, separated by tabs.
    Tsv,
    /// Plain text, whose rows have the one key `text`.
    Text,
}

choice!(Format);

/// What makes a row of plain text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextRows {
    /// Each line that is not blank, without its line end.
    #[default]
    Line,
    /// Each run of lines between blank lines.
    Paragraph,
    /// Each whole file.
    File,
}

choice!(TextRows);

/// What a job does with a row that it cannot use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnBadRow {
    /// Stop, naming the place and the cause.
    #[default]
    Error,
    /// Leave it out and count it.
    Skip,
}

choice!(OnBadRow);
