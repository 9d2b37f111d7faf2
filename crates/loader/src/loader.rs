//! Builds one rank's micro batches ahead. The position counts only those that the caller received.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_datasets::{Batch, Counts, Dataset, check_same};

use crate::prefetch::Prefetcher;
use crate::state::Saved;
use crate::survey::{Step, Survey};
use crate::window::Window;
use crate::{Cursor, LoaderOptions, Sampler, Samples, State, balance};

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
    prefetcher: Prefetcher<Batch>,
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
    /// The [position](Sampler::position) at which the current pass ends.
    end_of_pass: u64,
    /// Whether every pass is as long as the first, as [`Self::set_epoch`] arranges.
    has_equal_passes: bool,
    /// The samples before the step of the micro batch that was served last, since any move.
    served_step: Option<u64>,
    is_balanced: bool,
    ahead: Option<Ahead>,
    survey: Option<Survey>,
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
            is_balanced: options.balance && balance::is_useful(&*dataset, &sampler),
            original: dataset.clone(),
            dataset,
            options: options.clone(),
            sampler,
            dp_rank,
            num_workers,
            prefetch: if num_workers == 0 { 1 } else { prefetch },
            cursor: Cursor::default(),
            end_of_pass: 0,
            has_equal_passes: false,
            served_step: None,
            ahead: None,
            survey: None,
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
        let start = self.start_of_pass();
        self.sampler.check_position(start.consumed)?;
        Ok((self.end_of_pass_from(start) - self.sampler.position(start))
            / self.sampler.round_size())
    }

    fn end_of_pass_from(&self, start: Cursor) -> u64 {
        if !self.has_equal_passes || self.sampler.end().is_some() {
            return self.sampler.end_of_pass(start.consumed);
        }
        let position = self.sampler.position(start);
        let end = (position + 1).next_multiple_of(self.sampler.end_of_pass(0));
        self.sampler.schedule().round_up(start.consumed, end)
    }

    /// The number of micro batches in the first pass of the run.
    pub fn len_of_first_pass(&self) -> u64 {
        self.sampler.end_of_pass(0) / self.sampler.round_size()
    }

    /// Whether the current pass has no micro batch left.
    pub fn is_pass_over(&self) -> bool {
        self.sampler.position(self.cursor) >= self.end_of_pass
    }

    /// Makes every pass as long as the first, and moves forward to the start of pass `epoch`.
    ///
    /// This is for a trainer that asks for the length once, and finds its place from a step
    /// number. The stream of samples stays the same. No pass ends inside a step, so lengths can
    /// differ by a step once the global batch size has changed.
    pub fn set_epoch(&mut self, epoch: u64) -> Result<()> {
        self.has_equal_passes = true;
        let start = self.sampler.end_of_pass(0).saturating_mul(epoch);
        let position = self.sampler.position(self.cursor);
        if start <= position || self.sampler.is_evaluation() {
            return Ok(());
        }
        let start = self.sampler.schedule().round_up(self.cursor.consumed, start);
        self.skip((start - position).div_ceil(self.sampler.round_size()))
    }

    /// Goes past `count` micro batches without building them, at most to the end of the stream.
    pub fn skip(&mut self, count: u64) -> Result<()> {
        let Cursor { consumed, .. } = self.cursor;
        let num_samples = count.saturating_mul(self.sampler.round_size());
        let mut position = self.sampler.position(self.cursor).saturating_add(num_samples);
        if self.sampler.end().is_some() {
            position = position.min(self.sampler.end_of_pass(consumed));
        } else {
            self.sampler.check_position(consumed)?;
            self.sampler.check_position(position)?;
        }
        let consumed = self.sampler.schedule().round_down(consumed, position);
        let micro_batch = (position - consumed) / self.sampler.round_size();
        self.move_to(Cursor { consumed, micro_batch });
        Ok(())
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
        if self.is_pass_over() {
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
        // With nothing in flight, there is nothing to do but wait for the deal of this step.
        if self.is_balanced
            && ahead.cursor == self.cursor
            && self.measured(self.cursor.consumed, patience, |_| ())?.is_none()
        {
            self.ahead = Some(ahead);
            return Ok(Next::Pending);
        }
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
        if let Some(survey) = &mut self.survey {
            survey.forget_before(self.cursor.consumed);
        }
        self.served_step = Some(self.cursor.consumed);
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

    /// Returns the micro batch at `cursor` and advances it. That is `None` at the end of the
    /// stream, and in a step that is still to be dealt.
    fn take_samples(&mut self, cursor: &mut Cursor) -> Option<Samples> {
        if !self.sampler.has_step(cursor.consumed) {
            return None;
        }
        let mut samples = None;
        if self.is_balanced {
            let survey = self.survey.as_mut().filter(|it| it.reaches(cursor.consumed))?;
            let step = survey.step(cursor.consumed, Duration::ZERO)?.as_ref().ok()?;
            samples = step.dealt.as_ref().map(|dealt| dealt[cursor.micro_batch as usize].clone());
        }
        let samples = samples.unwrap_or_else(|| self.sampler.samples(*cursor, self.dp_rank));
        *cursor = self.sampler.after(*cursor);
        Some(samples)
    }

    /// A part of the step after `consumed` samples, if that is measured within `patience`.
    fn measured<T>(
        &mut self,
        consumed: u64,
        patience: Duration,
        part: impl FnOnce(&Step) -> T,
    ) -> Result<Option<T>> {
        // The survey is put back only on success, so after an error the step is read again.
        let running = self.survey.take().filter(|survey| survey.reaches(consumed));
        let mut survey = running.unwrap_or_else(|| {
            let (dataset, sampler) = (self.dataset.clone(), self.sampler.clone());
            let dp_rank = self.is_balanced.then_some(self.dp_rank);
            Survey::start(dataset, sampler, consumed, dp_rank, self.num_workers)
        });
        let step = survey.step(consumed, patience).map(|step| step.as_ref().map_err(Error::clone));
        let found = step.transpose()?.map(part);
        self.survey = Some(survey);
        Ok(found)
    }

    /// The samples before the step of the micro batch that was served last. After a move, and
    /// before any batch, that is the next step. It is `None` if there is no such step.
    fn current_step(&self) -> Result<Option<u64>> {
        if self.served_step.is_none() {
            self.sampler.check_position(self.cursor.consumed)?;
        }
        let consumed = self.served_step.unwrap_or(self.cursor.consumed);
        Ok(self.sampler.has_step(consumed).then_some(consumed))
    }

    /// The samples of all ranks in the step of the micro batch that was served last, or before any
    /// in the next step. They are in the order of the stream, without padding.
    pub fn step_samples(&mut self) -> Result<Vec<u64>> {
        let samples = self.current_step()?.map(|consumed| self.sampler.step(consumed));
        Ok(samples.into_iter().flatten().flatten().collect())
    }

    /// The counts of the [samples of the step](Self::step_samples), if they are ready within the
    /// timeout `patience`. From the first call on, the coming steps are counted ahead.
    pub fn step_counts(&mut self, patience: Duration) -> Result<Option<Counts>> {
        let Some(consumed) = self.current_step()? else { return Ok(Some(Counts::default())) };
        let Some(each) = self.dataset.traits().fixed_counts else {
            return self.measured(consumed, patience, |step| step.counts);
        };
        let num_samples = match self.sampler.is_evaluation() {
            true => self.step_samples()?.len() as u64,
            false => self.sampler.schedule().size_at(consumed),
        };
        Ok(Some(each * num_samples))
    }

    /// Goes to the step that starts after `consumed` samples, and begins a pass there.
    pub fn seek(&mut self, consumed: u64) -> Result<()> {
        if self.sampler.is_evaluation() && consumed != 0 {
            return Err(Error::usage("an evaluation always starts at sample 0")
                .with_hint("set `evaluation` to false to read this dataset as training data"));
        }
        self.sampler.check_position(consumed)?;
        self.move_to(Cursor { consumed, micro_batch: 0 });
        self.served_step = None;
        Ok(())
    }

    fn move_to(&mut self, cursor: Cursor) {
        if cursor != self.cursor {
            self.stop_threads();
            self.served_step = None;
        }
        self.cursor = cursor;
        self.end_of_pass = self.end_of_pass_from(cursor);
    }

    /// Stops the threads and frees what they have built. The next batch starts them again.
    pub fn stop_threads(&mut self) {
        (self.ahead, self.survey) = (None, None);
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
