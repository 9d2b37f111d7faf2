//! Syncs a file in the background while it grows.
//!
//! Starting the write-back of pages is not enough: a disk with a cache of its own stores them only
//! when it is told to flush, so the sync before publishing would take as long as the file is large.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::{io, mem, process};

const STEP_BYTES: u64 = 8 << 20;

/// Runs at most one background sync at a time. Dropping this waits for that sync.
#[derive(Default)]
pub(crate) struct EarlySync {
    /// The thread of the latest sync, and the id of the process that started it.
    thread: Option<(JoinHandle<io::Result<()>>, u32)>,
    /// The size of the file when the latest sync began.
    num_bytes: u64,
}

impl EarlySync {
    /// Starts a sync if the file has grown enough. Fails if the one before it has failed.
    pub(crate) fn note_size(&mut self, path: &Path, num_bytes: u64) -> io::Result<()> {
        let is_idle = self.thread.as_ref().is_none_or(|(thread, _)| thread.is_finished());
        if !cfg!(target_os = "linux") || num_bytes < self.num_bytes + STEP_BYTES || !is_idle {
            return Ok(());
        }
        self.wait()?;
        self.num_bytes = num_bytes;
        // The kernel reports a write-back error once for each open of the file. The file is opened
        // again here so that the writer's own descriptor still gets the error.
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path);
        let sync = |file: File| thread::Builder::new().spawn(move || file.sync_data());
        // If no descriptor or thread is available, the final sync does all the work.
        self.thread = file.and_then(sync).ok().map(|thread| (thread, process::id()));
        Ok(())
    }

    /// Waits for the latest sync and returns its result, since a later sync may not report the same
    /// error again.
    pub(crate) fn wait(&mut self) -> io::Result<()> {
        match self.thread.take() {
            Some((thread, owner)) if owner == process::id() => thread.join().unwrap_or(Ok(())),
            // A forked child does not have the thread.
            inherited => {
                mem::forget(inherited);
                Ok(())
            }
        }
    }
}

impl Drop for EarlySync {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_sync_that_failed_in_the_background_is_reported() {
        // This device cannot be synced.
        let (mut sync, device) = (EarlySync::default(), Path::new("/dev/null"));
        sync.note_size(device, STEP_BYTES - 1).unwrap();
        assert!(sync.wait().is_ok());
        sync.note_size(device, STEP_BYTES).unwrap();
        assert!(sync.wait().is_err());
    }
}
