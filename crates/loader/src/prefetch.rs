//! Builds batches ahead on threads, and hands them out in the order in which they were asked for.
//!
//! A caller that would have to wait builds a batch itself, so no core idles and a loader without
//! threads needs no other path. Threads are never joined: dropping the queue cannot block. The
//! measures of a step's samples are worked out ahead in the same way.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use trainio_core::Result;
use trainio_datasets::{Batch, Dataset};

use crate::{Samples, fork};

/// Large batches, such as those with attention masks, are built less far ahead.
const MAX_BYTES_AHEAD: usize = 256 << 20;

/// What can be built ahead from the samples of a dataset.
pub(crate) trait Product: Sized + Send + 'static {
    fn build(dataset: &dyn Dataset, samples: &[Option<u64>]) -> Result<Self>;
    fn num_bytes(&self) -> usize;
}

impl Product for Batch {
    fn build(dataset: &dyn Dataset, samples: &[Option<u64>]) -> Result<Self> {
        dataset.batch(samples)
    }

    fn num_bytes(&self) -> usize {
        Batch::num_bytes(self)
    }
}

pub(crate) struct Prefetcher<T> {
    shared: Arc<Shared<T>>,
    process_id: u32,
    has_threads: bool,
}

struct Shared<T> {
    dataset: Arc<dyn Dataset>,
    queue: Mutex<Queue<T>>,
    has_work: Condvar,
    has_batch: Condvar,
}

type Built<T> = thread::Result<(Samples, Result<T>)>;

struct Queue<T> {
    /// Requests that nobody has started. They follow those in `started`.
    waiting: VecDeque<Samples>,
    /// `None` while the batch is being built.
    started: VecDeque<Option<Built<T>>>,
    num_taken: u64,
    /// The size of the largest batch so far.
    batch_bytes: Option<usize>,
    is_closed: bool,
}

impl<T> Queue<T> {
    fn can_start(&self) -> bool {
        let max_started = self.batch_bytes.map_or(0, |bytes| MAX_BYTES_AHEAD / bytes.max(1));
        !self.waiting.is_empty() && self.started.len() < max_started.max(2)
    }

    fn start(&mut self) -> Option<(u64, Samples)> {
        let samples = self.can_start().then(|| self.waiting.pop_front())??;
        let ticket = self.num_taken + self.started.len() as u64;
        self.started.push_back(None);
        Some((ticket, samples))
    }
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, Queue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Product> Shared<T> {
    /// Builds a batch, and returns whether it is the oldest, which the caller may be waiting for.
    fn build(&self, ticket: u64, samples: Samples) -> bool {
        // A panic goes to the caller that takes this batch, which would otherwise wait forever.
        let batch = catch_unwind(AssertUnwindSafe(|| T::build(&*self.dataset, &samples)));
        let mut queue = self.lock();
        if let Ok(Ok(batch)) = &batch {
            queue.batch_bytes = queue.batch_bytes.max(Some(batch.num_bytes()));
        }
        let slot = (ticket - queue.num_taken) as usize;
        queue.started[slot] = Some(batch.map(|batch| (samples, batch)));
        slot == 0
    }

    fn work(&self) {
        loop {
            let is_idle = |queue: &mut Queue<T>| !queue.is_closed && !queue.can_start();
            let queue = self.has_work.wait_while(self.lock(), is_idle);
            let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
            let Some((ticket, samples)) = queue.start() else { return };
            drop(queue);
            if fork::excluded(|| self.build(ticket, samples)) {
                self.has_batch.notify_one();
            }
        }
    }
}

impl<T: Product> Prefetcher<T> {
    pub(crate) fn start(dataset: Arc<dyn Dataset>, num_threads: usize) -> Self {
        let queue = Mutex::new(Queue {
            waiting: VecDeque::new(),
            started: VecDeque::new(),
            num_taken: 0,
            batch_bytes: None,
            is_closed: false,
        });
        let (has_work, has_batch) = (Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { dataset, queue, has_work, has_batch });
        for _ in 0..num_threads {
            let shared = Arc::clone(&shared);
            // If a thread cannot be spawned, the caller does its share.
            let _ =
                thread::Builder::new().name("trainio-loader".into()).spawn(move || shared.work());
        }
        Self { shared, process_id: process::id(), has_threads: num_threads > 0 }
    }

    pub(crate) fn request(&self, batches: Vec<Samples>) {
        self.shared.lock().waiting.extend(batches);
        // Waking costs a system call even if nobody waits.
        if self.has_threads {
            self.shared.has_work.notify_all();
        }
    }

    /// The oldest requested batch, or `None` if the timeout `patience` expires first.
    pub(crate) fn take(&self, patience: Duration) -> Option<(Samples, Result<T>)> {
        let mut began = None;
        let mut queue = self.shared.lock();
        loop {
            let was_full = !queue.waiting.is_empty() && !queue.can_start();
            if let Some(built) = queue.started.pop_front_if(|slot| slot.is_some()).flatten() {
                queue.num_taken += 1;
                drop(queue);
                if was_full {
                    self.shared.has_work.notify_all();
                }
                return Some(built.unwrap_or_else(|panic| resume_unwind(panic)));
            }
            let left = patience.saturating_sub(began.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                return None;
            }
            if let Some((ticket, samples)) = queue.start() {
                drop(queue);
                self.shared.build(ticket, samples);
                queue = self.shared.lock();
            } else {
                let woken = self.shared.has_batch.wait_timeout(queue, left);
                queue = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

impl<T> Prefetcher<T> {
    /// Whether this is a forked copy, which has no threads and must not be used.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }
}

impl<T> Drop for Prefetcher<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The parent's threads may have been changing the queue, so it is never touched.
            mem::forget(Arc::clone(&self.shared));
            return;
        }
        let mut queue = self.shared.lock();
        queue.is_closed = true;
        queue.waiting.clear();
        self.shared.has_work.notify_all();
    }
}
