//! Fetching in the background exactly what a reader says it will read.
//!
//! A [`Prefetch`] changes only how long reads take, never what they return. Its requests run
//! asynchronously on the network threads, so their number depends neither on the cores nor on the
//! reader's threads.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::Shared;
use trainio_core::Result;

use super::Object;
use super::cache::BLOCK_BYTES;
use super::held_ranges::HeldRange;
use super::process::{Process, wait};
use super::task::{Task, lock};
use crate::OpenFile;

/// Ranges that are no further apart than this are fetched in one request.
const MAX_GAP_BYTES: u64 = 2 << 10;
/// A longer range is left to the read itself, which fetches it in pieces.
const MAX_RANGE_BYTES: u64 = 16 << 20;

/// Ranges of objects, which are fetched in the background and stay in memory until this is dropped.
///
/// Any read of an [`OpenFile`] within one of the ranges is served from memory. Local files are
/// ignored.
#[derive(Default)]
pub struct Prefetch {
    process: Option<&'static Process>,
    ranges: Vec<Arc<HeldRange>>,
    plans: Vec<FollowUp>,
    num_bytes: u64,
}

struct FollowUp {
    done: Shared<Task<Result<()>>>,
    _fetcher: Fetcher,
}

/// Fetches ranges of one object for [`Prefetch::follow`].
#[derive(Clone)]
pub struct Fetcher {
    process: &'static Process,
    object: Arc<Object>,
    ranges: Arc<Mutex<Vec<Arc<HeldRange>>>>,
}

impl Prefetch {
    /// Starts to fetch `reads`. A range outside its file is ignored here, and fails when it is
    /// read.
    pub fn of<'a>(reads: impl IntoIterator<Item = (&'a OpenFile, Range<u64>)>) -> Result<Self> {
        let reads = reads.into_iter().filter_map(|(source, range)| {
            Some((source.ranged_object().filter(|it| is_fetched(it, &range))?, range))
        });
        let (mut reads, mut prefetch) = (Vec::from_iter(reads), Self::default());
        if reads.is_empty() {
            return Ok(prefetch);
        }
        reads.sort_by_key(|(object, range)| (object.id.0, range.start));
        reads.dedup_by(|(next_object, next), (object, range)| {
            let joins = object.id == next_object.id
                && next.start <= range.end + MAX_GAP_BYTES
                && next.end - range.start <= MAX_RANGE_BYTES;
            if joins {
                range.end = range.end.max(next.end);
            }
            joins
        });
        let process = *prefetch.process.insert(Process::current()?);
        for (object, range) in reads {
            let held = hold(process, object, &range);
            prefetch.num_bytes += held.range().end - held.range().start;
            prefetch.ranges.push(held);
        }
        Ok(prefetch)
    }

    /// Runs `plan` in the background, for ranges that are known only once others have arrived, as
    /// when an index must be read first. `plan` must not block, and is expected to fetch about
    /// `num_bytes`.
    pub fn follow<F: Future<Output = Result<()>> + Send + 'static>(
        &mut self,
        source: &OpenFile,
        num_bytes: u64,
        plan: impl FnOnce(Fetcher) -> F,
    ) -> Result<()> {
        let Some(object) = source.ranged_object().cloned() else { return Ok(()) };
        let process = *self.process.insert(Process::current()?);
        let fetcher = Fetcher { process, object, ranges: Arc::default() };
        let done = process.spawn(plan(fetcher.clone())).shared();
        self.plans.push(FollowUp { done, _fetcher: fetcher });
        self.num_bytes += num_bytes;
        Ok(())
    }

    /// About how much memory this holds when all has arrived. Some of it may be shared with others.
    pub fn num_bytes(&self) -> u64 {
        self.num_bytes
    }

    /// Waits until all has arrived, or for the first failure.
    pub fn wait(&self) -> Result<()> {
        if !self.process.is_some_and(Process::is_current) {
            return Ok(());
        }
        wait(async {
            for held in &self.ranges {
                held.bytes(held.range()).await?;
            }
            for plan in &self.plans {
                plan.done.clone().await?;
            }
            Ok(())
        })
    }
}

impl FromIterator<Self> for Prefetch {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for mut part in parts.into_iter().filter(|it| it.process.is_some_and(Process::is_current)) {
            all.process = part.process;
            all.ranges.append(&mut part.ranges);
            all.plans.append(&mut part.plans);
            all.num_bytes += part.num_bytes;
        }
        all
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        // A forked child must not touch its parent's tasks and locks.
        if self.process.is_some_and(|process| !process.is_current()) {
            mem::forget((mem::take(&mut self.ranges), mem::take(&mut self.plans)));
        }
    }
}

impl Fetcher {
    /// Fetches `range`, and keeps it in memory. The result is empty if the range is outside the
    /// object or too long to prefetch.
    pub async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        if !is_fetched(&self.object, &range) {
            return Ok(Bytes::new());
        }
        let held = hold(self.process, &self.object, &range);
        lock(&self.ranges).push(held.clone());
        held.bytes(range).await
    }
}

/// A held range that covers `range`, which is requested now if there is none.
fn hold(process: &'static Process, object: &Arc<Object>, range: &Range<u64>) -> Arc<HeldRange> {
    process.held_ranges.hold(object.id, range, object.rounded(range, BLOCK_BYTES), |key, blocks| {
        let object = object.clone();
        process.spawn(async move {
            let bytes = fetch_blocks(process, &object, blocks).await;
            bytes.inspect_err(|_| process.held_ranges.unlist(&key))
        })
    })
}

async fn fetch_blocks(process: &Process, object: &Object, range: Range<u64>) -> Result<Bytes> {
    let cache = process.block_cache()?;
    let cached = cache.get(object.id, &range);
    if cached.len() as u64 == range.end - range.start {
        return Ok(cached.into());
    }
    drop(cached);
    let permit = process.held_ranges.request_limit.take().await;
    let bytes = object.fetch_noting_overload(range.clone(), || permit.note_overload()).await?;
    permit.note_answer(lock(&process.clients).len());
    drop(permit);
    cache.put(object.id, range.start, &bytes);
    Ok(bytes)
}

fn is_fetched(object: &Object, range: &Range<u64>) -> bool {
    !range.is_empty()
        && range.end <= object.status.num_bytes
        && range.end - range.start <= MAX_RANGE_BYTES
}
