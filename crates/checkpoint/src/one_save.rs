//! Makes sure that all files of an open checkpoint belong to one save.
//!
//! Each file is pinned to its version when it is opened, so a later read returns that version or
//! fails. But files are opened one by one, and a concurrent save could replace some in between. So
//! all files are checked again after the last is open, and opening starts over if one has changed.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use trainio_core::{Error, Result};
use trainio_store::Pinned;

use crate::damage::is_damage;

const MAX_ATTEMPTS: u32 = 4;

thread_local! {
    /// The files that this thread has opened within [`retry_if_replaced`].
    static OPENED: RefCell<Option<Vec<Arc<Pinned>>>> = const { RefCell::new(None) };
}

/// Registers a file for the final check. Every file that a reader opens passes through here, so no
/// format can miss one.
pub(crate) fn watch(file: Pinned) -> Arc<Pinned> {
    let file = Arc::new(file);
    OPENED.with_borrow_mut(|opened| opened.iter_mut().for_each(|it| it.push(file.clone())));
    file
}

/// The files that were opened together.
pub(crate) struct Opened(Vec<Arc<Pinned>>);

impl Opened {
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        Pinned::check_all(self.0.iter().map(Arc::as_ref))
    }
}

/// A guard that stops recording opened files when it is dropped, even after a panic.
struct Watching;

impl Drop for Watching {
    fn drop(&mut self) {
        OPENED.set(None);
    }
}

/// Runs `open`, and retries a few times if a file that it opened has changed meanwhile. A nested
/// call runs `open` once and leaves the check to the outer call.
pub(crate) fn retry_if_replaced<T>(mut open: impl FnMut() -> Result<T>) -> Result<(T, Opened)> {
    if OPENED.with_borrow(Option::is_some) {
        return Ok((open()?, Opened(Vec::new())));
    }
    let mut attempt = || {
        let _watching = Watching;
        OPENED.set(Some(Vec::new()));
        let (outcome, opened) = (open(), Opened(OPENED.take().unwrap_or_default()));
        // What looks like damage may be the index of one save beside the shards of the next.
        if opened.0.len() > 1 && outcome.as_ref().err().is_none_or(is_damage) {
            opened.check_unchanged()?;
        }
        Ok::<_, Error>((outcome?, opened))
    };
    for number in 1..MAX_ATTEMPTS {
        match attempt() {
            Err(error) if Pinned::is_change(&error) => {
                std::thread::sleep(Duration::from_millis(50) * number);
            }
            other => return other,
        }
    }
    attempt()
}
