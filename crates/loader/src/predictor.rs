//! Prefetching for a caller that has its own sampler, such as a worker of torch's `DataLoader`.
//!
//! Such a caller does not say what it will read. But a sampler that goes in order, as Megatron's
//! does, advances each worker's batch by the same stride every time, on any number of ranks and
//! workers. Once that stride repeats, the batches that would follow are fetched.

use std::process;
use std::sync::Mutex;

use trainio_datasets::Dataset;

use crate::Samples;
use crate::window::Window;

/// Watches which batches are read from a dataset, and fetches those that are likely to come next.
pub struct Predictor {
    /// `None` for a local dataset. The lock is only ever tried, so a process that was forked while
    /// it was held skips prediction instead of deadlocking.
    history: Option<Mutex<History>>,
}

struct History {
    process_id: u32,
    /// How far the latest batch was from the one before it.
    stride: Option<u64>,
    /// The latest batch, then the predicted ones.
    window: Window,
}

impl History {
    fn new(stride: Option<u64>) -> Self {
        Self { process_id: process::id(), stride, window: Window::new(0) }
    }
}

impl Predictor {
    /// A predictor for `dataset`, which every later call must be given.
    pub fn new(dataset: &dyn Dataset) -> Self {
        Self { history: dataset.traits().is_remote.then(|| Mutex::new(History::new(None))) }
    }

    /// Whether there is anything to fetch, which there is not for a local dataset.
    pub fn is_active(&self) -> bool {
        self.history.is_some()
    }

    /// Announces that `samples` are read next, together or one by one, and starts to fetch them
    /// without waiting.
    pub fn announce(&self, dataset: &dyn Dataset, samples: &[Option<u64>]) {
        let Some(Ok(mut history)) = self.history.as_ref().map(Mutex::try_lock) else { return };
        if history.process_id != process::id() {
            *history = History::new(None);
        }
        let latest = history.window.samples(0);
        if matches!((latest, samples), (Some(latest), [sample]) if latest.contains(sample)) {
            return;
        }
        let stride = latest.and_then(|latest| stride_between(latest, samples));
        let Some(stride) = stride.filter(|_| stride == history.stride) else {
            // Drop the old window last, so that bytes that both need are not fetched again.
            let mut new = History::new(stride);
            new.window.push(dataset, samples.to_vec());
            *history = new;
            return;
        };
        let window = &mut history.window;
        if window.num_batches() == 1 {
            window.push(dataset, samples.to_vec());
        }
        window.pop();
        while window.has_room()
            && let Some(last) = window.samples(window.num_batches() - 1)
            && let Some(next) = moved(last, stride, dataset.num_samples())
        {
            window.push(dataset, next);
        }
    }
}

/// The positive distance by which every sample has advanced, if it is the same for all.
fn stride_between(before: &[Option<u64>], after: &[Option<u64>]) -> Option<u64> {
    let stride = (*after.first()?)?.checked_sub((*before.first()?)?).filter(|&it| it > 0)?;
    (moved(before, stride, u64::MAX)? == after).then_some(stride)
}

/// `samples` advanced by `stride`, if all of them stay below `end`.
fn moved(samples: &[Option<u64>], stride: u64, end: u64) -> Option<Samples> {
    let moved = |sample: &Option<u64>| (*sample)?.checked_add(stride).filter(|&it| it < end);
    samples.iter().map(|sample| moved(sample).map(Some)).collect()
}
