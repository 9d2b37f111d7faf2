//! Makes sure that all files of an open checkpoint belong to one save.
//!
//! Each file is pinned when it is opened, so a later read gives that version or fails. That leaves
//! a save that replaces the files while they are being opened, one after the other. So all files
//! are checked once more after the last is open, and opening starts over if one has changed.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use trainio_core::{Error, Result};
use trainio_store::Pinned;

use crate::run::is_damage;

const MAX_ATTEMPTS: u32 = 4;

thread_local! {
    /// The files that this thread has opened within [`of_one_save`].
    static OPENED: RefCell<Option<Vec<Arc<Pinned>>>> = const { RefCell::new(None) };
}

/// Every file that a reader opens passes through here, so no format can forget one.
pub(crate) fn watch(file: Pinned) -> Arc<Pinned> {
    let file = Arc::new(file);
    OPENED.with_borrow_mut(|opened| opened.iter_mut().for_each(|it| it.push(file.clone())));
    file
}

/// The files that were opened together.
pub(crate) struct Opened(Vec<Arc<Pinned>>);

impl Opened {
    pub fn check_unchanged(&self) -> Result<()> {
        Pinned::check_all(self.0.iter().map(Arc::as_ref))
    }
}

/// Ends the watching, also after a panic.
struct Watching;

impl Drop for Watching {
    fn drop(&mut self) {
        OPENED.set(None);
    }
}

/// Runs `open` until none of the files that it opened has changed meanwhile. Within another such
/// call it runs once, and the outer call does the checking.
pub(crate) fn of_one_save<T>(mut open: impl FnMut() -> Result<T>) -> Result<(T, Opened)> {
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
