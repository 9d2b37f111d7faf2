//! Finds a table's separator and header from a sample of its start.

use trainio_core::text::without_bom;

use super::Dialect;
use super::record::{self, Ending};
use crate::{TEXT_KEY, keys, lines};

const SEPARATORS: [u8; 4] = *b",\t;|";
const MAX_SAMPLE_RECORDS: usize = 50;

/// One candidate dialect for a sample, and how well it fits.
pub(crate) struct Guess {
    pub dialect: Dialect,
    /// Whether the sample is a table by its content alone.
    pub is_convincing: bool,
    pub has_rows: bool,
    rank: (bool, bool, usize),
}

struct Record {
    offset: usize,
    cells: Vec<String>,
    is_padded: bool,
}

/// The dialect that fits `sample` best. The separator `usual` wins a tie, and `wanted` are column
/// names that the header may have.
pub(crate) fn guess(sample: &[u8], is_whole: bool, usual: u8, wanted: &[String]) -> Guess {
    let read = |offset, separator| Guess::new(sample, offset, is_whole, separator, wanted);
    // Excel states the separator in a first line such as `sep=;`.
    let first_line = lines::next_end(sample, 0).unwrap_or_default();
    if let [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator] =
        *without_bom(&sample[..first_line.start])
        && separator.is_ascii()
    {
        return Guess { is_convincing: true, ..read(first_line.end, separator) };
    }
    let others = SEPARATORS.into_iter().filter(|&separator| separator != usual);
    let better = |best: Guess, next: Guess| if next.rank > best.rank { next } else { best };
    others.map(|separator| read(0, separator)).fold(read(0, usual), better)
}

impl Guess {
    fn new(sample: &[u8], offset: usize, is_whole: bool, separator: u8, wanted: &[String]) -> Self {
        let mut dialect = Dialect {
            separator: Some(separator),
            has_bare_quotes: separator == b'\t',
            header_offset: offset,
            ..Dialect::default()
        };
        let is_wanted = |name: &String| {
            let mut names = wanted.iter().map(String::as_str).chain([TEXT_KEY]);
            names.any(|wanted| keys::same_but_for_case(name, wanted))
        };
        let (records, has_more) = records(sample, is_whole, &dialect);
        let num_titles = count_titles(&records, is_wanted);
        let Some(header) = records.get(num_titles) else {
            return Self {
                dialect,
                is_convincing: false,
                has_rows: has_more,
                rank: (false, false, 0),
            };
        };
        let width = header.cells.len();
        dialect.separator = (width > 1).then_some(separator);
        dialect.is_padded = width > 1 && header.is_padded;
        dialect.header_offset = header.offset;
        dialect.num_title_rows = num_titles;

        let (records, has_more) = self::records(sample, is_whole, &dialect);
        let rows = records.get(1..).unwrap_or_default();
        let num_fitting = rows.iter().filter(|row| row.cells.len() == width).count();
        let fits = width > 1 && num_fitting * 2 >= rows.len();
        let has_wanted = header.cells.iter().any(is_wanted);
        // Prose has commas too, but spaces after them, and seldom as many on every line.
        let is_convincing = header.cells.iter().all(|cell| is_name(cell))
            && match has_wanted {
                true => fits || num_titles == 0 && width == 1,
                false => fits && num_fitting == rows.len().max(1) && !dialect.is_padded,
            };
        let rank = (has_wanted, fits, if fits { width } else { usize::from(width > 1) });
        Self { dialect, is_convincing, has_rows: has_more || !rows.is_empty(), rank }
    }
}

/// The first records that are not empty, and whether more may follow.
fn records(sample: &[u8], is_whole: bool, dialect: &Dialect) -> (Vec<Record>, bool) {
    let (mut records, mut offset) = (Vec::new(), dialect.header_offset);
    while offset < sample.len() && records.len() < MAX_SAMPLE_RECORDS {
        let (mut cells, mut is_padded) = (Vec::new(), true);
        let ending = record::scan(&sample[offset..], false, dialect, |cell| {
            is_padded &= cells.is_empty() || !cell.is_quoted && cell.bytes.starts_with(b" ");
            cells.push(cell.name());
        });
        let Ending::Whole(length) = ending else { break };
        let end = lines::next_end(sample, offset + length).map(|end| end.end);
        if end.is_none() && !is_whole {
            break;
        }
        if cells.iter().any(|cell| !cell.is_empty()) {
            records.push(Record { offset, cells, is_padded });
        }
        offset = end.unwrap_or(sample.len());
    }
    (records, offset < sample.len() || !is_whole)
}

/// How many title rows are above the header. They are records with a single filled cell, or
/// comments, and count only if a row of column names follows.
fn count_titles(records: &[Record], is_wanted: impl Fn(&String) -> bool) -> usize {
    const MAX_TITLE_ROWS: usize = 10;
    let is_comment = |record: &Record| record.cells[0].starts_with("# ");
    let is_title = |record: &&Record| {
        let is_lone = record.cells[1..].iter().all(String::is_empty);
        (is_lone || is_comment(record)) && !record.cells.iter().any(&is_wanted)
    };
    let count = records.iter().take(MAX_TITLE_ROWS).take_while(is_title).count();
    match records.get(count) {
        Some(next) if count < MAX_TITLE_ROWS && next.cells.iter().all(|cell| is_name(cell)) => {
            count
        }
        _ => 0,
    }
}

/// Whether `cell` could name a column, and is not a sentence or a number.
fn is_name(cell: &str) -> bool {
    let cell = cell.trim_matches('"');
    cell.chars().count() <= 40
        && cell.split(' ').count() <= 4
        && cell.chars().all(|c| c.is_alphanumeric() || " _-.:#%/()".contains(c))
        && !cell.ends_with('.')
        && (cell.is_empty() || cell.contains(|c: char| c.is_alphabetic() || c == '#'))
}
