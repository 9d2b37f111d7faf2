//! Opens a job's input and loads its tokenizer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use trainio_core::{Error, Progress, Result, Unit, interrupt};

/// Calls `open` and then `load`. If opening `is_slow`, as it is for rows from memory, the two run at
/// once, and a tokenizer that fails to load stops the reading.
pub(crate) fn open_and_load<I, T: Send>(
    is_slow: bool,
    open: impl FnOnce(&dyn Progress) -> Result<I>,
    load: impl FnOnce() -> Result<T> + Send,
    progress: &dyn Progress,
) -> Result<(I, T)> {
    if !is_slow {
        return Ok((open(progress)?, load()?));
    }
    let (watched, check) =
        (Watched { progress, has_failed: AtomicBool::new(false) }, interrupt::current());
    thread::scope(|scope| {
        let loading = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, || {
            interrupt::watch(check);
            load().inspect_err(|_| watched.has_failed.store(true, Ordering::Relaxed))
        });
        let loading = loading.map_err(|cause| Error::io("start", "a thread", cause))?;
        let input = open(&watched);
        let loaded = loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((input?, loaded))
    })
}

struct Watched<'a> {
    progress: &'a dyn Progress,
    has_failed: AtomicBool,
}

impl Progress for Watched<'_> {
    fn begin(&self, stage: &str, total: Option<u64>, unit: Unit) {
        self.progress.begin(stage, total, unit);
    }

    fn add(&self, amount: u64) {
        self.progress.add(amount);
    }

    fn is_cancelled(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed) || self.progress.is_cancelled()
    }
}
