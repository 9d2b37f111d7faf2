//! Recognises files by their first bytes: compressed files, binary formats, and unsupported formats,
//! which are recognised so that the error can name them.

use serde::{Deserialize, Serialize};
use trainio_core::Error;

use crate::{Format, lines};

const RECOMPRESS: &str = "decompress it into a file or a pipe, or compress it with gzip or zstd";
const UNPACK: &str = "unpack it, and give the files in it";
const CONVERT: &str = "convert it to JSON lines, Parquet, CSV or plain text";

/// How a whole file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    /// gzip, with any number of members.
    Gzip,
    /// Zstandard, with any number of frames.
    Zstd,
}

impl Compression {
    pub(crate) fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second pattern is a skippable frame, with which pzstd starts its files.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The binary format that `sample` starts as, if it is one that can be read.
pub(crate) fn binary_format(sample: &[u8], named: Option<Format>) -> Option<Format> {
    let holds = |name: &[u8]| memchr::memmem::find(sample, name).is_some();
    match sample {
        // Text can start with `PAR1` too, but then no control byte follows.
        [b'P', b'A', b'R', b'1' | b'E', rest @ ..] => {
            let is_binary = rest.iter().take(16).any(|&byte| matches!(byte, 0 | 0x15));
            (is_binary || named == Some(Format::Parquet)).then_some(Format::Parquet)
        }
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            Some(Format::Arrow)
        }
        [b'P', b'K', 3, 4, ..] => {
            (holds(b"xl/w") || holds(b"xl/_rels") || named == Some(Format::Xlsx))
                .then_some(Format::Xlsx)
        }
        _ => None,
    }
}

/// If `start`, the first bytes after decompression, shows an unsupported format: a description of
/// the format, and a hint on what to do.
pub(crate) fn foreign_format(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let has = |offset: usize, magic: &[u8]| start.get(offset..offset + magic.len()) == Some(magic);
    Some(match start {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => ("compressed with xz", RECOMPRESS),
        [b'B', b'Z', b'h', ..] if has(4, b"1AY&SY") || has(4, b"\x17rE8P") => {
            ("compressed with bzip2 (bz2)", RECOMPRESS)
        }
        [0x04, 0x22, 0x4d, 0x18, ..] => ("compressed with lz4", RECOMPRESS),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => ("a zip archive", UNPACK),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => (
            "an old or encrypted Office document (xls)",
            "save it as .xlsx without a password, or as CSV",
        ),
        [b'7', b'z', 0xbc, 0xaf, ..] => ("a 7z archive", UNPACK),
        [b'R', b'a', b'r', b'!', 0x1a, ..] => ("a rar archive", UNPACK),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => ("UTF-32 text", "save it as UTF-8"),
        [b'O', b'b', b'j', 1, ..] => ("an Avro file", CONVERT),
        [0x80, 2..=5, ..] => ("a Python pickle", CONVERT),
        _ if has(0, b"FEA1\0") => ("a Feather file of version 1", CONVERT),
        _ if has(257, b"ustar\0") || has(257, b"ustar  \0") => ("a tar archive", UNPACK),
        _ if has(0, b"\x93NUMPY") => ("a NumPy array", CONVERT),
        _ if has(0, b"MMIDIDX\0") => ("the index of a token file", "give the text itself"),
        _ if has(0, b"SQLite format 3\0") => ("an SQLite database", CONVERT),
        _ if has(0, b"%PDF-") => ("a PDF document", CONVERT),
        _ if Compression::of(start).is_some() => ("compressed twice", "decompress it once"),
        _ => return None,
    })
}

/// The error for an unsupported format, or for what a failed download leaves in place of the data,
/// such as an HTML page or a Git LFS pointer.
pub(crate) fn refusal(sample: &[u8], may_be_markup: bool) -> Option<Error> {
    if let Some((what, hint)) = foreign_format(sample) {
        let message = format!("the file is {what}, which trainio does not read");
        return Some(Error::unsupported(message).with_hint(hint));
    }
    let text = lines::trim_start(sample);
    let starts = |prefix: &str| {
        text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    };
    let markup = |what| {
        Error::bad_input(format!("the file is {what}, not data"))
            .with_hint("download the raw file; to read markup as text, pass `--input-format text`")
    };
    if let Err(error) = trainio_core::text::refuse_lfs_pointer(sample) {
        return Some(error);
    }
    match may_be_markup {
        false if ["<!doctype html", "<html", "<head>"].into_iter().any(starts) => {
            Some(markup("an HTML page"))
        }
        false if starts("<?xml") => Some(markup("an XML document")),
        _ => None,
    }
}
