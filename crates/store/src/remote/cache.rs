//! A cache on local disk of blocks that were read from objects. All processes of a user share it.
//!
//! Blocks live in one sparse file. The object and the block number determine a block's slot, so the
//! file cannot outgrow its limit. A slot starts with a checksum of its key and content. A slot that
//! is half written, or that holds another block, is therefore a miss, and no lock is needed.

use std::env;
use std::fs::{DirBuilder, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

use trainio_core::{Error, Result};

use crate::{Fingerprint, cache_area, cache_folder};

/// Blocks are small, because reads are widened to whole blocks, which wastes more for a short
/// document the larger they are.
pub(super) const BLOCK_BYTES: u64 = 512;
const CHECKSUM_BYTES: usize = 16;
const SLOT_BYTES: u64 = BLOCK_BYTES + CHECKSUM_BYTES as u64;
/// The most blocks that are read or written in one call.
const MAX_RUN_BLOCKS: u64 = 512;
const LIMIT: &str = "TRAINIO_OBJECT_CACHE_BYTES";
const DEFAULT_LIMIT_BYTES: u64 = 8 << 30;

/// Blocks get one half of the limit, and whole files the other.
pub(super) fn half_of_limit() -> Result<u64> {
    let limit = env::var(LIMIT).ok().filter(|text| !text.is_empty());
    let limit = limit.map_or(Ok(DEFAULT_LIMIT_BYTES), |text| text.parse());
    Ok(limit.map_err(|_| Error::usage(format!("{LIMIT} must be a whole number of bytes")))? / 2)
}

/// A folder in the cache that only this user can read.
pub(super) fn private_folder(name: &str) -> Result<PathBuf> {
    let cache = cache_folder()?.absolute()?;
    let folder = cache_area::private(cache.path().join(name));
    cache
        .create_folder()
        .map_err(|error| error.with_hint("set TRAINIO_CACHE to another folder"))?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.map_err(|cause| Error::io("create the folder", folder.display(), cause))?;
    Ok(folder)
}

pub(super) struct BlockCache {
    file: File,
    num_slots: u64,
}

impl BlockCache {
    pub(super) fn open() -> Result<Self> {
        let num_slots = (half_of_limit()? / SLOT_BYTES).max(1);
        let shared = private_folder(cache_area::OBJECTS).ok().and_then(|folder| {
            let mut options = File::options();
            options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW);
            options.open(folder.join(cache_area::BLOCKS)).ok()
        });
        // A temporary file is the fallback, so that a job with a read-only home folder can still
        // read.
        let file = shared.map_or_else(tempfile::tempfile, Ok);
        let file = file.map_err(|cause| Error::io("create", "a cache of blocks", cause))?;
        if file.metadata().is_ok_and(|status| status.len() > num_slots * SLOT_BYTES) {
            let _ = file.set_len(num_slots * SLOT_BYTES);
        }
        Ok(Self { file, num_slots })
    }

    /// The bytes of `range`, up to the first block that is missing. The range must start at a block
    /// boundary, and end at one or at the end of the object.
    pub(super) fn get(&self, object: Fingerprint, range: &Range<u64>) -> Vec<u8> {
        let (mut content, mut slots) = (Vec::new(), Vec::new());
        for (offset, run) in self.runs(object, range.clone()) {
            let num_bytes = (run.end - run.start) as usize;
            slots.resize(num_bytes + num_bytes.div_ceil(BLOCK_BYTES as usize) * CHECKSUM_BYTES, 0);
            let num_read = self.file.read_at(&mut slots, offset).unwrap_or(0);
            let blocks =
                slots[..num_read].chunks(SLOT_BYTES as usize).zip(run.start / BLOCK_BYTES..);
            let sound = blocks.map_while(|(slot, number)| {
                let (found, block) = slot.split_first_chunk()?;
                (*found == checksum(object, number, block)).then_some(block)
            });
            sound.for_each(|block| content.extend_from_slice(block));
            if range.start + (content.len() as u64) < run.end {
                break;
            }
        }
        content
    }

    /// Stores the blocks from byte `start` of the object on. Errors such as a full disk are
    /// ignored, since they only cause later misses.
    pub(super) fn put(&self, object: Fingerprint, start: u64, content: &[u8]) {
        let mut slots = Vec::new();
        for (offset, run) in self.runs(object, start..start + content.len() as u64) {
            let blocks = &content[(run.start - start) as usize..(run.end - start) as usize];
            slots.clear();
            for (block, number) in
                blocks.chunks(BLOCK_BYTES as usize).zip(run.start / BLOCK_BYTES..)
            {
                slots.extend_from_slice(&checksum(object, number, block));
                slots.extend_from_slice(block);
            }
            let _ = self.file.write_all_at(&slots, offset);
        }
    }

    /// Splits a range of an object into runs of adjacent slots, each with its offset in the file.
    /// The blocks of one object take consecutive slots, so they do not evict each other.
    fn runs(
        &self,
        object: Fingerprint,
        mut range: Range<u64>,
    ) -> impl Iterator<Item = (u64, Range<u64>)> {
        let num_slots = self.num_slots;
        std::iter::from_fn(move || {
            let slot = (object.0 as u64 % num_slots + range.start / BLOCK_BYTES) % num_slots;
            let num_bytes = (num_slots - slot).min(MAX_RUN_BLOCKS) * BLOCK_BYTES;
            let run = range.start..range.end.min(range.start.saturating_add(num_bytes));
            range.start = run.end;
            (!run.is_empty()).then_some((slot * SLOT_BYTES, run))
        })
    }
}

fn checksum(object: Fingerprint, block: u64, content: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (Fingerprint::of(content).0 ^ object.0.wrapping_add(block.into())).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_comes_back_up_to_its_first_missing_block() {
        let cache = BlockCache { file: tempfile::tempfile().unwrap(), num_slots: 700 };
        let content: Vec<u8> = (0..600 * 512 + 77).map(|at: u32| (at % 251) as u8).collect();
        // The object starts in slot 650, so its blocks wrap around the end of the file.
        let (object, other, end) =
            (Fingerprint(650), Fingerprint(650 + (7 << 64)), content.len() as u64);
        cache.put(object, 0, &content);
        assert_eq!(cache.get(object, &(0..end)), content);
        assert_eq!(cache.get(object, &(1024..2048)), content[1024..2048]);
        assert!(cache.get(other, &(0..end)).is_empty());

        cache.put(other, 100 * 512, &content[100 * 512..][..512]);
        assert_eq!(cache.get(object, &(0..end)), content[..100 * 512]);
        assert_eq!(cache.get(object, &(101 * 512..end)), content[101 * 512..]);
    }
}
