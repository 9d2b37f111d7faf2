//! Keeps a `fork` from happening while a thread is building a batch.
//!
//! A child inherits every lock as it stood, and none of the threads that would release them. A
//! program that forks calls [`before`], then [`after_in_parent`] or [`after_in_child`]. The gate is
//! two counters, so it has no lock of its own to inherit.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

static NUM_BUSY: AtomicUsize = AtomicUsize::new(0);
static NUM_FORKING: AtomicUsize = AtomicUsize::new(0);
const NAP: Duration = Duration::from_micros(200);

/// Runs `work` while no fork is in progress, and delays forks until it ends. Calls must not nest.
pub fn excluded<T>(work: impl FnOnce() -> T) -> T {
    struct Busy;
    impl Drop for Busy {
        fn drop(&mut self) {
            NUM_BUSY.fetch_sub(1, SeqCst);
        }
    }
    loop {
        NUM_BUSY.fetch_add(1, SeqCst);
        let busy = Busy;
        if NUM_FORKING.load(SeqCst) == 0 {
            return work();
        }
        drop(busy);
        sleep(NAP);
    }
}

/// Waits for the work in progress, and holds back new work.
pub fn before() {
    // A read that hangs on a dead mount must not also hang a fork that has nothing to do with it.
    let deadline = Instant::now() + Duration::from_secs(10);
    NUM_FORKING.fetch_add(1, SeqCst);
    while NUM_BUSY.load(SeqCst) > 0 && Instant::now() < deadline {
        sleep(NAP);
    }
}

/// Lets work resume after the fork.
pub fn after_in_parent() {
    NUM_FORKING.fetch_sub(1, SeqCst);
}

/// Forgets the threads that the child does not have.
pub fn after_in_child() {
    NUM_BUSY.store(0, SeqCst);
    NUM_FORKING.store(0, SeqCst);
}
