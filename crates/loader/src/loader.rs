//! Builds one rank's micro batches ahead. The position counts only those that the caller received.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_datasets::{Batch, Dataset, check_same};

use crate::prefetch::Prefetcher;
use crate::state::Saved;
use crate::window::Window;
use crate::{Cursor, LoaderOptions, Sampler, Samples, State};

const DEFAULT_NUM_WORKERS: usize = 2;
const DEFAULT_PREFETCH: usize = 32;
const MAX_PREFETCH: usize = 1 << 16;
/// The samples of a remote dataset that are fetched ahead before the first is served.
const FIRST_WINDOW: usize = 128;

/// A micro batch, with its sample numbers and its position in the run.
#[derive(Debug)]
pub struct MicroBatch {
    /// The arrays.
    pub batch: Batch,
    /// The number of each sample in it.
    pub samples: Samples,
    /// Its step, and its position in that step.
    pub cursor: Cursor,
}

/// The result of asking for a batch.
#[derive(Debug)]
pub enum Next {
    /// The batch, which now counts as consumed.
    Ready(MicroBatch),
    /// It is not built yet. Ask again.
    Pending,
    /// The pass is over.
    End,
}

/// The batches in flight, from the loader's cursor up to `cursor`.
struct Ahead {
    prefetcher: Prefetcher,
    cursor: Cursor,
    /// How many of these batches the prefetcher has been asked to build.
    num_batches: usize,
    /// For a remote dataset, every batch in flight. The prefetcher builds only the oldest of them.
    window: Option<Window>,
}

/// Serves a dataset to one data-parallel rank. Threads start with the first batch.
pub struct Loader {
    /// The dataset as it was given, so that restoring one state does not affect the next restore.
    original: Arc<dyn Dataset>,
    dataset: Arc<dyn Dataset>,
    options: LoaderOptions,
    sampler: Sampler,
    dp_rank: u64,
    num_workers: usize,
    prefetch: usize,
    cursor: Cursor,
    end_of_pass: u64,
    ahead: Option<Ahead>,
}

impl Loader {
    /// A loader at the start of the run.
    pub fn new(dataset: Arc<dyn Dataset>, options: &LoaderOptions) -> Result<Self> {
        let sampler = Sampler::new(&*dataset, options)?;
        let (dp_rank, dp_size) = (options.dp_rank.unwrap_or(0), sampler.dp_size());
        if dp_rank >= dp_size {
            let message = format!("`dp_rank` is {dp_rank}, but must be below `dp_size` {dp_size}");
            return Err(Error::usage(message));
        }
        let prefetch = options.prefetch.unwrap_or(DEFAULT_PREFETCH).min(MAX_PREFETCH);
        let num_cores = trainio_core::parallel::num_workers(None)?;
        let num_workers = options.num_workers.unwrap_or(DEFAULT_NUM_WORKERS);
        let num_workers = num_workers.min(num_cores).min(prefetch);
        Ok(Self {
            original: dataset.clone(),
            dataset,
            options: options.clone(),
            sampler,
            dp_rank,
            num_workers,
            prefetch: if num_workers == 0 { 1 } else { prefetch },
            cursor: Cursor::default(),
            end_of_pass: 0,
            ahead: None,
        })
    }

    /// The sampler that assigns samples to ranks.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The position of the next micro batch.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Where a pass would begin: evaluation starts over, and training continues.
    fn start_of_pass(&self) -> Cursor {
        if self.sampler.is_evaluation() { Cursor::default() } else { self.cursor }
    }

    /// The number of micro batches in a pass that begins now.
    pub fn len_of_pass(&self) -> Result<u64> {
        let Cursor { consumed, micro_batch } = self.start_of_pass();
        self.sampler.check_position(consumed)?;
        let num_samples = self.sampler.end_of_pass(consumed) - consumed;
        Ok(num_samples / self.sampler.round_size() - micro_batch)
    }

    /// Begins a pass, which lasts to the end of the stream or of the epoch.
    pub fn begin_pass(&mut self) -> Result<()> {
        let start = self.start_of_pass();
        self.sampler.check_position(start.consumed)?;
        self.move_to(start);
        Ok(())
    }

    /// Begins a pass and gives its batches. An error ends it.
    pub fn pass(&mut self) -> Result<impl Iterator<Item = Result<Batch>> + '_> {
        self.begin_pass()?;
        let mut has_failed = false;
        Ok(std::iter::from_fn(move || {
            while !has_failed {
                match self.next(Duration::from_secs(60)).inspect_err(|_| has_failed = true) {
                    Ok(Next::Ready(ready)) => return Some(Ok(ready.batch)),
                    Ok(Next::Pending) => {}
                    Ok(Next::End) => break,
                    Err(error) => return Some(Err(error)),
                }
            }
            None
        }))
    }

    /// The next micro batch of the pass, if it is ready within the timeout `patience`. With a zero
    /// timeout this does not wait, build or fetch, so it can stay pending until a call with a
    /// longer one. An error leaves the position unchanged, so the next call retries.
    pub fn next(&mut self, patience: Duration) -> Result<Next> {
        if self.cursor.consumed >= self.end_of_pass {
            return Ok(Next::End);
        }
        // `ahead` is put back only on success, so an error or a panic discards prefetched batches.
        let running = self.ahead.take().filter(|ahead| !ahead.prefetcher.is_inherited());
        let mut ahead = running.unwrap_or_else(|| Ahead {
            prefetcher: Prefetcher::start(self.dataset.clone(), self.num_workers),
            cursor: self.cursor,
            num_batches: 0,
            window: self.dataset.traits().is_remote.then(|| Window::new(FIRST_WINDOW)),
        });
        let mut max_batches = self.prefetch;
        if let Some(window) = &mut ahead.window {
            let is_unfilled = window.has_room() && self.sampler.has_step(ahead.cursor.consumed);
            if is_unfilled && patience.is_zero() {
                self.ahead = Some(ahead);
                return Ok(Next::Pending);
            }
            while window.has_room()
                && let Some(samples) = self.take_samples(&mut ahead.cursor)
            {
                window.push(&*self.dataset, samples);
            }
            max_batches = max_batches.min(window.num_batches());
        }
        // Asking for many at once wakes the threads once for all of them.
        if ahead.num_batches <= max_batches / 2 {
            self.request_more(&mut ahead);
        }
        let Some((samples, batch)) = ahead.prefetcher.take(patience) else {
            self.ahead = Some(ahead);
            return Ok(Next::Pending);
        };
        let ready = MicroBatch { batch: batch?, samples, cursor: self.cursor };
        ahead.num_batches -= 1;
        if let Some(window) = &mut ahead.window {
            window.pop();
        }
        self.cursor = self.sampler.after(self.cursor);
        self.ahead = self.sampler.has_step(self.cursor.consumed).then_some(ahead);
        Ok(Next::Ready(ready))
    }

    fn request_more(&mut self, ahead: &mut Ahead) {
        let mut requests = Vec::new();
        while ahead.num_batches < self.prefetch {
            let samples = match &ahead.window {
                Some(window) => window.samples(ahead.num_batches).cloned(),
                None => self.take_samples(&mut ahead.cursor),
            };
            let Some(samples) = samples else { break };
            requests.push(samples);
            ahead.num_batches += 1;
        }
        if !requests.is_empty() {
            ahead.prefetcher.request(requests);
        }
    }

    /// Returns the micro batch at `cursor` and advances it, or `None` at the end of the stream.
    fn take_samples(&mut self, cursor: &mut Cursor) -> Option<Samples> {
        self.sampler.has_step(cursor.consumed).then(|| {
            let samples = self.sampler.samples(*cursor, self.dp_rank);
            *cursor = self.sampler.after(*cursor);
            samples
        })
    }

    /// Goes to the step that starts after `consumed` samples, and begins a pass there.
    pub fn seek(&mut self, consumed: u64) -> Result<()> {
        if self.sampler.is_evaluation() && consumed != 0 {
            return Err(Error::usage("an evaluation always starts at sample 0")
                .with_hint("set `evaluation` to false to read this dataset as training data"));
        }
        self.sampler.check_position(consumed)?;
        self.move_to(Cursor { consumed, micro_batch: 0 });
        Ok(())
    }

    fn move_to(&mut self, cursor: Cursor) {
        if cursor != self.cursor {
            self.ahead = None;
        }
        self.cursor = cursor;
        self.end_of_pass = self.sampler.end_of_pass(cursor.consumed);
    }

    /// Stops the threads and frees what they have built. The next batch starts them again.
    pub fn stop_threads(&mut self) {
        self.ahead = None;
    }

    /// The position after the last global batch that was fully consumed.
    pub fn state(&self) -> State {
        State::new(self.start_of_pass().consumed, self.dataset.identity(), self.sampler.identity())
    }

    /// Resumes from a saved state. A state of another stream is refused, and changes nothing.
    pub fn restore(&mut self, saved: &Value) -> Result<()> {
        let (dataset, sampler, consumed) = match Saved::read(saved)? {
            Saved::Ours(state) => {
                let dataset = self.original.resumed(&state.dataset, state.consumed_samples)?;
                let dataset = dataset.unwrap_or_else(|| self.original.clone());
                let sampler = self.sampler_for(&state)?;
                check_same(&state.sampler, &sampler.identity())?;
                state.check_intact()?;
                (dataset, sampler, state.consumed_samples)
            }
            Saved::Count(consumed) if self.original.traits().has_megatron_order => {
                (self.original.clone(), self.sampler.clone(), consumed)
            }
            Saved::Count(_) => {
                return Err(Error::bad_input(
                    "cannot resume: a state with only `consumed_samples` is NeMo's, and counts in \
                     Megatron's order, which this dataset does not have",
                )
                .with_hint(
                    "build the datasets with order=\"megatron\" and the old run's `num_samples`; \
                     `seek` sets a position without any check",
                ));
            }
        };
        let before = std::mem::replace(&mut self.sampler, sampler);
        self.seek(consumed).inspect_err(|_| self.sampler = before)?;
        self.dataset = dataset;
        self.stop_threads();
        Ok(())
    }

    /// The sampler for resuming from `state`. Unless `evaluation` was given, a validation file that
    /// was being read as training data continues that way.
    fn sampler_for(&self, state: &State) -> Result<Sampler> {
        if !(self.original.traits().is_one_epoch && self.original.traits().is_for_evaluation) {
            return Ok(self.sampler.clone());
        }
        let was_training = state.sampler.get("sampler").is_some_and(|kind| kind != "evaluation");
        let evaluation = self.options.evaluation.or(was_training.then_some(false));
        Sampler::new(&*self.original, &LoaderOptions { evaluation, ..self.options.clone() })
    }
}
