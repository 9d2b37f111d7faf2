//! Unique ids for writers, and checks of whether a writer is still running.
//!
//! `flock` alone cannot tell, because on some shared file systems it is local to a node. A process
//! on this machine is looked up by its id. One on another machine shows that it is alive by
//! renewing the modification time of a file, and is presumed dead once that time has not changed
//! for [`LEASE`].

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, process};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::Fingerprint;

pub(crate) const LEASE: Duration = Duration::from_secs(20);
/// The clocks of two nodes are taken to differ by less than this.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// One writer in one process. Its text can be part of a file name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriterId {
    /// A hash of the boot id and the PID namespace. Zero if they are unknown.
    machine: u64,
    pid: u32,
    /// When the process began, which tells it from a later one with the same id.
    started: u32,
    serial: u32,
}

impl WriterId {
    /// An id that no other writer has.
    pub fn unique() -> Self {
        let pid = process::id();
        let serial = RandomState::new().hash_one((pid, SystemTime::now())) as u32;
        match (this_machine(), process_status(pid)) {
            (Some(machine), Some((started, _))) => Self { machine, pid, started, serial },
            _ => Self { machine: 0, pid, started: 0, serial },
        }
    }

    /// Reads what [`Display`](fmt::Display) wrote.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let machine = parts.next()??;
        let mut next = || u32::try_from(parts.next()??).ok();
        let id = Self { machine, pid: next()?, started: next()?, serial: next()? };
        (id.to_string() == text).then_some(id)
    }

    /// Whether the writer's process still runs. `None` if it is on another machine.
    pub fn is_running(&self) -> Option<bool> {
        if Some(self.machine) != this_machine() {
            return None;
        }
        let pid = Pid::from_raw(i32::try_from(self.pid).ok()?)?;
        if test_kill_process(pid) == Err(Errno::SRCH) {
            return Some(false);
        }
        process_status(self.pid).map(|(started, has_ended)| started == self.started && !has_ended)
    }

    pub(crate) fn is_same_process(&self, other: &Self) -> bool {
        (self.machine, self.pid, self.started) == (other.machine, other.pid, other.started)
    }
}

impl fmt::Display for WriterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { machine, pid, started, serial } = self;
        write!(f, "{machine:016x}-{pid:x}-{started:x}-{serial:08x}")
    }
}

fn this_machine() -> Option<u64> {
    // A `/proc` that was mounted for another namespace describes other processes.
    let own = fs::read_link("/proc/self").ok()?;
    own.to_str()?.parse().ok().filter(|&pid: &u32| pid == process::id())?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(Fingerprint::of(format!("{boot} {}", namespace.display()).as_bytes()).0 as u64)
}

/// When a process started, and whether it is a zombie.
fn process_status(pid: u32) -> Option<(u32, bool)> {
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    // The fields are counted from the third, because the second is a name with any characters.
    let fields: Vec<_> = status.rsplit_once(") ")?.1.split(' ').collect();
    let has_ended = matches!(fields[0], "Z" | "X") && matches!(*fields.get(17)?, "0" | "1");
    Some((fields.get(19)?.parse::<u64>().ok()? as u32, has_ended))
}

/// Measures, by this machine's clock, how long the modification time of a file has not changed.
#[derive(Default)]
pub(crate) struct MtimeWatch(Option<(SystemTime, Instant)>);

impl MtimeWatch {
    pub(crate) fn unchanged_for(&mut self, modified: SystemTime) -> Duration {
        self.0.take_if(|(seen, _)| *seen != modified);
        let (_, since) = self.0.get_or_insert_with(|| (modified, Instant::now()));
        let age = modified.elapsed().unwrap_or_default();
        since.elapsed().max(age.saturating_sub(MAX_CLOCK_SKEW))
    }
}
