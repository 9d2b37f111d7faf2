//! Files that are not rows, known by their first bytes so that a refusal can name them.

use trainio_core::Error;

use crate::decode::Compression;
use crate::lines;

const RECOMPRESS: &str = "decompress it into a file or a pipe, or compress it with gzip or zstd";
const UNPACK: &str = "unpack it, and give the files in it";
const SAVE_AS_CSV: &str = "save the sheet as CSV in UTF-8";
const ARROW: &str = "write it as Parquet, as `Dataset.to_parquet` does";
const CONVERT: &str = "convert it to JSON lines, Parquet, CSV or plain text";

/// What a file that starts so after decompression is, and what to do, if it is not a format of ours.
pub(crate) fn foreign_format(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let has = |offset: usize, magic: &[u8]| start.get(offset..offset + magic.len()) == Some(magic);
    let holds = |name: &[u8]| memchr::memmem::find(start, name).is_some();
    Some(match start {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => ("compressed with xz", RECOMPRESS),
        [b'B', b'Z', b'h', ..] if has(4, b"1AY&SY") || has(4, b"\x17rE8P") => {
            ("compressed with bzip2 (bz2)", RECOMPRESS)
        }
        [0x04, 0x22, 0x4d, 0x18, ..] => ("compressed with lz4", RECOMPRESS),
        [b'P', b'K', 3, 4, ..] if holds(b"xl/w") || holds(b"xl/_rels") => {
            ("an Excel workbook (xlsx)", SAVE_AS_CSV)
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => ("a zip archive", UNPACK),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => ("an old Office document (xls)", SAVE_AS_CSV),
        [b'7', b'z', 0xbc, 0xaf, ..] => ("a 7z archive", UNPACK),
        [b'R', b'a', b'r', b'!', 0x1a, ..] => ("a rar archive", UNPACK),
        [0xff, 0xff, 0xff, 0xff, ..] => ("an Arrow IPC stream", ARROW),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => ("UTF-32 text", "save it as UTF-8"),
        [b'O', b'b', b'j', 1, ..] => ("an Avro file", CONVERT),
        [0x80, 2..=5, ..] => ("a Python pickle", CONVERT),
        _ if has(0, b"ARROW1\0") => ("an Arrow IPC (Feather) file", ARROW),
        _ if has(257, b"ustar\0") || has(257, b"ustar  \0") => ("a tar archive", UNPACK),
        _ if has(0, b"\x93NUMPY") => ("a NumPy array", CONVERT),
        _ if has(0, b"MMIDIDX\0") => ("the index of a token file", "give the text itself"),
        _ if has(0, b"SQLite format 3\0") => ("an SQLite database", CONVERT),
        _ if has(0, b"%PDF-") => ("a PDF document", CONVERT),
        _ if Compression::of(start).is_some() => ("compressed twice", "decompress it once"),
        _ => return None,
    })
}

/// Refuses another format, or what a failed download leaves in place of the data.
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
    if starts("version https://git-lfs.github.com/spec/") {
        let error = Error::bad_input("the file is a Git LFS pointer, not the data itself");
        return Some(error.with_hint("run `git lfs pull` in its repository"));
    }
    match may_be_markup {
        false if ["<!doctype html", "<html", "<head>"].into_iter().any(starts) => {
            Some(markup("an HTML page"))
        }
        false if starts("<?xml") => Some(markup("an XML document")),
        _ => None,
    }
}
