//! An open object: one version of it, read by ranges.
//!
//! Scattered reads go through a cache of blocks. Reads that follow one another are fetched ahead,
//! and pass that cache by.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use trainio_core::Result;

use super::cache::{self, BLOCK_BYTES, BlockCache};
use super::failure::Failure;
use super::process::{Process, lock, random, wait};
use super::{Link, Status};
use crate::{Fingerprint, Location};

/// The most that is taken whole from a web server that serves no ranges.
const MAX_WHOLE_BYTES: u64 = 64 << 20;
/// A longer read is cut into pieces of this size, which are fetched side by side.
const MAX_CACHED_READ_BYTES: usize = 2 << 20;
const NUM_PREFETCHES: usize = 32;

/// It holds nothing of the process that opened it, so a forked child can read on.
pub(crate) struct Object {
    location: Location,
    pub status: Status,
    /// Stands for these very bytes.
    pub(super) id: Fingerprint,
    whole: Option<Bytes>,
}

impl Object {
    pub fn open(location: &Location) -> Result<Self> {
        let link = Link::new(location)?;
        let attempt = || async {
            let answer = link.start(BLOCK_BYTES).await?;
            let (num_bytes, version) = (answer.num_bytes, answer.version.clone());
            let start = link.body(answer, MAX_WHOLE_BYTES).await?.ok_or_else(|| {
                Failure::Refused("the server sends no ranges, so download the file first".into())
            })?;
            Ok((Status { num_bytes: num_bytes.unwrap_or(start.len() as u64), version }, start))
        };
        let (status, start) =
            wait(async { link.retrying(attempt).await.map_err(|it| link.error("open", &it)) })?;
        // With no version, nothing says that the next opening finds the same bytes.
        let version = status.version.clone().unwrap_or_else(|| random().to_string());
        let id = format!("{} {} {version}", location.identity(), status.num_bytes);
        let (id, is_whole) =
            (Fingerprint::of(id.as_bytes()), start.len() as u64 == status.num_bytes);
        if !is_whole {
            BlockCache::of(link.process)?.put(id, 0, &start);
        }
        Ok(Self { location: location.clone(), status, id, whole: is_whole.then_some(start) })
    }

    /// Fills `buffer` from `offset` on. The caller means to read on to `known_end`, if it says so.
    pub fn read_into(
        self: &Arc<Self>,
        mut offset: u64,
        buffer: &mut [u8],
        known_end: Option<u64>,
    ) -> Result<()> {
        if let Some(whole) = &self.whole {
            buffer.copy_from_slice(&whole[offset as usize..][..buffer.len()]);
            return Ok(());
        }
        let process = Process::current()?;
        let long_end = (buffer.len() > MAX_CACHED_READ_BYTES).then(|| offset + buffer.len() as u64);
        for piece in buffer.chunks_mut(MAX_CACHED_READ_BYTES) {
            let range = offset..offset + piece.len() as u64;
            let chunks = lock(&process.streams).read(process, self, &range, known_end.or(long_end));
            if chunks.is_empty() {
                self.read_cached(process, offset, piece)?;
            }
            for chunk in chunks {
                let bytes =
                    wait(chunk.bytes).inspect_err(|_| lock(&process.streams).forget(self))?;
                copy_overlap((chunk.range.start, &bytes), (offset, piece));
            }
            offset = range.end;
        }
        Ok(())
    }

    fn read_cached(&self, process: &Process, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (cache, blocks) =
            (BlockCache::of(process)?, blocks_of(offset..offset + buffer.len() as u64));
        for block in blocks.clone() {
            let Some(bytes) = self.cached(cache, block) else {
                let bytes = wait(self.fetch_blocks(cache, block..blocks.end))?;
                copy_overlap((block * BLOCK_BYTES, &bytes), (offset, buffer));
                break;
            };
            copy_overlap((block * BLOCK_BYTES, &bytes), (offset, buffer));
        }
        Ok(())
    }

    fn cached(&self, cache: &BlockCache, block: u64) -> Option<Vec<u8>> {
        cache.get(self.id, block, BLOCK_BYTES.min(self.status.num_bytes - block * BLOCK_BYTES))
    }

    async fn fetch_blocks(&self, cache: &BlockCache, blocks: Range<u64>) -> Result<Bytes> {
        let end = self.status.num_bytes.min(blocks.end * BLOCK_BYTES);
        let bytes = self.fetch(blocks.start * BLOCK_BYTES..end).await?;
        for (block, content) in blocks.zip(bytes.chunks(BLOCK_BYTES as usize)) {
            cache.put(self.id, block, content);
        }
        Ok(bytes)
    }

    pub(super) async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        let link = Link::new(&self.location)?;
        let attempt = || async {
            let answer = match link.get(Some(range.clone())).await {
                Err(Failure::Answered(416, _)) => return Err(Failure::Changed),
                other => other?,
            };
            if (answer.num_bytes, &answer.version)
                != (Some(self.status.num_bytes), &self.status.version)
            {
                return Err(Failure::Changed);
            }
            let is_the_range = answer.range.as_ref() == Some(&range);
            let body = link.body(answer, range.end - range.start).await?.filter(|_| is_the_range);
            body.ok_or_else(|| Failure::Broken("the server ignored the range".into()))
        };
        link.retrying(attempt).await.map_err(|failure| link.error("read", &failure))
    }

    /// All of a small object, which opening has brought along.
    pub fn whole(&self) -> Option<Bytes> {
        self.whole.clone()
    }

    /// A copy in the cache, which stays while it is open or mapped.
    pub fn local_file(self: &Arc<Self>) -> Result<File> {
        cache::whole_file(self)
    }
}

/// Brings scattered ranges into the cache side by side, so that reading them waits only once.
pub(crate) fn prefetch<'a>(reads: impl Iterator<Item = (&'a Object, Range<u64>)>) -> Result<()> {
    let is_cacheable = |(object, range): &(&Object, Range<u64>)| {
        object.whole.is_none()
            && !range.is_empty()
            && range.end - range.start <= MAX_CACHED_READ_BYTES as u64
    };
    let reads = reads.filter(is_cacheable);
    let mut wanted: Vec<_> = reads.map(|(object, range)| (object, blocks_of(range))).collect();
    if wanted.len() < 2 {
        return Ok(());
    }
    let cache = BlockCache::of(Process::current()?)?;
    wanted.sort_by_key(|(object, blocks)| (object.id.0, blocks.start, blocks.end));
    wanted.dedup_by_key(|(object, blocks)| (object.id, blocks.clone()));
    wanted.retain(|(object, blocks)| blocks.clone().any(|it| object.cached(cache, it).is_none()));
    let fetches = stream::iter(wanted).map(|(object, blocks)| object.fetch_blocks(cache, blocks));
    wait(fetches.buffer_unordered(NUM_PREFETCHES).try_for_each(|_| async { Ok(()) }))
}

fn blocks_of(bytes: Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)
}

/// Both are parts of one object, each with its offset there.
fn copy_overlap((from_at, from): (u64, &[u8]), (to_at, to): (u64, &mut [u8])) {
    let (from, to) = match from_at.checked_sub(to_at) {
        Some(gap) => (from, &mut to[gap as usize..]),
        None => (&from[(to_at - from_at) as usize..], to),
    };
    let count = from.len().min(to.len());
    to[..count].copy_from_slice(&from[..count]);
}
