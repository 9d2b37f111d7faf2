//! Work spread over threads, with results in input order.
//!
//! Threads live only as long as the call, so a process that forks later inherits no pool.
//! Results stream out in order and in bounded memory, which rayon's iterators do not offer.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::{Error, Result, interrupt};

/// The most threads that a job starts, however many are requested.
const MAX_WORKERS: usize = 1024;
/// Items in flight per worker: enough to ride out one slow item, few enough to bound memory.
const WINDOW_PER_WORKER: usize = 4;

/// The number of threads to use: as asked, else every core that this process may run on.
pub fn num_workers(requested: Option<usize>) -> Result<usize> {
    match requested {
        Some(0) => Err(Error::usage("`workers` must be at least 1")),
        Some(count) => Ok(count.min(MAX_WORKERS)),
        None => Ok(thread::available_parallelism().map_or(1, NonZeroUsize::get)),
    }
}

/// Applies `work` to each item on `num_workers` threads and gives the results to `sink` in order.
///
/// Each thread makes its own state with `init`, when it gets its first item. The threads take
/// turns to pull items and to run the sink, so one worker means one thread. The error returned is
/// the first in item order, whichever thread hit it.
pub fn for_each_ordered<Item, State, Output: Send>(
    num_workers: usize,
    items: impl Iterator<Item = Result<Item>> + Send,
    init: impl Fn() -> State + Sync,
    work: impl Fn(&mut State, Item) -> Result<Output> + Sync,
    sink: impl FnMut(Output) -> Result<()> + Send,
) -> Result<()> {
    let source = Mutex::new(Some(items.enumerate()));
    let sink = Mutex::new(sink);
    let queue = Queue::new(num_workers.max(1) * WINDOW_PER_WORKER);
    let run_worker = || {
        let _guard = StopOnPanic(&queue);
        let mut state = None;
        while queue.reserve() {
            let mut source = lock(&source);
            let next = source.as_mut().and_then(Iterator::next);
            if !matches!(next, Some((_, Ok(_)))) {
                *source = None;
            }
            drop(source);
            let Some((number, item)) = next else { return queue.release() };
            let output = item.and_then(|item| work(state.get_or_insert_with(&init), item));
            queue.deliver(number, output, |output| lock(&sink)(output));
        }
    };
    thread::scope(|scope| {
        for _ in 1..num_workers {
            let check = interrupt::current();
            // If a thread cannot be spawned, the others do its share.
            let _ = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, move || {
                interrupt::watch(check);
                run_worker();
            });
        }
        run_worker();
    });
    lock(&queue.state).error.take().map_or(Ok(()), Err)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Finished results that wait for earlier ones.
struct Queue<Output> {
    state: Mutex<QueueState<Output>>,
    changed: Condvar,
}

struct QueueState<Output> {
    waiting: BTreeMap<usize, Result<Output>>,
    next_number: usize,
    num_free: usize,
    stopped: bool,
    error: Option<Error>,
}

impl<Output> Queue<Output> {
    fn new(num_free: usize) -> Self {
        let waiting = BTreeMap::new();
        let state = QueueState { waiting, next_number: 0, num_free, stopped: false, error: None };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Waits for room for one more item. False once the job has stopped.
    fn reserve(&self) -> bool {
        let is_full = |state: &mut QueueState<Output>| state.num_free == 0 && !state.stopped;
        let state = self.changed.wait_while(lock(&self.state), is_full);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        state.num_free = state.num_free.saturating_sub(1);
        !state.stopped
    }

    fn release(&self) {
        lock(&self.state).num_free += 1;
        self.changed.notify_all();
    }

    /// Stores a result, then sinks every result that is next in order. `next_number` advances only
    /// after the sink returns, so a second thread finds nothing to sink and goes back to work.
    fn deliver(&self, number: usize, output: Result<Output>, sink: impl Fn(Output) -> Result<()>) {
        let mut state = lock(&self.state);
        state.waiting.insert(number, output);
        while !state.stopped {
            let turn = state.next_number;
            let Some(output) = state.waiting.remove(&turn) else { break };
            drop(state);
            let error = output.and_then(&sink).err();
            state = lock(&self.state);
            state.stopped |= error.is_some();
            state.error = error;
            state.next_number += 1;
            state.num_free += 1;
            self.changed.notify_all();
        }
    }
}

/// Wakes the other workers if this one panics, so that the panic surfaces instead of a hang.
struct StopOnPanic<'a, Output>(&'a Queue<Output>);

impl<Output> Drop for StopOnPanic<'_, Output> {
    fn drop(&mut self) {
        if thread::panicking() {
            lock(&self.0.state).stopped = true;
            self.0.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(num_workers: usize, work: fn(u32) -> Result<u32>) -> (Vec<u32>, Result<()>) {
        let mut seen = Vec::new();
        let sink = |output| {
            seen.push(output);
            Ok(())
        };
        let result = for_each_ordered(num_workers, (0..500).map(Ok), || (), |(), n| work(n), sink);
        (seen, result)
    }

    #[test]
    fn results_keep_their_order() {
        for num_workers in [1, 2, 7] {
            let (seen, result) = run(num_workers, |n| {
                if n % 7 == 0 {
                    thread::yield_now();
                }
                Ok(n)
            });
            assert_eq!((seen, result), ((0..500).collect(), Ok(())));
        }
    }

    #[test]
    fn the_first_error_in_item_order_wins() {
        let (seen, result) = run(4, |n| match n {
            ..100 => Ok(n),
            _ => Err(Error::bad_row(n.to_string())),
        });
        assert_eq!((seen.len(), result), (100, Err(Error::bad_row("100"))));
    }

    #[test]
    #[should_panic]
    fn a_panic_surfaces_instead_of_hanging() {
        let _ = run(3, |n| if n == 5 { panic!("a bug") } else { Ok(n) });
    }
}
