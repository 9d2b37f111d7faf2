//! Prefetched ranges of objects, which are being downloaded or are in memory.
//!
//! A range is listed for as long as somebody holds it, and every read looks here first. So
//! prefetched data does not depend on room in the disk cache. A range whose request fails is
//! unlisted at once, so only those who already hold it see the error.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::Shared;
use trainio_core::Result;

use super::request_limit::RequestLimit;
use super::task::{Task, lock};
use crate::Fingerprint;

/// How many of the ranges that start before a read are searched for one that covers it.
const NUM_SEARCHED: usize = 64;

/// The object, the start and end of the range, and a serial number.
type Key = (u128, u64, u64, u64);

/// One range. Dropping it stops its request or frees its bytes.
pub(crate) struct HeldRange {
    owner: &'static HeldRanges,
    key: Key,
    bytes: Shared<Task<Result<Bytes>>>,
}

impl HeldRange {
    pub(super) fn range(&self) -> Range<u64> {
        self.key.1..self.key.2
    }

    /// The bytes of `part`, which must lie within the range.
    pub(super) async fn bytes(&self, part: Range<u64>) -> Result<Bytes> {
        let (bytes, start) = (self.bytes.clone().await?, self.key.1);
        Ok(bytes.slice((part.start - start) as usize..(part.end - start) as usize))
    }
}

impl Drop for HeldRange {
    fn drop(&mut self) {
        self.owner.unlist(&self.key);
    }
}

/// The prefetched ranges of one process, and its limit on concurrent requests for them.
pub(super) struct HeldRanges {
    list: Mutex<List>,
    pub request_limit: RequestLimit,
}

#[derive(Default)]
struct List {
    ranges: BTreeMap<Key, Weak<HeldRange>>,
    num_made: u64,
}

impl List {
    fn covering(&self, object: Fingerprint, range: &Range<u64>) -> Option<Arc<HeldRange>> {
        let id = object.0;
        let before = self.ranges.range((id, 0, 0, 0)..(id, range.start + 1, 0, 0)).rev();
        let mut covering = before.take(NUM_SEARCHED).filter(|(key, _)| key.2 >= range.end);
        covering.find_map(|(_, held)| held.upgrade())
    }
}

impl HeldRanges {
    pub(super) fn new() -> Self {
        Self { list: Mutex::default(), request_limit: RequestLimit::new() }
    }

    /// A held range that covers `range`.
    pub(super) fn find(&self, object: Fingerprint, range: &Range<u64>) -> Option<Arc<HeldRange>> {
        lock(&self.list).covering(object, range)
    }

    /// A held range that covers `range`. If there is none, `start` requests `blocks`, which must
    /// cover `range`. Its task must [`unlist`](Self::unlist) the given key if the request fails.
    pub(super) fn hold(
        &'static self,
        object: Fingerprint,
        range: &Range<u64>,
        blocks: Range<u64>,
        start: impl FnOnce(Key, Range<u64>) -> Task<Result<Bytes>>,
    ) -> Arc<HeldRange> {
        let mut list = lock(&self.list);
        if let Some(held) = list.covering(object, range) {
            return held;
        }
        list.num_made += 1;
        let key = (object.0, blocks.start, blocks.end, list.num_made);
        let held = Arc::new(HeldRange { owner: self, key, bytes: start(key, blocks).shared() });
        list.ranges.insert(key, Arc::downgrade(&held));
        held
    }

    pub(super) fn unlist(&self, key: &Key) {
        lock(&self.list).ranges.remove(key);
    }
}
