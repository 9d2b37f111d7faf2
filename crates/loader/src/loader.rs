//! One rank's micro batches, built ahead, with a position that counts only what was handed over.

use std::time::Duration;

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::prefetch::Prefetcher;
use crate::state::{Saved, check_same};
use crate::{Cursor, Options, Sampler, Samples, Source, State};

const DEFAULT_NUM_WORKERS: usize = 2;
const DEFAULT_PREFETCH: usize = 32;
const MAX_PREFETCH: usize = 1 << 16;

/// A batch, with what it holds and where it stands in the run.
#[derive(Debug)]
pub struct MicroBatch<B> {
    /// The arrays.
    pub batch: B,
    /// The number of each sample in it.
    pub samples: Samples,
    /// Its step, and its place in that step.
    pub cursor: Cursor,
}

/// What came of asking for a batch.
#[derive(Debug)]
pub enum Next<B> {
    /// The batch, which now counts as handed over.
    Ready(MicroBatch<B>),
    /// It is not built yet. Ask again.
    Pending,
    /// The pass is over.
    End,
}

/// The batches in flight, from the loader's cursor up to `cursor`.
struct Ahead<S: Source> {
    prefetcher: Prefetcher<S>,
    cursor: Cursor,
    num_batches: usize,
}

/// Serves a source to one data-parallel rank. Threads start with the first batch.
pub struct Loader<S: Source> {
    /// As it was given, so that restoring one state leaves no trace for the next.
    original: S,
    source: S,
    options: Options,
    sampler: Sampler,
    dp_rank: u64,
    num_workers: usize,
    prefetch: usize,
    cursor: Cursor,
    end_of_pass: u64,
    ahead: Option<Ahead<S>>,
}

impl<S: Source> Loader<S> {
    /// A loader at the start of the run.
    pub fn new(source: S, options: &Options) -> Result<Self> {
        let sampler = Sampler::new(&source, options)?;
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
            original: source.clone(),
            source,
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

    /// How samples are dealt.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The place of the next micro batch.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Where a pass would begin: an evaluation starts over, and training goes on.
    fn start_of_pass(&self) -> Cursor {
        if self.sampler.is_evaluation() { Cursor::default() } else { self.cursor }
    }

    /// The micro batches in a pass begun now.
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
    pub fn pass(&mut self) -> Result<impl Iterator<Item = Result<S::Batch>> + '_> {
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

    /// The next micro batch of the pass, if it comes within `patience`. With none, this neither
    /// waits nor builds. After an error the position is unchanged, so asking again tries again.
    pub fn next(&mut self, patience: Duration) -> Result<Next<S::Batch>> {
        if self.cursor.consumed >= self.end_of_pass {
            return Ok(Next::End);
        }
        // Out of `self` until all is well, so that an error or a panic discards what is ahead.
        let running = self.ahead.take().filter(|ahead| !ahead.prefetcher.is_inherited());
        let mut ahead = running.unwrap_or_else(|| Ahead {
            prefetcher: Prefetcher::start(self.source.clone(), self.num_workers),
            cursor: self.cursor,
            num_batches: 0,
        });
        // Asking for many at once wakes the threads once for all of them.
        if ahead.num_batches <= self.prefetch / 2 {
            self.request_more(&mut ahead);
        }
        let Some((samples, batch)) = ahead.prefetcher.take(patience) else {
            self.ahead = Some(ahead);
            return Ok(Next::Pending);
        };
        let ready = MicroBatch { batch: batch?, samples, cursor: self.cursor };
        ahead.num_batches -= 1;
        self.cursor = self.sampler.after(self.cursor);
        self.ahead = self.sampler.has_step(self.cursor.consumed).then_some(ahead);
        Ok(Next::Ready(ready))
    }

    fn request_more(&mut self, ahead: &mut Ahead<S>) {
        let mut requests = Vec::new();
        while ahead.num_batches < self.prefetch && self.sampler.has_step(ahead.cursor.consumed) {
            requests.push(self.sampler.samples(ahead.cursor, self.dp_rank));
            ahead.cursor = self.sampler.after(ahead.cursor);
            ahead.num_batches += 1;
        }
        if !requests.is_empty() {
            ahead.prefetcher.request(requests);
        }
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
    pub fn rest(&mut self) {
        self.ahead = None;
    }

    /// The position after the last global batch that was handed over whole.
    pub fn state(&self) -> State {
        State::new(self.start_of_pass().consumed, self.source.identity(), self.sampler.identity())
    }

    /// Goes on from a saved state. One that belongs to another stream is refused, and changes
    /// nothing.
    pub fn restore(&mut self, saved: &Value) -> Result<()> {
        let (source, sampler, consumed) = match Saved::read(saved)? {
            Saved::Ours(state) => {
                let source = self.original.resumed(&state.dataset, state.consumed_samples)?;
                let sampler = self.sampler_for(&state)?;
                check_same(&state.sampler, &sampler.identity())?;
                state.check_intact()?;
                (source, sampler, state.consumed_samples)
            }
            Saved::Count(consumed) if self.original.has_megatron_order() => {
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
        self.source = source;
        self.rest();
        Ok(())
    }

    /// The sampler with which to go on from `state`. Unless `evaluation` was given, a validation
    /// file that was being read in epochs goes on in epochs.
    fn sampler_for(&self, state: &State) -> Result<Sampler> {
        if !(self.original.is_one_epoch() && self.original.is_for_evaluation()) {
            return Ok(self.sampler.clone());
        }
        let was_training = state.sampler.get("sampler").is_some_and(|kind| kind != "evaluation");
        let evaluation = self.options.evaluation.or(was_training.then_some(false));
        Sampler::new(&self.original, &Options { evaluation, ..self.options.clone() })
    }
}
