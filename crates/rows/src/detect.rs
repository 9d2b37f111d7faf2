//! Finds a file's format from a sample of its start, with its name as a hint.
//!
//! Anything can be read as plain text, so wrongly choosing plain text is the only mistake that
//! raises no error. A sample that may be JSON or a table is therefore read as that, and a wrong
//! guess ends in an error.

use trainio_core::text::without_bom;
use trainio_core::{Error, Result};

use crate::json::{self, Frame};
use crate::table::{self, Dialect};
use crate::{Format, ReadOptions, TextRows, lines, signatures};

/// What a sample shows.
pub(crate) struct Detected {
    pub format: Format,
    pub dialect: Option<Dialect>,
    /// Whether the file certainly has no row.
    pub is_empty: bool,
}

/// Detects the format of `sample`, which is decoded already, and is the whole file if `is_whole`.
/// `has_bom` says that the file starts with a byte-order mark.
pub(crate) fn detect(
    sample: &[u8],
    is_whole: bool,
    has_bom: bool,
    hint: Option<Format>,
    options: &ReadOptions,
) -> Result<Detected> {
    // Passing `--text-rows` for a file that is named like text also says that it is plain text.
    let is_said_text = hint == Some(Format::Text) && options.text_rows != TextRows::default();
    let forced = options.input_format.or(is_said_text.then_some(Format::Text));
    let named = forced.or(hint);
    let plain = |format, is_empty| Ok(Detected { format, dialect: None, is_empty });
    if let Some(format) = signatures::binary_format(sample, named) {
        let Some(other) = forced.filter(|&it| it != format) else { return plain(format, false) };
        let name = format.binary_name().unwrap_or_default();
        return Err(Error::bad_input(format!("the file is {name}, not {other}"))
            .with_hint("leave out `--input-format`"));
    }
    if let Some(refusal) = signatures::refusal(sample, forced == Some(Format::Text)) {
        return Err(refusal);
    }
    if named.and_then(Format::binary_name).is_none() && sample.iter().take(2).any(|&byte| byte == 0)
    {
        return Err(holds_nul());
    }
    let text = lines::trim_start(sample);
    if text.is_empty() && is_whole {
        let is_lines = |format: &Format| matches!(format, Format::Text | Format::Jsonl);
        return plain(named.filter(is_lines).unwrap_or(Format::Jsonl), true);
    }
    let is_json = match forced {
        Some(format) => matches!(format, Format::Json | Format::Jsonl),
        None => is_json(text, hint),
    };
    if is_json {
        let format = forced.unwrap_or_else(|| json_layout(text, is_whole, hint));
        let is_empty_array = |rest| lines::trim_start(rest).trim_ascii_end() == b"]";
        return plain(format, is_whole && text.strip_prefix(b"[").is_some_and(is_empty_array));
    }
    if named == Some(Format::Parquet) {
        return Err(Error::bad_input("the file is not Parquet: it does not start with `PAR1`")
            .with_hint("copy or download it again"));
    }
    if let Some(format @ (Format::Arrow | Format::Xlsx)) = named {
        let name = format.binary_name().unwrap_or_default();
        return Err(Error::bad_input(format!("the file does not start as {name} does"))
            .with_hint("copy or download it again, or name its format with `--input-format`"));
    }
    // UTF-16 without a byte-order mark is often valid UTF-8, and would be trained on as it is.
    let is_said_utf8 = options.encoding.is_some() && options.encoding()? == encoding_rs::UTF_8;
    if !has_bom && !is_said_utf8 && sample.contains(&0) {
        return Err(holds_nul());
    }
    if forced == Some(Format::Text) {
        return plain(Format::Text, false);
    }
    let usual = if named == Some(Format::Tsv) { b'\t' } else { b',' };
    let guess = table::guess(sample, is_whole, usual, options.only_keys.as_deref().unwrap_or(&[]));
    let is_table = match named {
        Some(Format::Csv | Format::Tsv) => true,
        // A `.txt` file may well start with the word `text`, or with a few lines of verse.
        Some(_) => {
            let Dialect { separator, num_title_rows, is_padded, .. } = guess.dialect;
            guess.is_convincing && separator.is_some() && num_title_rows == 0 && !is_padded
        }
        None => guess.is_convincing,
    };
    if !is_table {
        return plain(Format::Text, false);
    }
    let is_tsv = guess.dialect.separator.unwrap_or(usual) == b'\t';
    let format = if is_tsv { Format::Tsv } else { Format::Csv };
    Ok(Detected { format, dialect: Some(guess.dialect), is_empty: !guess.has_rows })
}

fn holds_nul() -> Error {
    Error::unsupported("the file holds NUL bytes, so it is not UTF-8 text").with_hint(
        "if it is UTF-16, pass `--encoding utf-16le` or `--encoding utf-16be`; \
         if it is UTF-8 with a few stray NULs, pass `--encoding utf-8`",
    )
}

fn text_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let all = lines::all(text).map(|line| without_bom(&text[line]).trim_ascii_end());
    all.filter(|line| !line.is_empty())
}

/// Whether `text` opens an object with a key, or an array of objects.
fn opens_rows(text: &[u8]) -> bool {
    let mut marks = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'\'' | b'}') | None) | (Some(b'['), Some(b'{') | None)
    )
}

/// Whether `text` is JSON, broken or not.
fn is_json(text: &[u8], hint: Option<Format>) -> bool {
    match hint {
        Some(Format::Json | Format::Jsonl) => return true,
        _ if opens_rows(text) => return true,
        None if text.starts_with(b"{") => return true,
        None | Some(Format::Text) => {}
        Some(_) => return false,
    }
    let is_list = text.starts_with(b"[")
        && match json::frame(text) {
            Frame::Whole(length) => {
                let rest_of_line = lines::all(&text[length..]).next().unwrap_or_default();
                json::is_valid_start(&text[..length])
                    && lines::is_blank(&text[length..][rest_of_line])
                    && (hint.is_none() || text[..length].contains(&b'"'))
            }
            Frame::Open | Frame::Broken(_) => json::is_valid_start(text),
        };
    // The start may be a comment, a code fence, or the rest of a row that was cut.
    let second_line = lines::next_end(text, 0).map_or(text.len(), |end| end.end);
    let is_member = |line: &&[u8]| {
        let line = line.trim_ascii_start();
        matches!(line, [b'{' | b'}' | b'[' | b']'] | [b'}' | b']', b','])
            || line.starts_with(b"{") && line.ends_with(b"}") && line.contains(&b':')
            || matches!(line, [b'{' | b'"', ..]) && line.windows(2).any(|pair| pair == b"\":")
    };
    is_list
        || hint.is_none() && opens_rows(&text[second_line..])
        || text_lines(text).filter(is_member).count() * 2 >= text_lines(text).count().max(1)
}

/// Chooses between JSON and JSON lines. Only JSON lines can be split into parts, and read on after
/// a broken row.
fn json_layout(text: &[u8], is_whole: bool, hint: Option<Format>) -> Format {
    let later_lines = text_lines(text).skip(1);
    let num_later = later_lines.clone().count();
    let is_row = |&(index, line): &(usize, &[u8])| {
        let is_cut = !is_whole && index + 1 == num_later && line.len() > 1;
        line.starts_with(b"{") && (line.ends_with(b"}") || is_cut)
    };
    let num_rows = later_lines.enumerate().filter(is_row).count();

    // Follow the values for as long as they are valid.
    let (mut rest, mut num_values) = (text, 0);
    while let Some(b'{' | b'[') = rest.first()
        && let Frame::Whole(length) = json::frame(rest)
        && json::is_valid_start(&rest[..length])
    {
        if lines::count_ends(&rest[..length]) > 0 {
            return Format::Json;
        }
        rest = lines::trim_start(&rest[length..]);
        num_values += 1;
    }
    let is_jsonl = match text.first() {
        // Arrays on lines of their own are read as JSON lines, where they are bad rows. Flattening
        // them would lose which items belong together.
        Some(b'[') if num_values > 0 => num_rows > 0 || num_later > 0 && hint != Some(Format::Json),
        Some(b'[') => num_rows > 1 && num_rows * 2 > num_later,
        Some(b'{') if num_later == 0 => num_values == 0 || rest.is_empty() && num_values == 1,
        Some(b'{') if num_values > 0 => {
            is_whole || text_lines(rest).next() != Some(b"{") || !json::is_valid_start(rest)
        }
        Some(b'{') if num_rows > 0 && hint == Some(Format::Jsonl) => true,
        Some(b'{') => num_rows * 2 >= num_later,
        _ => hint == Some(Format::Jsonl) || num_rows > 0 && num_rows * 2 >= num_later,
    };
    if is_jsonl { Format::Jsonl } else { Format::Json }
}
