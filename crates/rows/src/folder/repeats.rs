//! Finds a file whose rows another file repeats: a link, a copy in any format, or a merge.
//!
//! Reading every file would take as long as the job. So only files that look related are compared,
//! and only for as long as their rows agree.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use serde_json::Value;
use trainio_core::{Error, Result, display};
use trainio_store::Location;

use super::{NAME_FILES_HINT, map_files};
use crate::{Format, Input, RawRow, Row, find_key, names};

/// How many rows each round compares. Files that agree in the last round count as the same.
const ROUNDS: [usize; 4] = [1, 32, 1024, MAX_ROWS];
pub(super) const MAX_ROWS: usize = 100_000;
/// With more families of file names than this, the names no longer suggest which files to compare.
pub(super) const MAX_FAMILIES: usize = 64;
/// Unrelated text files may well start or end with the same few lines.
pub(super) const MIN_SHARED_LINES: usize = 8;
/// The hash of a row that cannot be read. The job reports such a row later.
pub(super) const BAD_ROW: u64 = 0;

/// The hashes of a file's first rows.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Start {
    pub rows: Vec<u64>,
    pub has_more: bool,
    pub file: usize,
}

/// Refuses `files` of `input` if one of them starts with all rows of another.
pub(super) fn check(input: &Input, files: Range<usize>) -> Result<()> {
    let mut suspects = suspects(input, files);
    for num_rows in ROUNDS {
        if suspects.len() < 2 {
            break;
        }
        let is_local = input.files()[suspects[0]].location.is_local();
        let starts = map_files(is_local, &suspects, |&file| Ok(start(input, file, num_rows)))?;
        let mut starts: Vec<_> = starts.into_iter().flatten().collect();
        // A list sorts directly before those that start with it.
        starts.sort();
        let mut undecided = BTreeSet::new();
        for (a, b) in starts.iter().zip(starts.iter().skip(1)) {
            if !b.rows.starts_with(&a.rows) {
                continue;
            } else if a.has_more && num_rows < MAX_ROWS {
                undecided.extend([a.file, b.file]);
            } else if let Some(error) = refusal(input, a, b) {
                return Err(error);
            }
        }
        suspects = undecided.into_iter().collect();
    }
    Ok(())
}

fn refusal(input: &Input, a: &Start, b: &Start) -> Option<Error> {
    let [first, second] = [a, b].map(|start| &input.files()[start.file]);
    let (one, other) = (&first.location, &second.location);
    let message = if a.has_more {
        let rows = display::counted(a.rows.len() as u64, "row");
        format!("`{one}` and `{other}` start with the same {rows}")
    } else if a.rows.len() == b.rows.len() && !b.has_more {
        format!("`{one}` and `{other}` hold the same rows")
    } else if first.format != Format::Text || a.rows.len() >= MIN_SHARED_LINES {
        format!("`{other}` starts with all rows of `{one}`, as a merge of shards does")
    } else {
        return None;
    };
    Some(read_twice(message))
}

pub(super) fn read_twice(message: String) -> Error {
    let hint = format!("remove one of them so that no row is read twice, or {NAME_FILES_HINT}");
    Error::bad_input(message).with_hint(hint)
}

/// A key that is equal for the files of a family: those in one folder with the same extension and
/// the same text before the first digit, such as `part-*.parquet`.
pub(super) fn family(location: &Location) -> impl Ord + use<> {
    let name = location.file_name();
    let start = name.split(|c: char| c.is_ascii_digit()).next().map(str::to_owned);
    (location.parent(), start, location.extension())
}

/// The files worth comparing: those that begin alike or differ only in their extension, and the
/// first of each family.
fn suspects(input: &Input, files: Range<usize>) -> Vec<usize> {
    let (mut alike, mut families) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    let mut by_stem = BTreeMap::<_, Vec<_>>::new();
    for (index, file) in files.clone().zip(&input.files()[files]) {
        if file.is_empty || file.num_bytes.is_none() {
            continue;
        }
        alike.entry(file.likeness).or_default().push(index);
        let stem = names::stem(&file.location.file_name()).to_owned();
        let extension = file.location.file_name().split_off(stem.len());
        by_stem.entry(stem).or_default().push((extension, index));
        families.entry(family(&file.location)).or_insert(index);
    }
    let mut suspects: BTreeSet<_> =
        alike.into_values().filter(|it| it.len() > 1).flatten().collect();
    let converted = by_stem.values().filter(|all| all.iter().any(|it| it.0 != all[0].0));
    suspects.extend(converted.flatten().map(|it| it.1));
    if families.len() <= MAX_FAMILIES {
        suspects.extend(families.into_values());
    }
    suspects.into_iter().collect()
}

/// Hashes the first `num_rows` rows of a file. `None` if the file is damaged, or if all of those
/// rows are bad.
pub(super) fn start(input: &Input, file: usize, num_rows: usize) -> Option<Start> {
    let (mut rows, mut has_more) = (Vec::new(), false);
    'read: for batch in input.batches_of(&[input.whole_file(file)]) {
        for raw in batch.ok()?.rows() {
            if rows.len() == num_rows {
                has_more = true;
                break 'read;
            }
            rows.push(hash(raw, input));
        }
    }
    let may_have_rows = rows.iter().any(|&row| row != BAD_ROW) || has_more && num_rows == ROUNDS[0];
    may_have_rows.then_some(Start { rows, has_more, file })
}

pub(super) fn hash(raw: RawRow, input: &Input) -> u64 {
    raw.parse().ok().and_then(|row| hash_row(&row, input)).unwrap_or(BAD_ROW)
}

/// Hashes only the columns that the job reads, because Parquet decodes no others.
fn hash_row(row: &Row, input: &Input) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    match &input.options[0].only_keys {
        None => hash_object(row, &mut hasher),
        Some(columns) => {
            for column in columns {
                hash_value(find_key(row, column).ok()??, &mut hasher);
            }
        }
    }
    Some(hasher.finish())
}

/// Ignores the order of keys and null values, which converting to another format can change.
fn hash_object(object: &Row, hasher: &mut DefaultHasher) {
    for (key, value) in BTreeMap::from_iter(object.iter().filter(|(_, value)| !value.is_null())) {
        key.hash(hasher);
        hash_value(value, hasher);
    }
}

fn hash_value(value: &Value, hasher: &mut DefaultHasher) {
    match value {
        Value::Object(object) => hash_object(object, hasher),
        Value::Array(items) => items.iter().for_each(|item| hash_value(item, hasher)),
        Value::String(text) => text.hash(hasher),
        // In CSV a number is text.
        other => other.to_string().hash(hasher),
    }
    hasher.write_u8(0);
}
