//! The turns that this process holds: it renews their dates, and gives them up on an interrupt.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem, process};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};

use crate::local::remove_file;
use crate::turn::{RELEASED, holder, note};
use crate::writer::LEASE;
use crate::{WriterId, remote};

const RENEWALS_PER_LEASE: u32 = 8;
/// The files of a set are staged in one order, so a second job waits at one of the first.
const MAX_RENEWED: usize = 64;

#[derive(Clone)]
pub(crate) struct Held {
    pub id: WriterId,
    pub lock: PathBuf,
    pub partial: PathBuf,
    /// Whether the partial file stays for a later writer to continue.
    pub is_kept: bool,
}

impl Held {
    fn give_up(&self) {
        let is_ours = holder(&self.lock).is_ok_and(|holder| holder == Some(self.id));
        if self.is_kept && self.partial.exists() {
            let _ = is_ours.then(|| note(&self.lock, RELEASED));
        } else if remove_file(&self.partial).is_ok() && is_ours {
            let _ = remove_file(&self.lock);
        }
    }
}

struct Registry {
    process: u32,
    turns: Vec<Held>,
    /// It runs only while there are turns, so that a process that forks later has no thread of ours.
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
    /// Writers that let a lease lapse, each with the last date that it wrote.
    given_up: Vec<(WriterId, SystemTime)>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { process: 0, turns: Vec::new(), renewer: None, given_up: Vec::new() });
static NUM_COMMITTING: AtomicUsize = AtomicUsize::new(0);

fn registry() -> MutexGuard<'static, Registry> {
    let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
    if mem::replace(&mut registry.process, process::id()) != process::id() {
        // A forked child has neither its parent's turns nor its threads.
        registry.turns.clear();
        mem::forget(registry.renewer.take());
        NUM_COMMITTING.store(0, Ordering::SeqCst);
    }
    registry
}

pub(crate) fn add(turn: Held) {
    let mut registry = registry();
    registry.turns.push(turn);
    if registry.renewer.is_none() {
        let (stop, stopped) = mpsc::channel();
        let renew = move || {
            while stopped.recv_timeout(LEASE / RENEWALS_PER_LEASE) == Err(RecvTimeoutError::Timeout)
            {
                let turns: Vec<_> =
                    self::registry().turns.iter().take(MAX_RENEWED).cloned().collect();
                turns.iter().for_each(|turn| drop(touch(&turn.lock)));
            }
        };
        // Without the thread, `flock` still holds the turn, and publishing still checks it.
        let spawned = thread::Builder::new().name("trainio-locks".into()).spawn(renew);
        registry.renewer = spawned.ok().map(|thread| (stop, thread));
    }
}

pub(crate) fn set_kept(id: WriterId, is_kept: bool) {
    if let Some(turn) = registry().turns.iter_mut().rfind(|turn| turn.id == id) {
        turn.is_kept = is_kept;
    }
}

pub(crate) fn release(id: WriterId) {
    let turn = registry().turns.iter().find(|turn| turn.id == id).cloned();
    turn.iter().for_each(Held::give_up);
    let mut registry = registry();
    registry.turns.retain(|turn| turn.id != id);
    let renewer = if registry.turns.is_empty() { registry.renewer.take() } else { None };
    drop(registry);
    if let Some((stop, thread)) = renewer {
        drop(stop);
        let _ = thread.join();
    }
}

/// Whether `writer`, whose file has the date `modified`, counts as dead. A job has many files,
/// and once one lease `has_lapsed` the others need not be waited out one after the other.
pub(crate) fn is_given_up(writer: &WriterId, modified: SystemTime, has_lapsed: bool) -> bool {
    let mut registry = registry();
    if registry.turns.iter().any(|turn| turn.id == *writer) {
        return false;
    } else if has_lapsed {
        registry.given_up.push((*writer, modified));
    }
    let has_stood_as_long = |last: &SystemTime| modified <= *last + LEASE / 4;
    registry.given_up.iter().any(|(it, last)| it.is_same_process(writer) && has_stood_as_long(last))
}

/// Sets the date of a file to the present time of its file server.
pub(crate) fn touch(path: &Path) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Held while names change, so that an interrupt waits for the end of it.
pub(crate) struct Committing(());

impl Committing {
    pub fn begin() -> Self {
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

/// Deletes every unpublished file of this process, then runs `exit`, during which nothing more
/// can be staged or published. For a signal handler's thread.
pub fn discard_staged_files(exit: impl FnOnce()) {
    let deadline = Instant::now() + Duration::from_secs(5);
    let mut held = registry();
    while NUM_COMMITTING.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
        drop(held);
        thread::sleep(Duration::from_millis(5));
        held = registry();
    }
    remote::release_all();
    held.turns.iter().for_each(Held::give_up);
    exit();
}
