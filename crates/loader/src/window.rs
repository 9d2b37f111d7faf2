//! The coming batches of a remote dataset, whose bytes are being fetched.
//!
//! How far to fetch ahead depends on the store's latency, not on how many batches are built ahead.
//! So a window is limited in samples and bytes. It grows with each batch that is served, so a
//! reader that stops early wastes little.

use std::collections::VecDeque;

use trainio_datasets::Dataset;
use trainio_store::Prefetch;

use crate::Samples;

const MAX_SAMPLES: usize = 1024;
const MAX_BYTES: u64 = 128 << 20;

pub(crate) struct Window {
    batches: VecDeque<(Samples, Prefetch)>,
    num_samples: usize,
    num_bytes: u64,
    max_samples: usize,
}

impl Window {
    /// An empty window, whose limit starts at `max_samples`.
    pub(crate) fn new(max_samples: usize) -> Self {
        Self { batches: VecDeque::new(), num_samples: 0, num_bytes: 0, max_samples }
    }

    pub(crate) fn num_batches(&self) -> usize {
        self.batches.len()
    }

    /// The samples of a batch, counted from the oldest.
    pub(crate) fn samples(&self, number: usize) -> Option<&Samples> {
        self.batches.get(number).map(|(samples, _)| samples)
    }

    /// Whether another batch fits. The sample limit always allows two, however large they are.
    pub(crate) fn has_room(&self) -> bool {
        (self.num_samples < self.max_samples || self.batches.len() < 2)
            && self.num_bytes < MAX_BYTES
    }

    /// Starts to fetch a batch.
    pub(crate) fn push(&mut self, dataset: &dyn Dataset, samples: Samples) {
        let prefetch = dataset.prefetch(&dataset.traits().with_padding(&samples));
        self.num_samples += samples.len();
        self.num_bytes += prefetch.num_bytes();
        self.batches.push_back((samples, prefetch));
    }

    /// Frees the oldest batch, which has been served.
    pub(crate) fn pop(&mut self) {
        if let Some((samples, prefetch)) = self.batches.pop_front() {
            self.num_samples -= samples.len();
            self.num_bytes -= prefetch.num_bytes();
            self.max_samples = MAX_SAMPLES.min(self.max_samples + 2 * samples.len());
        }
    }
}
