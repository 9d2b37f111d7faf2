//! The write locks that this process holds. A thread renews their modification times, and an
//! interrupt releases them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem, process};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};

use crate::local::remove_file;
use crate::lock_file::{RELEASED, append_line, holder};
use crate::writer::LEASE;
use crate::{WriterId, remote};

const RENEWALS_PER_LEASE: u32 = 8;
/// Only this many locks are renewed. Every job stages the files of a set in the same order, so a
/// second job waits on one of the first locks.
const MAX_RENEWED: usize = 64;

#[derive(Clone)]
pub(crate) struct HeldLock {
    pub id: WriterId,
    pub lock: PathBuf,
    pub partial: PathBuf,
    /// Whether the partial file stays for a later writer to continue.
    pub is_kept: bool,
}

impl HeldLock {
    fn release(&self) {
        let is_ours = holder(&self.lock).is_ok_and(|holder| holder == Some(self.id));
        if self.is_kept && self.partial.exists() {
            let _ = is_ours.then(|| append_line(&self.lock, RELEASED));
        } else if remove_file(&self.partial).is_ok() && is_ours {
            let _ = remove_file(&self.lock);
        }
    }
}

struct Registry {
    process: u32,
    locks: Vec<HeldLock>,
    /// The thread that renews the locks. It runs only while locks are held, so that a process that
    /// forks later has no thread of ours.
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
    /// Writers whose lease has expired, each with the last modification time that it set.
    presumed_dead: Vec<(WriterId, SystemTime)>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    process: 0,
    locks: Vec::new(),
    renewer: None,
    presumed_dead: Vec::new(),
});
static NUM_COMMITTING: AtomicUsize = AtomicUsize::new(0);

fn registry() -> MutexGuard<'static, Registry> {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    if mem::replace(&mut registry.process, process::id()) != process::id() {
        // A forked child has neither its parent's locks nor its threads.
        registry.locks.clear();
        mem::forget(registry.renewer.take());
        NUM_COMMITTING.store(0, Ordering::SeqCst);
    }
    registry
}

pub(crate) fn add(held: HeldLock) {
    let mut registry = registry();
    registry.locks.push(held);
    if registry.renewer.is_none() {
        let (stop, stopped) = mpsc::channel();
        let renew = move || {
            while stopped.recv_timeout(LEASE / RENEWALS_PER_LEASE) == Err(RecvTimeoutError::Timeout)
            {
                let locks: Vec<_> =
                    self::registry().locks.iter().take(MAX_RENEWED).cloned().collect();
                locks.iter().for_each(|held| drop(touch(&held.lock)));
            }
        };
        // If the thread cannot start, `flock` still holds the lock, and publishing still checks who
        // holds it.
        let spawned = thread::Builder::new().name("trainio-locks".into()).spawn(renew);
        registry.renewer = spawned.ok().map(|thread| (stop, thread));
    }
}

pub(crate) fn set_kept(id: WriterId, is_kept: bool) {
    if let Some(held) = registry().locks.iter_mut().rfind(|held| held.id == id) {
        held.is_kept = is_kept;
    }
}

pub(crate) fn release(id: WriterId) {
    let held = registry().locks.iter().find(|held| held.id == id).cloned();
    held.iter().for_each(HeldLock::release);
    let mut registry = registry();
    registry.locks.retain(|held| held.id != id);
    let renewer = if registry.locks.is_empty() { registry.renewer.take() } else { None };
    drop(registry);
    if let Some((stop, thread)) = renewer {
        drop(stop);
        let _ = thread.join();
    }
}

/// Whether `writer`, whose file was last touched at `modified`, counts as dead. `has_lapsed` says
/// that the lease on this file has expired. A job holds many files, so once one of its leases has
/// expired, the others are not waited out one after the other.
pub(crate) fn is_presumed_dead(writer: &WriterId, modified: SystemTime, has_lapsed: bool) -> bool {
    let mut registry = registry();
    if registry.locks.iter().any(|held| held.id == *writer) {
        return false;
    } else if has_lapsed {
        registry.presumed_dead.push((*writer, modified));
    }
    let has_stood_as_long = |last: &SystemTime| modified <= *last + LEASE / 4;
    registry
        .presumed_dead
        .iter()
        .any(|(it, last)| it.is_same_process(writer) && has_stood_as_long(last))
}

/// Sets the modification time of a file to the current time on its file server.
pub(crate) fn touch(path: &Path) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// A guard that is held while files are created or renamed. An interrupt waits until it is dropped.
pub(crate) struct Committing(());

impl Committing {
    pub(crate) fn begin() -> Self {
        let _not_while_discarding = registry();
        NUM_COMMITTING.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Committing {
    fn drop(&mut self) {
        NUM_COMMITTING.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Deletes every unpublished file of this process, then runs `exit`, during which nothing more can
/// be staged or published. Call it from the thread that handles signals.
pub fn discard_staged_files(exit: impl FnOnce()) {
    let deadline = Instant::now() + Duration::from_secs(5);
    let mut held = registry();
    while NUM_COMMITTING.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
        drop(held);
        thread::sleep(Duration::from_millis(5));
        held = registry();
    }
    remote::release_all();
    held.locks.iter().for_each(HeldLock::release);
    exit();
}
