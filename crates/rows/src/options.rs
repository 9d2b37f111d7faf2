//! The choices that a user has about reading.

use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, choice, display};

use crate::GivenRows;

/// How to read an [`Input`](crate::Input).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Reading")]
pub struct ReadOptions {
    /// Read every input file in this format [default: found from its content]
    #[arg(long, value_name = "FORMAT")]
    pub input_format: Option<Format>,

    /// Whether a row of a plain text file is a line, a paragraph or the whole file
    #[arg(long, default_value_t, value_name = "UNIT")]
    pub text_rows: TextRows,

    /// The split to read from a folder or a Hub data set that holds several, such as train
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,

    /// The subset to read from a folder or a Hub data set that holds several, such as main
    #[arg(long, value_name = "NAME")]
    pub subset: Option<String>,

    /// The sheet to read from an Excel workbook that has several with data
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,

    /// The encoding of text files that have no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL")]
    pub encoding: Option<String>,

    /// Stop at a row that cannot be used, or skip and count it
    #[arg(long, default_value_t)]
    pub on_bad_row: OnBadRow,

    /// The only keys that a job will look at, if it knows. Parquet then decodes no other column.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_keys: Option<Vec<String>>,

    /// Whether a folder stands for the test split of all its subsets, or else their validation split.
    #[arg(skip)]
    #[serde(skip)]
    pub is_test_data: bool,

    /// Those of `split`, `subset` and `sheet` that need not apply to any input.
    #[arg(skip)]
    #[serde(skip)]
    pub optional_selections: Vec<&'static str>,

    /// Rows in memory, which inputs can name.
    #[arg(skip)]
    #[serde(skip)]
    pub given: GivenRows,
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
    /// An Arrow IPC file or stream.
    Arrow,
    /// An Excel workbook.
    Xlsx,
    /// A header and rows of cells, with any common separator.
    Csv,
    /// A header and rows of cells, separated by tabs.
    Tsv,
    /// Plain text, whose rows have the one key `text`.
    Text,
}

choice!(Format);

impl Format {
    /// The name of a format that is not text, and that can be read only from a plain file.
    pub(crate) fn binary_name(self) -> Option<&'static str> {
        match self {
            Self::Parquet => Some("Parquet"),
            Self::Arrow => Some("Arrow"),
            Self::Xlsx => Some("an Excel workbook"),
            _ => None,
        }
    }
}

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
    /// Stop, naming the row's file and line, and the cause.
    #[default]
    Error,
    /// Leave it out and count it.
    Skip,
}

choice!(OnBadRow);
