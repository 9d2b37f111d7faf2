//! Reads many whole files concurrently, and returns them in order.
//!
//! The threads mostly wait for I/O, so their number does not depend on the cores. A file is read
//! only if its size fits the memory budget, or if it is the next one that the caller will take.
//! Otherwise it goes back into the queue with its size known, and no later file starts.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

use bytes::Bytes;
use trainio_core::{Error, ErrorKind, Result, interrupt};

use crate::Location;
use crate::remote::{Handle, lock, wait};

const NUM_LOCAL_THREADS: usize = 16;
const NUM_REMOTE_THREADS: usize = 64;
const MAX_THREADS: usize = 1024;
/// Waking the caller for each small file would cost more than reading the file, so the caller first
/// sleeps this long before it asks to be woken.
const FIRST_WAIT: Duration = Duration::from_micros(500);
const POLL: Duration = Duration::from_millis(50);

/// How a [`FileReader`] reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileReaderOptions {
    /// How many files are read at a time. By default 16, or 64 once a remote file is queued.
    pub concurrency: Option<usize>,
    /// How long one file may take from its start, retries included.
    pub timeout: Duration,
    /// How often a request is repeated. By default, as the location's options say.
    pub retries: Option<u32>,
    /// The most bytes that may be read but not yet taken. The file that the caller takes next is
    /// always read, whatever its size.
    pub max_buffered_bytes: u64,
}

impl Default for FileReaderOptions {
    fn default() -> Self {
        let timeout = Duration::from_secs(120);
        Self { concurrency: None, timeout, retries: None, max_buffered_bytes: 256 << 20 }
    }
}

/// Reads the files that it is given. Dropping it stops the reading.
pub struct FileReader {
    shared: Arc<Shared>,
    process: u32,
    num_threads: usize,
    has_remote: bool,
}

struct Shared {
    options: FileReaderOptions,
    state: Mutex<State>,
    has_work: Condvar,
    has_result: Condvar,
}

#[derive(Default)]
struct State {
    /// The files that no thread is reading yet, by their number in the order of reading.
    queue: BTreeMap<u64, Job>,
    /// Every file that has not been taken, from number `first` on.
    slots: VecDeque<Slot>,
    first: u64,
    num_reserved_bytes: u64,
    num_idle: usize,
    is_caller_waiting: bool,
    is_closed: bool,
}

struct Job {
    file: Source,
    known_bytes: u64,
}

#[derive(Clone)]
enum Source {
    Local(Arc<Location>),
    Remote(Box<Handle>),
}

enum Slot {
    Waiting,
    /// A read on a dead mount cannot be cancelled, so the caller checks the timeout against this
    /// start time.
    ReadingLocal(Arc<Location>, Instant),
    Done(Result<Bytes>),
}

impl FileReader {
    /// A reader with nothing to read yet.
    pub fn new(options: FileReaderOptions) -> Result<Self> {
        if options.concurrency == Some(0) || options.timeout.is_zero() {
            return Err(Error::usage("`concurrency` and `timeout` must be above 0"));
        }
        let (state, has_work, has_result) = Default::default();
        let shared = Arc::new(Shared { options, state, has_work, has_result });
        Ok(Self { shared, process: process::id(), num_threads: 0, has_remote: false })
    }

    /// Queues files. An `Err` among them keeps its position, and is returned as that file's result.
    pub fn extend(&mut self, files: impl IntoIterator<Item = Result<Location>>) -> Result<()> {
        self.check_process()?;
        let source = |location: Location| match location.is_local() {
            true => Ok(Source::Local(location.into())),
            false => Handle::new(&location).map(|handle| Source::Remote(handle.into())),
        };
        let files: Vec<_> = files.into_iter().map(|file| file.and_then(source)).collect();
        self.has_remote |= files.iter().any(|file| matches!(file, Ok(Source::Remote(_))));
        let mut state = lock(&self.shared.state);
        for file in files {
            let number = state.first + state.slots.len() as u64;
            let job = file.map(|file| state.queue.insert(number, Job { file, known_bytes: 0 }));
            state
                .slots
                .push_back(job.map_or_else(|error| Slot::Done(Err(error)), |_| Slot::Waiting));
        }
        let default = if self.has_remote { NUM_REMOTE_THREADS } else { NUM_LOCAL_THREADS };
        let limit = self.shared.options.concurrency.unwrap_or(default).min(MAX_THREADS);
        let num_wanted = limit.min(state.slots.len());
        drop(state);
        self.shared.has_work.notify_all();
        while self.num_threads < num_wanted {
            match self.start_thread() {
                Err(error) if self.num_threads == 0 => return Err(error),
                Err(_) => break,
                Ok(()) => self.num_threads += 1,
            }
        }
        Ok(())
    }

    fn start_thread(&self) -> Result<()> {
        let shared = self.shared.clone();
        let started =
            thread::Builder::new().name("trainio-read".into()).spawn(move || work(shared));
        started.map(drop).map_err(|cause| Error::io("start", "a thread", cause))
    }

    /// Waits for the next file, and returns it together with the following files that are ready,
    /// each as its content or its error. The result is empty if no file is queued. Returned files
    /// no longer count against the memory budget.
    pub fn take(&mut self, max_bytes: u64) -> Result<Vec<Result<Bytes>>> {
        self.check_process()?;
        let (shared, mut has_waited) = (&*self.shared, false);
        loop {
            let mut state = lock(&shared.state);
            state.is_caller_waiting = false;
            if let Some(Slot::ReadingLocal(file, since)) = state.slots.front()
                && since.elapsed() > shared.options.timeout
            {
                let limit = shared.options.timeout;
                let cause =
                    format!("cannot read `{file}`: it took longer than the timeout of {limit:?}");
                state.slots[0] = Slot::Done(Err(Error::new(ErrorKind::Io, cause)));
                // A new thread replaces the one that is stuck.
                self.start_thread()?;
            }
            let ready = state.take_ready(max_bytes);
            if !ready.is_empty() || state.slots.is_empty() {
                if state.num_idle > 0 && !state.queue.is_empty() {
                    shared.has_work.notify_all();
                }
                return Ok(ready);
            }
            state.is_caller_waiting = has_waited;
            drop(shared.has_result.wait_timeout(state, if has_waited { POLL } else { FIRST_WAIT }));
            if std::mem::replace(&mut has_waited, true) {
                interrupt::check()?;
            }
        }
    }

    fn check_process(&self) -> Result<()> {
        if self.process == process::id() {
            return Ok(());
        }
        Err(Error::usage("files that one process began to read cannot be taken in a forked one")
            .with_hint("start the reading in the worker"))
    }
}

impl Drop for FileReader {
    fn drop(&mut self) {
        if self.check_process().is_ok() {
            lock(&self.shared.state).is_closed = true;
            self.shared.has_work.notify_all();
        }
    }
}

impl State {
    fn take_ready(&mut self, max_bytes: u64) -> Vec<Result<Bytes>> {
        let (mut ready, mut total) = (Vec::new(), 0);
        while let Some(Slot::Done(result)) =
            self.slots.pop_front_if(|slot| total <= max_bytes && matches!(slot, Slot::Done(_)))
        {
            total += result.as_ref().map_or(0, |bytes| bytes.len() as u64);
            ready.push(result);
        }
        self.first += ready.len() as u64;
        self.num_reserved_bytes -= total;
        ready
    }

    fn has_room(&self, number: u64, num_bytes: u64, budget: u64) -> bool {
        number == self.first || self.num_reserved_bytes.saturating_add(num_bytes) <= budget
    }

    /// `None` if the file has timed out, so that the caller no longer waits for it.
    fn slot(&mut self, number: u64) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(number.checked_sub(self.first)? as usize)?;
        (!matches!(slot, Slot::Done(_))).then_some(slot)
    }
}

fn work(shared: Arc<Shared>) {
    let watched = shared.clone();
    interrupt::watch(Some(Arc::new(move || lock(&watched.state).is_closed)));
    let mut state = lock(&shared.state);
    while !state.is_closed {
        let budget = shared.options.max_buffered_bytes;
        let is_due = state
            .queue
            .first_key_value()
            .is_some_and(|(&number, job)| state.has_room(number, job.known_bytes, budget));
        state = match is_due.then(|| state.queue.pop_first()).flatten() {
            Some((number, job)) => shared.run(state, number, job),
            None => {
                state.num_idle += 1;
                let mut state = shared.has_work.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.num_idle -= 1;
                state
            }
        };
    }
}

impl Shared {
    fn run<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        number: u64,
        job: Job,
    ) -> MutexGuard<'a, State> {
        if let (Source::Local(file), Some(slot)) = (&job.file, state.slot(number)) {
            *slot = Slot::ReadingLocal(file.clone(), Instant::now());
        }
        state.num_reserved_bytes += job.known_bytes;
        drop(state);
        let (reserved, size) = (AtomicU64::new(job.known_bytes), AtomicU64::new(0));
        let admit = |num_bytes: u64| {
            // No real file is this large, and the cap keeps the sums from overflowing.
            let num_bytes = num_bytes.min(1 << 50);
            let (mut state, more) =
                (lock(&self.state), num_bytes.saturating_sub(reserved.load(Relaxed)));
            size.store(num_bytes, Relaxed);
            let has_room =
                more == 0 || state.has_room(number, more, self.options.max_buffered_bytes);
            if has_room {
                state.num_reserved_bytes += more;
                reserved.fetch_add(more, Relaxed);
            }
            has_room
        };
        let FileReaderOptions { retries, timeout, .. } = self.options;
        let outcome = match &job.file {
            Source::Local(file) => {
                read_local(file, admit).map_err(|it| Error::io("read", file, it))
            }
            Source::Remote(handle) => wait(handle.download((retries, Some(timeout)), &admit)),
        };

        let mut state = lock(&self.state);
        state.num_reserved_bytes -= reserved.into_inner();
        match (outcome.transpose(), state.slot(number)) {
            (_, None) => {}
            (None, Some(slot)) => {
                *slot = Slot::Waiting;
                state.queue.insert(number, Job { known_bytes: size.into_inner(), ..job });
            }
            (Some(result), Some(slot)) => {
                let num_bytes = result.as_ref().map_or(0, |bytes| bytes.len() as u64);
                *slot = Slot::Done(result);
                state.num_reserved_bytes += num_bytes;
                if number == state.first && state.is_caller_waiting {
                    self.has_result.notify_one();
                }
            }
        }
        state
    }
}

/// Reads a whole file. `None` if `admit` rejects its size.
fn read_local(location: &Location, admit: impl Fn(u64) -> bool) -> io::Result<Option<Bytes>> {
    // Opening a pipe would otherwise wait for its writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(location.path())?;
    let status = file.metadata()?;
    if !status.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    } else if !admit(status.len()) {
        return Ok(None);
    }
    let mut content = Vec::new();
    content.try_reserve_exact(status.len() as usize)?;
    // Stopping at the known size saves a system call. Files under `/proc` report a size of 0, so
    // those are read to their end.
    file.take(if status.len() == 0 { u64::MAX } else { status.len() }).read_to_end(&mut content)?;
    Ok(Some(content.into()))
}
