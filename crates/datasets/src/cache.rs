//! The on-disk index cache. An index is named by its inputs, built by the first process that needs
//! it, and shared by all processes of a machine through a memory map.
//!
//! A file is the index's tables, a JSON [`Trailer`], the trailer's length as a `u64`, and the
//! checksum of all that. One that fails any check is built again.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{
    Fingerprint, Hasher, Location, Once, Staged, Versioned, find_or_claim, publish,
};

/// Smaller files are read, not mapped, because a process has a limited number of memory maps.
const MIN_MAPPED_BYTES: u64 = 32 << 10;
const BLOCK_BYTES: usize = 256 << 10;
const CHECKSUM_BYTES: u64 = 16;

#[derive(Serialize, Deserialize)]
struct Trailer<Facts> {
    built_from: Fingerprint,
    facts: Facts,
}

impl<Facts: Serialize + DeserializeOwned> Versioned for Trailer<Facts> {
    const FORMAT: &'static str = "trainio.index";
    const VERSION: u32 = 1;
}

/// The tables of an index, and the small summary (`facts`) that its builder returned.
pub(crate) struct Index<Facts> {
    pub tables: Bytes,
    pub facts: Facts,
}

#[derive(Clone, Copy)]
pub(crate) struct Cache<'a> {
    pub folder: &'a Location,
    pub progress: &'a dyn Progress,
}

impl Cache<'_> {
    /// Loads the index that `inputs` fully determine. `build` writes it if it is not cached.
    pub(crate) fn index<Facts: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        inputs: Value,
        build: impl FnOnce(&mut Tables) -> Result<Facts>,
    ) -> Result<Index<Facts>> {
        let built_from = Fingerprint::of_json(&inputs);
        let version = Trailer::<Facts>::VERSION;
        let location = self.folder.join(format!("{name}-v{version}-{built_from}.index"));
        let was_missing = !location.exists();
        let claim = || Staged::create_with_progress(&location, self.progress).map_err(with_remedy);
        let find = |claim: Option<&mut Staged>| match claim {
            // Another process has built it. Checking it under the lock would make all ranks queue.
            Some(_) if was_missing && location.exists() => Ok(Some(None)),
            _ => Ok(self.load(&location, built_from)?.map(Some)),
        };
        let staged = match find_or_claim(claim, find)? {
            Once::Found(Some(index), _) => return Ok(index),
            Once::Found(None, claim) => {
                drop(claim);
                return self.index(name, inputs, build);
            }
            Once::Claimed(staged) => staged,
        };
        let mut tables = Tables(staged);
        let trailer = Trailer { built_from, facts: build(&mut tables)? }.to_json()?;
        let Tables(mut staged) = tables;
        staged.append(trailer.as_bytes())?;
        staged.append(&(trailer.len() as u64).to_le_bytes())?;
        staged.append(&staged.fingerprint().0.to_le_bytes())?;
        publish([staged])?;
        self.load(&location, built_from)?.ok_or_else(|| {
            Error::new(ErrorKind::Io, format!("`{location}` does not read back as it was written"))
                .with_hint("set `cache_dir` or TRAINIO_CACHE to a folder on another disk")
        })
    }

    /// Loads the index at `location`, if it exists, is intact and matches `built_from`.
    fn load<Facts: Serialize + DeserializeOwned>(
        &self,
        location: &Location,
        built_from: Fingerprint,
    ) -> Result<Option<Index<Facts>>> {
        let Ok(source) = location.open() else { return Ok(None) };
        let Some(num_checked) = source.num_bytes().checked_sub(CHECKSUM_BYTES) else {
            return Ok(None);
        };
        // Hash through reads, so that only the mapped pages that samples need become resident.
        let mut hasher = Hasher::new();
        let mut buffer = vec![0; BLOCK_BYTES.min(num_checked as usize)];
        for offset in (0..num_checked).step_by(BLOCK_BYTES) {
            let block = &mut buffer[..BLOCK_BYTES.min((num_checked - offset) as usize)];
            source.read_into(offset, block)?;
            hasher.update(block);
            self.progress.advance(0)?;
        }
        let bytes = match source.num_bytes() {
            size @ ..MIN_MAPPED_BYTES => source.read_range(0..size)?.into(),
            _ => source.map()?,
        };
        let parse = || {
            let (checked, checksum) = bytes.split_last_chunk()?;
            (u128::from_le_bytes(*checksum) == hasher.finish().0).then_some(())?;
            let (body, trailer_bytes) = checked.split_last_chunk()?;
            let end = body.len().checked_sub(u64::from_le_bytes(*trailer_bytes) as usize)?;
            let trailer = Trailer::<Facts>::from_json(&body[end..]).ok()?;
            let index = Index { tables: bytes.slice(..end), facts: trailer.facts };
            (trailer.built_from == built_from).then_some(index)
        };
        Ok(parse())
    }
}

fn with_remedy(error: Error) -> Error {
    if error.hint().is_some() || error.kind() == ErrorKind::Cancelled {
        return error;
    }
    error.with_hint("set `cache_dir` or TRAINIO_CACHE to a folder you can write to")
}

/// Where a builder writes its tables, one after the other.
pub(crate) struct Tables(Staged);

impl Tables {
    /// Appends `values`, each as `to_bytes` encodes it.
    pub(crate) fn append<T: Copy, const SIZE: usize>(
        &mut self,
        values: &[T],
        to_bytes: impl Fn(T) -> [u8; SIZE],
    ) -> Result<()> {
        let mut block = Vec::new();
        values.chunks(BLOCK_BYTES / SIZE).try_for_each(|values| {
            block.clear();
            block.extend(values.iter().map(|&value| to_bytes(value)));
            self.0.append(block.as_flattened())
        })
    }
}

#[inline]
pub(crate) fn u32_at(table: &[u8], index: u64) -> u32 {
    u32::from_le_bytes(table.as_chunks().0[index as usize])
}

#[inline]
pub(crate) fn u64_at(table: &[u8], index: u64) -> u64 {
    u64::from_le_bytes(table.as_chunks().0[index as usize])
}

/// The last index whose value is at most `value`, in an ascending `u64` table that starts with 0.
///
/// These tables are prefix sums of shuffled lengths, so they are nearly linear. Interpolation costs
/// two or three cache misses, where a binary search of a large table costs ten.
#[inline]
pub(crate) fn last_at_most(table: &[u8], value: u64) -> u64 {
    let entries: &[[u8; 8]] = table.as_chunks().0;
    let (at, last) = (|index: usize| u64::from_le_bytes(entries[index]), entries.len() - 1);
    let slope = last as f64 / at(last).max(1) as f64;
    let closer = |index: usize| {
        let step = value.wrapping_sub(at(index)) as i64 as f64 * slope;
        index.saturating_add_signed(step as isize).min(last)
    };
    let guess = closer(closer(0));
    let (mut low, mut high, mut reach) = (guess, guess + 1, 1);
    while low > 0 && at(low) > value {
        (low, high, reach) = (low.saturating_sub(reach), low, 2 * reach);
    }
    while high <= last && at(high) <= value {
        (low, high, reach) = (high, (high + reach).min(last + 1), 2 * reach);
    }
    let later = &entries[low + 1..high];
    (low + later.partition_point(|entry| u64::from_le_bytes(*entry) <= value)) as u64
}

#[cfg(test)]
mod tests {
    use trainio_shuffle::StableRandom;

    use super::*;

    #[test]
    fn a_guess_finds_what_halving_finds_however_bent_the_table() {
        let mut random = StableRandom::new(0);
        for len in (1..300).chain([5000]) {
            let (mut sums, max_bits) = (vec![0], random.below(48) + 1);
            while sums.len() < len {
                let bits = random.below(max_bits);
                sums.push(sums[sums.len() - 1] + random.below(1 << bits));
            }
            let table: Vec<u8> = sums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
            for value in
                sums.iter().flat_map(|&sum| [sum.saturating_sub(1), sum, sum + 1, u64::MAX])
            {
                let expected = sums.partition_point(|&sum| sum <= value) as u64 - 1;
                assert_eq!(last_at_most(&table, value), expected);
            }
        }
    }
}
