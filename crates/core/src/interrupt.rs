//! Lets Ctrl-C reach a waiting thread that has no access to a [`Progress`](crate::Progress).
//!
//! The program sets a check on a thread, and [`parallel`](crate::parallel) passes it to workers.
//! Other threads, such as one that saves in the background, are not affected.

use std::cell::RefCell;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// Says whether to stop.
pub type Check = Arc<dyn Fn() -> bool + Send + Sync>;

thread_local! {
    static CHECK: RefCell<Option<Check>> = const { RefCell::new(None) };
}

/// Sets the check of this thread.
pub fn watch(check: Option<Check>) {
    CHECK.set(check);
}

/// Returns this thread's check, to pass on to its worker threads.
pub fn current() -> Option<Check> {
    CHECK.try_with(|check| check.borrow().clone()).ok().flatten()
}

/// Fails if this thread should stop. Long waits call it many times a second.
pub fn check() -> Result<()> {
    match current().is_some_and(|is_interrupted| is_interrupted()) {
        true => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
        false => Ok(()),
    }
}
