//! Detects sequential reads, and fetches ahead of them.
//!
//! An [`OpenFile`](crate::OpenFile) has no cursor, so streams of sequential reads are told apart by
//! their offsets. This also works for several threads that read one range in turn. The longer a
//! stream has run, the further ahead it is fetched, so reading only a header costs nothing extra.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::Shared;
use trainio_core::Result;

use super::task::Task;
use crate::Fingerprint;

/// What all streams of a process may hold together.
const MAX_BYTES: u64 = 256 << 20;
const MAX_STREAMS: usize = 256;
/// A run of reads counts as a stream from this length on.
const MIN_RUN_BYTES: u64 = 256 << 10;
const MAX_AHEAD_BYTES: u64 = 32 << 20;
const MAX_CHUNK_BYTES: u64 = 4 << 20;
/// This much is kept behind the latest read, because threads that share a stream do not read in
/// order.
const KEPT_BEHIND_BYTES: u64 = 4 << 20;
/// A read this far back still continues a stream, because a buffered reader reads past a header,
/// and the next read starts where the header ends.
const STEP_BACK_BYTES: u64 = 16 << 10;
const IDLE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Chunk {
    pub range: Range<u64>,
    pub bytes: Shared<Task<Result<Bytes>>>,
}

struct Stream {
    object: Fingerprint,
    /// What has been read so far.
    run: Range<u64>,
    /// The chunks that are fetched ahead, in order and without gaps.
    chunks: VecDeque<Chunk>,
    last_read: Instant,
}

impl Stream {
    fn held(&self) -> Option<Range<u64>> {
        Some(self.chunks.front()?.range.start..self.chunks.back()?.range.end)
    }

    fn num_held_bytes(&self) -> u64 {
        self.held().map_or(0, |held| held.end - held.start)
    }

    fn reaches(&self, offset: u64) -> bool {
        let just_read =
            self.run.end.saturating_sub(STEP_BACK_BYTES).max(self.run.start)..self.run.end;
        let Range { start, end } = self.held().unwrap_or(just_read);
        (start..=end).contains(&offset)
    }
}

/// The streams of a process, least recently read first.
#[derive(Default)]
pub(super) struct Streams(VecDeque<Stream>);

impl Streams {
    /// The chunks that cover `range`, or none if the read is not part of a stream. `fetch` starts
    /// the download of one chunk.
    pub(super) fn read(
        &mut self,
        object: Fingerprint,
        object_bytes: u64,
        range: &Range<u64>,
        known_end: Option<u64>,
        fetch: impl Fn(Range<u64>) -> Task<Result<Bytes>>,
    ) -> Vec<Chunk> {
        self.0.retain(|stream| stream.last_read.elapsed() < IDLE);
        let mut stream = self.take(object, range.start);
        let num_busy = self.0.iter().filter(|stream| !stream.chunks.is_empty()).count() as u64;
        let share = (MAX_BYTES / 2 / (num_busy + 1)).min(MAX_AHEAD_BYTES);
        let (ahead, end) = match known_end {
            Some(end) => (end - range.start, end),
            None if stream.run.end - stream.run.start < MIN_RUN_BYTES => (0, object_bytes),
            None => (4 * (stream.run.end - stream.run.start), object_bytes),
        };
        let ahead = if ahead < MIN_RUN_BYTES { 0 } else { ahead.min(share) };

        let chunk_bytes = (ahead / 4).clamp(MIN_RUN_BYTES, MAX_CHUNK_BYTES);
        let mut start = stream.chunks.back().map_or(range.start, |last| last.range.end);
        while (ahead > 0 || !stream.chunks.is_empty()) && start < end.min(range.end + ahead) {
            let range = start..end.min(start + chunk_bytes);
            start = range.end;
            let bytes = fetch(range.clone()).shared();
            stream.chunks.push_back(Chunk { range, bytes });
        }
        let overlaps = |it: &&Chunk| it.range.start < range.end && range.start < it.range.end;
        let needed = stream.chunks.iter().filter(overlaps).cloned().collect();

        stream.run.end = stream.run.end.max(range.end);
        let is_over = range.end == end && start == end;
        stream.chunks.retain(|it| !is_over && it.range.end + KEPT_BEHIND_BYTES > range.start);
        self.put(stream);
        needed
    }

    /// Drops what was fetched for `object`, so that a failure is not remembered.
    pub(super) fn forget(&mut self, object: Fingerprint) {
        self.0.retain(|stream| stream.object != object);
    }

    fn take(&mut self, object: Fingerprint, offset: u64) -> Stream {
        let reaches = |it: &Stream| it.object == object && it.reaches(offset);
        let found = self.0.iter().rposition(reaches).and_then(|place| self.0.remove(place));
        let (run, chunks) =
            found.map_or((offset..offset, VecDeque::new()), |it| (it.run, it.chunks));
        Stream { object, run, chunks, last_read: Instant::now() }
    }

    fn put(&mut self, stream: Stream) {
        self.0.push_back(stream);
        let mut total: u64 = self.0.iter().map(Stream::num_held_bytes).sum();
        while total > MAX_BYTES || self.0.len() > MAX_STREAMS {
            total -= self.0.pop_front().map_or(total, |stream| stream.num_held_bytes());
        }
    }
}
