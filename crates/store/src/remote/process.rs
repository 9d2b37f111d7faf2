//! The threads and connections of this process.
//!
//! A forked child inherits sockets that its parent still uses, locks as they stood, and no thread.
//! So all of that hangs on one pointer, and a child that finds its parent's there leaves it be.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{panic, process, ptr};

use futures::FutureExt;
use futures::executor::block_on;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use trainio_core::{Error, Result, interrupt, parallel};

use super::aws::{Plan, Renewing};
use super::cache::BlockCache;
use super::client::Client;
use super::lease::Leases;
use super::read_ahead::Streams;
use super::settings::Settings;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

pub(super) struct Process {
    id: u32,
    /// Tells this process from every other, on any machine.
    pub token: u64,
    runtime: Runtime,
    pub clients: Mutex<HashMap<Settings, Arc<Client>>>,
    pub aws_keys: Mutex<HashMap<Plan, Arc<Renewing>>>,
    pub web: OnceLock<Result<reqwest::Client>>,
    pub blocks: OnceLock<Result<BlockCache>>,
    pub streams: Mutex<Streams>,
    pub leases: Mutex<Leases>,
}

impl Process {
    /// `None` until this process has used remote storage.
    pub fn started() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from a box that is never freed once it is stored.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }.filter(|it| it.is_current())
    }

    pub fn current() -> Result<&'static Self> {
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            if let Some(process) = Self::started() {
                return Ok(process);
            }
            let new = Box::into_raw(Box::new(Self::start()?));
            if CURRENT.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread was first, so this box was never shared.
                unsafe { Box::from_raw(new) }.runtime.shutdown_background();
            }
        }
    }

    fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(parallel::num_workers(None)?.clamp(2, 16))
            .thread_name("trainio-network")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start", "the network threads", cause))?;
        Ok(Self {
            id: process::id(),
            token: random(),
            runtime,
            clients: Mutex::default(),
            aws_keys: Mutex::default(),
            web: OnceLock::new(),
            blocks: OnceLock::new(),
            streams: Mutex::default(),
            leases: Mutex::default(),
        })
    }

    pub fn is_current(&self) -> bool {
        self.id == process::id()
    }

    /// Starts `work` in the background.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        Task(self.runtime.spawn(work))
    }

    /// Runs `work` on this thread for `limit` at most, deaf to interrupts.
    pub fn run_for<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let _inside = self.runtime.enter();
        block_on(timeout(limit, work)).ok()
    }
}

/// Runs `work` on this thread until it ends or the thread is interrupted.
pub(crate) fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (process, mut work) = (Process::current()?, pin!(work));
    loop {
        match process.run_for(Duration::from_millis(50), &mut work) {
            Some(result) => return result,
            None => interrupt::check()?,
        }
    }
}

/// Work in the background, which stops when this is dropped.
pub(super) struct Task<T>(JoinHandle<T>);

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // Only a drop cancels the task, so an error here is a panic.
        let unwind = |error: tokio::task::JoinError| panic::resume_unwind(error.into_panic());
        self.0.poll_unpin(context).map(|joined| joined.unwrap_or_else(unwind))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked child inherits the hasher's keys, so its process id goes in too.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(process::id())
}
