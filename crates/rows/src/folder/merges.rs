//! Finds a merged file that lies beside its parts but does not start with one of them, because it
//! is shuffled or its first parts are gone. `repeats` finds the other merges.
//!
//! Only a file whose name, size or end suggests a merge is searched for the rows of other files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use trainio_core::{Error, Result, display};
use trainio_store::naming::words;

use super::map_files;
use super::repeats::{self, BAD_ROW, MAX_FAMILIES, MAX_ROWS, MIN_SHARED_LINES};
use crate::{Format, Input, InputFile, RowBatch};

const MERGE_WORDS: [&str; 9] = [
    "all",
    "combined",
    "complete",
    "concat",
    "concatenated",
    "full",
    "merge",
    "merged",
    "shuffled",
];
const MAX_SUSPECTS: usize = 4;
/// How many files are looked for in one suspect.
const MAX_PARTS: usize = 64;
/// How many rows of each part are looked for at first, and how many matches justify a full search.
const SAMPLE_ROWS: usize = 1024;
const MIN_SAMPLE_MATCHES: usize = 8;
const MAX_SEARCHED_ROWS: usize = 2_000_000;
/// How many bytes are read from the end of each file, and how many are then compared if two ends
/// match.
const END_BYTES: [u64; 2] = [4 << 10, 16 << 20];

/// A file that may hold the rows of `parts`.
struct Suspect {
    whole: usize,
    parts: Vec<usize>,
    /// The fewest lines that a plain text part must have. A shorter one may be contained by chance.
    min_lines: usize,
}

/// Refuses `files` of `input` if one of them holds all rows of another.
pub(super) fn check(input: &Input, files: Range<usize>) -> Result<()> {
    let has_rows = |file: &InputFile| !file.is_empty && file.num_bytes.is_some();
    let files: Vec<_> = files.filter(|&file| has_rows(&input.files()[file])).collect();
    if files.len() < 2 {
        return Ok(());
    }
    check_ends(input, &files)?;
    let by_size = suspects_by_size(input, &files).into_iter().take(MAX_SUSPECTS);
    by_size.chain(suspects_by_name(input, &files)).try_for_each(|it| it.search(input))
}

fn size(input: &Input, file: usize) -> u64 {
    input.files()[file].num_bytes.unwrap_or(0)
}

/// Refuses a file of lines that ends with all of another.
fn check_ends(input: &Input, files: &[usize]) -> Result<()> {
    let end = |file: usize, num_bytes: u64| {
        let size = size(input, file);
        input.open_file(&input.files()[file])?.read_range(size.saturating_sub(num_bytes)..size)
    };
    let has_plain_lines = |&file: &usize| {
        let InputFile { format, compression, .. } = input.files()[file];
        matches!(format, Format::Jsonl | Format::Text) && compression.is_none()
    };
    let files: Vec<_> = files.iter().copied().filter(has_plain_lines).collect();
    let is_local = files.iter().all(|&file| input.files()[file].location.is_local());
    let mut ends = map_files(is_local, &files, |&file| {
        let mut bytes = end(file, END_BYTES[0])?;
        bytes.reverse();
        Ok((bytes, size(input, file), file))
    })?;
    // With their bytes reversed, a file sorts directly before the files that end with it.
    ends.sort();
    for ((a, part_size, part), (b, whole_size, whole)) in ends.iter().zip(ends.iter().skip(1)) {
        if !b.starts_with(a) || part_size >= whole_size {
            continue;
        }
        let length = END_BYTES[1].min(*part_size);
        let (own, other) = (end(*part, length)?, end(*whole, length + 1)?);
        let starts_a_line = length < *part_size || other[0] == b'\n';
        let is_telling = input.files()[*part].format != Format::Text
            || memchr::memchr_iter(b'\n', &own).count() >= MIN_SHARED_LINES;
        if other[1..] == own && starts_a_line && is_telling {
            let what = if length < *part_size { "the last rows" } else { "all rows" };
            return Err(refusal(input, *whole, &format!("ends with {what}"), *part));
        }
    }
    Ok(())
}

/// Files whose size equals the total of the rest of the input, of the rest of their folder, or of a
/// family of files such as `part-*.jsonl`.
fn suspects_by_size(input: &Input, files: &[usize]) -> Vec<Suspect> {
    let (mut folders, mut families) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut by_size = HashMap::new();
    for &file in files {
        let location = &input.files()[file].location;
        folders.entry(location.parent()).or_default().push(file);
        families.entry(repeats::family(location)).or_default().push(file);
        by_size.entry(size(input, file)).or_insert_with(Vec::new).push(file);
    }
    if families.len() > MAX_FAMILIES {
        families.retain(|_, family| family.len() > 1);
    }
    folders.retain(|_, folder| folder.len() < files.len());
    let groups = folders.values().chain(families.values()).map(Vec::as_slice);
    let mut suspects = Vec::new();
    for group in [files].into_iter().chain(groups) {
        let total: u64 = group.iter().map(|&file| size(input, file)).sum();
        let inside = group.iter().find(|&&file| 2 * size(input, file) == total);
        let outside = by_size.get(&total).into_iter().flatten().find(|it| **it != group[0]);
        for &whole in inside.into_iter().chain(outside) {
            let parts = group.iter().copied().filter(|&file| file != whole).take(MAX_PARTS);
            suspects.push(Suspect { whole, parts: parts.collect(), min_lines: 1 });
        }
    }
    // The more parts add up to a file, the less likely it is by chance.
    suspects.sort_by_key(|it| (std::cmp::Reverse(it.parts.len()), it.whole));
    suspects.dedup_by(|a, b| a.whole == b.whole && a.parts == b.parts);
    suspects
}

/// Files with a name such as `all.jsonl`, unless they are themselves numbered parts.
fn suspects_by_name(input: &Input, files: &[usize]) -> Vec<Suspect> {
    let family = |file: usize| repeats::family(&input.files()[file].location);
    let mut family_sizes = BTreeMap::new();
    files.iter().for_each(|&file| *family_sizes.entry(family(file)).or_insert(0) += 1);
    let is_named_so = |&file: &usize| {
        let name = input.files()[file].location.file_name().to_lowercase();
        words(&name).any(|word| MERGE_WORDS.contains(&word)) && family_sizes[&family(file)] == 1
    };
    let suspect = |whole: usize| {
        // The nearest files in the order of names are those of its own folder.
        let mut parts: Vec<_> = files.iter().copied().filter(|&file| file != whole).collect();
        parts.sort_by_key(|file| file.abs_diff(whole));
        parts.truncate(MAX_PARTS);
        Suspect { whole, parts, min_lines: 2 }
    };
    files.iter().copied().filter(is_named_so).take(MAX_SUSPECTS).map(suspect).collect()
}

impl Suspect {
    fn search(&self, input: &Input) -> Result<()> {
        let start = |file, num_rows| repeats::start(input, file, num_rows);
        let Some(whole) = start(self.whole, MAX_ROWS) else { return Ok(()) };
        let seen: HashSet<_> = whole.rows.iter().filter(|&&row| row != BAD_ROW).collect();
        let is_local = input.files()[self.whole].location.is_local();
        let samples = map_files(is_local, &self.parts, |&file| Ok(start(file, SAMPLE_ROWS)))?;
        let likely = samples.into_iter().flatten().filter(|part| {
            let rows: HashSet<_> = part.rows.iter().filter(|&&row| row != BAD_ROW).collect();
            let num_found = rows.intersection(&seen).count();
            let is_text = input.files()[part.file].format == Format::Text;
            (!is_text || part.rows.len() >= self.min_lines)
                && (num_found == rows.len() || whole.has_more && num_found >= MIN_SAMPLE_MATCHES)
        });
        for part in likely.take(MAX_SUSPECTS).filter_map(|part| start(part.file, MAX_ROWS)) {
            if holds(input, self.whole, &part.rows) {
                let what = match part.has_more {
                    true => format!("holds the first {}", display::counted(MAX_ROWS as u64, "row")),
                    false => "holds all rows".to_owned(),
                };
                return Err(refusal(input, self.whole, &what, part.file));
            }
        }
        Ok(())
    }
}

/// Whether `file` has each of `rows` at least as often, in any order.
fn holds(input: &Input, file: usize, rows: &[u64]) -> bool {
    let mut wanted = HashMap::new();
    rows.iter().for_each(|&row| *wanted.entry(row).or_insert(0) += 1);
    let batches = input.batches_of(&[input.whole_file(file)]).map_while(Result::ok);
    let hashes =
        |batch: RowBatch| Vec::from_iter(batch.rows().map(|raw| repeats::hash(raw, input)));
    batches.flat_map(hashes).take(MAX_SEARCHED_ROWS).any(|row| {
        match wanted.get_mut(&row) {
            Some(1) => drop(wanted.remove(&row)),
            Some(count) => *count -= 1,
            None => {}
        }
        wanted.is_empty()
    })
}

fn refusal(input: &Input, whole: usize, relation: &str, part: usize) -> Error {
    let [whole, part] = [whole, part].map(|file| &input.files()[file].location);
    repeats::read_twice(format!("`{whole}` {relation} of `{part}`, as a merge of shards does"))
}
