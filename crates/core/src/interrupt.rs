//! Lets Ctrl-C reach a thread that waits, far below any [`Progress`](crate::Progress).
//!
//! The host gives a thread a check, and [`parallel`](crate::parallel) hands it on to the workers.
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

/// The check of this thread, to hand on to one that works for it.
pub fn current() -> Option<Check> {
    CHECK.try_with(|check| check.borrow().clone()).ok().flatten()
}

/// Fails if this thread should stop. Whatever waits for long calls it many times a second.
pub fn check() -> Result<()> {
    match current().is_some_and(|is_interrupted| is_interrupted()) {
        true => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
        false => Ok(()),
    }
}
