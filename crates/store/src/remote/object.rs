//! An open object: one version of it, read by ranges.
//!
//! Random reads go through the block cache. Sequential reads are fetched ahead, and bypass that
//! cache. A read of a prefetched range is served from memory.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use trainio_core::Result;

use super::cache::{BLOCK_BYTES, BlockCache};
use super::failure::Failure;
use super::process::{Process, wait};
use super::task::{lock, random};
use super::{Handle, Status};
use crate::{Fingerprint, Location};

/// The largest file that is downloaded whole from a web server that does not support ranges.
const MAX_WHOLE_BYTES: u64 = 64 << 20;
/// A longer read is split into pieces of this size, which are fetched concurrently.
const MAX_CACHED_READ_BYTES: usize = 2 << 20;
/// A read that was not prefetched is widened to multiples of this, because nearby reads often
/// follow.
const AROUND_BYTES: u64 = 64 << 10;
const NUM_PREFETCHES: usize = 32;

/// An open object. It holds no state of the process that opened it, so a forked child can keep
/// reading.
pub(crate) struct Object {
    location: Location,
    pub status: Status,
    /// Identifies this version of the object in the caches.
    pub(super) id: Fingerprint,
    whole: Option<Bytes>,
}

impl Object {
    pub(crate) fn open(location: &Location) -> Result<Self> {
        let handle = Handle::new(location)?;
        let attempt = || async {
            let answer = handle.start(AROUND_BYTES).await?;
            let (num_bytes, version) = (answer.num_bytes, answer.version.clone());
            let start = handle.body(answer, MAX_WHOLE_BYTES).await?.ok_or_else(|| {
                Failure::Refused("the server sends no ranges, so download the file first".into())
            })?;
            Ok((Status { num_bytes: num_bytes.unwrap_or(start.len() as u64), version }, start))
        };
        let (status, start) =
            wait(async { handle.retrying(attempt).await.map_err(|it| handle.error("open", &it)) })?;
        // Without a version, the next open may find other bytes, so a random id keeps it from
        // reusing cached blocks.
        let version = status.version.clone().unwrap_or_else(|| random().to_string());
        let id = format!("{} {} {version}", location.identity(), status.num_bytes);
        let (id, is_whole) =
            (Fingerprint::of(id.as_bytes()), start.len() as u64 == status.num_bytes);
        if !is_whole {
            handle.process.block_cache()?.put(id, 0, &start);
        }
        Ok(Self { location: location.clone(), status, id, whole: is_whole.then_some(start) })
    }

    pub(crate) fn num_bytes(&self) -> u64 {
        self.status.num_bytes
    }

    pub(crate) fn version(&self) -> Option<&str> {
        self.status.version.as_deref()
    }

    /// Fills `buffer` from `offset` on. `known_end`, if given, is the offset up to which the caller
    /// will keep reading.
    pub(crate) fn read_into(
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
        let all = offset..offset + buffer.len() as u64;
        if let Some(held) = process.held_ranges.find(self.id, &all) {
            buffer.copy_from_slice(&wait(held.bytes(all))?);
            return Ok(());
        }
        let long_end = (buffer.len() > MAX_CACHED_READ_BYTES).then_some(all.end);
        let fetch = |range| {
            let object = self.clone();
            process.spawn(async move { object.fetch(range).await })
        };
        for piece in buffer.chunks_mut(MAX_CACHED_READ_BYTES) {
            let range = offset..offset + piece.len() as u64;
            let end = known_end.or(long_end);
            let chunks = lock(&process.streams).read(self.id, self.num_bytes(), &range, end, fetch);
            if chunks.is_empty() {
                self.read_cached(process, offset, piece)?;
            }
            for chunk in chunks {
                let bytes =
                    wait(chunk.bytes).inspect_err(|_| lock(&process.streams).forget(self.id))?;
                copy_overlap((chunk.range.start, &bytes), (offset, piece));
            }
            offset = range.end;
        }
        Ok(())
    }

    fn read_cached(&self, process: &Process, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let cache = process.block_cache()?;
        let blocks = self.rounded(&(offset..offset + buffer.len() as u64), BLOCK_BYTES);
        let cached = cache.get(self.id, &blocks);
        let missing = blocks.start + cached.len() as u64..blocks.end;
        if !missing.is_empty() {
            let around = self.rounded(&missing, AROUND_BYTES);
            let bytes = wait(self.fetch_into_cache(cache, around.clone()))?;
            copy_overlap((around.start, &bytes), (offset, buffer));
        }
        if !cached.is_empty() {
            copy_overlap((blocks.start, &cached), (offset, buffer));
        }
        Ok(())
    }

    /// `range` widened to multiples of `step`, within the object.
    pub(super) fn rounded(&self, range: &Range<u64>, step: u64) -> Range<u64> {
        let end = range.end.div_ceil(step).saturating_mul(step);
        range.start / step * step..end.min(self.status.num_bytes)
    }

    /// `blocks` must be [rounded](Object::rounded) to the cache's blocks.
    async fn fetch_into_cache(&self, cache: &BlockCache, blocks: Range<u64>) -> Result<Bytes> {
        let bytes = self.fetch(blocks.clone()).await?;
        cache.put(self.id, blocks.start, &bytes);
        Ok(bytes)
    }

    pub(super) async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        self.fetch_noting_overload(range, || ()).await
    }

    /// Calls `on_overload` after each failure that is worth a retry.
    pub(super) async fn fetch_noting_overload(
        &self,
        range: Range<u64>,
        on_overload: impl Fn(),
    ) -> Result<Bytes> {
        let handle = Handle::new(&self.location)?;
        let attempt = || async {
            let answer = match handle.get(Some(range.clone())).await {
                Err(Failure::Answered(416, _)) => return Err(Failure::Changed),
                other => other?,
            };
            if (answer.num_bytes, &answer.version)
                != (Some(self.status.num_bytes), &self.status.version)
            {
                return Err(Failure::Changed);
            }
            let is_the_range = answer.range.as_ref() == Some(&range);
            let body = handle.body(answer, range.end - range.start).await?.filter(|_| is_the_range);
            body.ok_or_else(|| Failure::Broken("the server ignored the range".into()))
        };
        let noted = || async {
            let outcome = attempt().await;
            if outcome.as_ref().is_err_and(Failure::is_transient) {
                on_overload();
            }
            outcome
        };
        handle.retrying(noted).await.map_err(|failure| handle.error("read", &failure))
    }

    /// The content of a small object, which was downloaded whole when it was opened.
    pub(crate) fn whole(&self) -> Option<Bytes> {
        self.whole.clone()
    }
}

/// Fetches scattered ranges into the cache concurrently, so that reading them costs one wait for
/// the network.
pub(crate) fn prefetch<'a>(reads: impl Iterator<Item = (&'a Object, Range<u64>)>) -> Result<()> {
    let is_cacheable = |(object, range): &(&Object, Range<u64>)| {
        object.whole.is_none()
            && !range.is_empty()
            && range.end - range.start <= MAX_CACHED_READ_BYTES as u64
    };
    let reads = reads.filter(is_cacheable);
    let mut wanted: Vec<_> =
        reads.map(|(object, range)| (object, object.rounded(&range, AROUND_BYTES))).collect();
    if wanted.len() < 2 {
        return Ok(());
    }
    let cache = Process::current()?.block_cache()?;
    wanted.sort_by_key(|(object, blocks)| (object.id.0, blocks.start, blocks.end));
    wanted.dedup_by_key(|(object, blocks)| (object.id, blocks.clone()));
    wanted.retain(|(object, blocks)| {
        (cache.get(object.id, blocks).len() as u64) < blocks.end - blocks.start
    });
    let fetches =
        stream::iter(wanted).map(|(object, blocks)| object.fetch_into_cache(cache, blocks));
    wait(fetches.buffer_unordered(NUM_PREFETCHES).try_for_each(|_| async { Ok(()) }))
}

/// Copies the bytes that two parts of one object have in common. Each part comes with its offset in
/// the object.
fn copy_overlap((from_at, from): (u64, &[u8]), (to_at, to): (u64, &mut [u8])) {
    let (from, to) = match from_at.checked_sub(to_at) {
        Some(gap) => (from, &mut to[gap as usize..]),
        None => (&from[(to_at - from_at) as usize..], to),
    };
    let count = from.len().min(to.len());
    to[..count].copy_from_slice(&from[..count]);
}
