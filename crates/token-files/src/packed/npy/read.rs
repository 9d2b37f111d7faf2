//! Reads a `.npy` one pack at a time, through trainio's index or else after one full scan.

use std::io::{self, Read};
use std::ops::Range;

use trainio_core::display::{counted, excerpt, names};
use trainio_core::{Error, Progress, Result, Unit};
use trainio_pickle::{ListIndex, OpReader, Pickle};
use trainio_store::{Fingerprint, Hasher, OpenFile, Prefetch, Reader};

use super::{KEYS, MAGIC, pack_hash, read_checksum};
use crate::packed::pack::{as_counts, as_flags};
use crate::packed::{Checksum, Pack};

/// NumPy refuses a header longer than 10,000 bytes.
const MAX_HEADER_BYTES: u64 = 1 << 16;
const ENTRY_BYTES: u64 = 16;
/// A remote index is fetched in parts of this many entries, each of which then serves many packs.
const ENTRIES_PER_FETCH: u64 = 256;

pub(crate) struct NpyReader {
    pub num_packs: u64,
    /// The checksum at the end of the file, if trainio wrote it.
    pub checksum: Option<Checksum>,
    pub fingerprint: Fingerprint,
    index: Index,
}

enum Index {
    Stored { entries_start: u64 },
    Scanned { pickle_start: u64, list: ListIndex },
}

impl NpyReader {
    pub(crate) fn open(source: &OpenFile, progress: &dyn Progress) -> Result<Self> {
        let at_file = |error: Error| error.at(format!("`{}`", source.location()));
        let (num_packs, pickle_start) = read_header(source)?;
        let checksum = read_checksum(source)?;
        let (num_found, fingerprint, index) = if let Some(checksum) = checksum {
            let count_start = checksum.num_bytes.saturating_sub(8);
            let [num_found] = read_numbers(source, count_start)?;
            let index_bytes = num_found.saturating_mul(ENTRY_BYTES).saturating_add(8);
            let entries_start = count_start.checked_sub(index_bytes);
            let entries_start = entries_start.ok_or_else(|| at_file(bad_index()))?;
            (num_found, checksum.fingerprint, Index::Stored { entries_start })
        } else {
            let num_bytes = source.num_bytes() - pickle_start;
            progress.begin("indexing packs", Some(num_bytes), Unit::Bytes);
            let reader = source.reader(pickle_start..u64::MAX);
            let mut input = HashingReader { reader, hasher: Hasher::new(), progress };
            let list = ListIndex::scan(OpReader::new(&mut input, num_bytes)).map_err(at_file)?;
            (list.num_items() as u64, input.hasher.finish(), Index::Scanned { pickle_start, list })
        };
        if num_found != num_packs {
            let promised = counted(num_packs, "pack");
            let cause = format!("its header promises {promised}, but it holds {num_found}");
            return Err(at_file(Error::bad_input(cause)));
        }
        Ok(Self { num_packs, checksum, fingerprint, index })
    }

    /// Starts to fetch what [`NpyReader::pack`] reads.
    pub(crate) fn prefetch(&self, source: &OpenFile, number: u64) -> Result<Prefetch> {
        let entries_start = match &self.index {
            Index::Stored { entries_start } => *entries_start,
            Index::Scanned { pickle_start, list } => {
                let in_file = |it: Range<u64>| pickle_start + it.start..pickle_start + it.end;
                return Prefetch::of(
                    list.range_of(number as usize).map(|it| (source, in_file(it))),
                );
            }
        };
        let first = number - number % ENTRIES_PER_FETCH;
        let [start, end] = [first, self.num_packs.min(first + ENTRIES_PER_FETCH)]
            .map(|entry| entries_start + ENTRY_BYTES * entry);
        let mut prefetch = Prefetch::default();
        let num_bytes = entries_start / self.num_packs + (end - start);
        prefetch.follow(source, num_bytes, |fetcher| async move {
            // A pack ends where the next one starts.
            let entries = fetcher.fetch(start..end + 8).await?;
            if let Some(&[start, _, end, ..]) =
                entries.as_chunks().0.get(2 * (number - first) as usize..)
            {
                fetcher.fetch(u64::from_le_bytes(start)..u64::from_le_bytes(end)).await?;
            }
            Ok(())
        })?;
        Ok(prefetch)
    }

    pub(crate) fn pack(&self, source: &OpenFile, number: u64) -> Result<Pack> {
        let pickle = match &self.index {
            Index::Stored { entries_start } => {
                let [start, hash, end] =
                    read_numbers(source, entries_start + ENTRY_BYTES * number)?;
                if start > end || end > *entries_start {
                    return Err(bad_index());
                }
                let bytes = source.read_range(start..end)?;
                if pack_hash(&bytes) != hash {
                    return Err(Error::bad_input("it does not match its checksum")
                        .with_hint("the file is damaged; copy or write it again"));
                }
                Pickle::load_fragment(&bytes)?
            }
            Index::Scanned { pickle_start, list } => {
                let read = |part: Range<u64>| {
                    source.read_range(pickle_start + part.start..pickle_start + part.end)
                };
                list.load(number as usize, &read)?
            }
        };
        let [ids, mask, starts] = KEYS.map(|key| match pickle.get(pickle.root(), key) {
            Some(list) => pickle.integers(list).map_err(|error| error.at(format!("`{key}`"))),
            None => Err(missing_key(&pickle, key)),
        });
        let (ids, mask) = (as_counts(&ids?, KEYS[0])?, as_flags(&mask?, KEYS[1])?);
        Pack::from_shifted(ids, mask, as_counts(&starts?, KEYS[2])?)
    }
}

/// Hashes the scanned bytes and reports progress, so that a file with no index is read only once.
struct HashingReader<'a> {
    reader: Reader,
    hasher: Hasher,
    progress: &'a dyn Progress,
}

impl Read for HashingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        self.progress.advance(count as u64)?;
        Ok(count)
    }
}

fn missing_key(pickle: &Pickle, key: &str) -> Error {
    let found = match pickle.entries(pickle.root()).filter(|entries| !entries.is_empty()) {
        Some(entries) => names(entries.iter().filter_map(|entry| pickle.str(entry.0))),
        None => format!("an item of type `{}`", pickle.type_name(pickle.root())),
    };
    Error::bad_input(format!("it has no `{key}`; found {found}"))
        .with_hint(format!("each item of a packed `.npy` is a dict with {}", names(KEYS)))
}

fn bad_index() -> Error {
    Error::bad_input("the index is damaged").with_hint("copy or write the file again")
}

fn read_numbers<const N: usize>(source: &OpenFile, offset: u64) -> Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    source.read_into(offset, bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_le_bytes))
}

/// The length of the array, and where its pickle starts.
fn read_header(source: &OpenFile) -> Result<(u64, u64)> {
    let [after_magic] = read_numbers(source, MAGIC.len() as u64)?;
    let (text_start, length) = match after_magic as u8 {
        1 => (10, after_magic >> 16 & 0xffff),
        _ => (12, after_magic >> 16 & 0xffff_ffff),
    };
    let end = text_start + length.min(MAX_HEADER_BYTES);
    let text = String::from_utf8_lossy(&source.read_range(text_start..end)?).into_owned();
    let dense: String = text.split_whitespace().collect();
    let shape = dense.split_once("'shape':(").and_then(|(_, rest)| rest.split_once(",)"));
    match shape.and_then(|(length, _)| length.parse().ok()) {
        Some(num_packs) if dense.contains("'descr':'|O'") => Ok((num_packs, end)),
        _ => Err(Error::bad_input(format!(
            "`{}` is not a packed file: its header is `{}`",
            source.location(),
            excerpt(text.trim())
        ))
        .with_hint("a packed `.npy` is a one-dimensional array of objects, one for each pack")),
    }
}
