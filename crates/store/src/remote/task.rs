//! Background tasks, and the locking and random numbers that they use.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::{panic, process};

use futures::FutureExt;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

/// Work in the background, which stops when this is dropped.
pub(super) struct Task<T>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub(super) fn spawn(runtime: &Runtime, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(runtime.spawn(work))
    }
}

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

/// A random number. The process id is hashed in, because a forked child inherits the hasher's keys.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(process::id())
}
