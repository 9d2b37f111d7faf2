//! Catches the panics of libraries that panic on damaged input, as the parquet crate does.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_CAUGHT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and returns `None` if it panics. The caller must then drop whatever `work` was
/// changing.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let was_caught = IS_CAUGHT.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CAUGHT.set(was_caught);
    outcome.ok()
}

/// Whether a panic on this thread would be caught and reported as an error.
///
/// The panic hook belongs to the program, so no library of trainio sets one. A program's own hook
/// can ask this, and print nothing for such a panic.
pub fn is_panic_caught() -> bool {
    IS_CAUGHT.get()
}
