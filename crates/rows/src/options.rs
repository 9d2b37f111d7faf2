//! The choices that a user has about reading.

use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, choice, display};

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

impl ReadOptions {
    /// The standard name of `encoding`, so that `latin1` and `cp1252` are one setting. `None` for
    /// UTF-8.
    pub fn encoding_name(&self) -> Result<Option<&'static str>> {
        Ok(Some(self.encoding()?).filter(|&encoding| encoding != UTF_8).map(Encoding::name))
    }

    pub(crate) fn encoding(&self) -> Result<&'static Encoding> {
        let Some(label) = &self.encoding else { return Ok(UTF_8) };
        find_encoding(label).ok_or_else(|| {
            let message = format!("`--encoding {}` names no encoding", display::excerpt(label));
            Error::usage(message).with_hint(
                "give a label of the WHATWG Encoding Standard, such as utf-8, latin1, \
                 windows-1252, utf-16le, utf-16be, shift_jis, gb18030, big5 or euc-kr",
            )
        })
    }
}

/// The encoding that has `label` in the WHATWG Encoding Standard or in Python.
fn find_encoding(label: &str) -> Option<&'static Encoding> {
    let bare = label.to_lowercase().replace(['-', '_'], "");
    let standard = match bare.as_str() {
        "utf8sig" => "utf-8",
        "utf16le" => "utf-16le",
        "utf16be" => "utf-16be",
        "cp874" => "windows-874",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        "macroman" => "macintosh",
        other => other,
    };
    let labels = [label, &label.replace('_', "-"), standard];
    labels.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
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
