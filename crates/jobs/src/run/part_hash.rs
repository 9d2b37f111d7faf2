//! The hash of a part, found while its rows are being encoded.
//!
//! A part can be a whole archive of many gigabytes. Were it hashed before its rows, every worker
//! would wait for that.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::SystemTime;

use trainio_core::{Error, ErrorKind, Progress, Result, interrupt};
use trainio_store::Location;

use super::parts::{InputHash, Parts};

/// A smaller part is hashed sooner than the other workers run out of batches.
const MIN_BACKGROUND_BYTES: u64 = 4 << 20;

/// A job's progress, which also cancels the hashing once the job has ended.
pub(super) struct Hashing<'a> {
    parts: &'a Parts,
    progress: &'a dyn Progress,
    has_ended: AtomicBool,
}

impl Progress for Hashing<'_> {
    fn is_cancelled(&self) -> bool {
        self.has_ended.load(Ordering::Relaxed) || self.progress.is_cancelled()
    }
}

/// A thread that hashes a part.
pub(super) type PendingHash<'scope> = ScopedJoinHandle<'scope, Result<InputHash>>;

impl<'a> Hashing<'a> {
    pub(super) fn new(parts: &'a Parts, progress: &'a dyn Progress) -> Self {
        Self { parts, progress, has_ended: AtomicBool::new(false) }
    }

    /// Starts on a part that has not been read yet. `None` if it is not worth a thread.
    pub(super) fn start<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        number: usize,
    ) -> Option<PendingHash<'scope>> {
        let part = &self.parts.get(number..number + 1)[0];
        if part.num_bytes < MIN_BACKGROUND_BYTES {
            return None;
        }
        let file = &self.parts.input.files()[part.file].location;
        let (before, check) = (modified(file), interrupt::current());
        let hash = move || {
            interrupt::watch(check);
            let hash = self.parts.hash(number, self)?;
            // Otherwise the tokens of the old content could be recorded as those of the new.
            if modified(file) != before {
                return Err(Error::new(ErrorKind::Io, format!("`{file}` changed during the job"))
                    .with_hint("run again when nothing writes to it"));
            }
            Ok(hash)
        };
        thread::Builder::new().spawn_scoped(scope, hash).ok()
    }

    pub(super) fn end(&self) {
        self.has_ended.store(true, Ordering::Relaxed);
    }
}

pub(super) fn wait_for(hash: PendingHash<'_>) -> Result<InputHash> {
    hash.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// `None` for an object, which is read in one version or not at all.
fn modified(file: &Location) -> Option<SystemTime> {
    file.local_path()?.metadata().and_then(|status| status.modified()).ok()
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use trainio_core::Silent;
    use trainio_rows::{Input, ReadOptions};

    use super::*;

    /// Gives the file another date while it is being hashed.
    struct Writer(File);

    impl Progress for Writer {
        fn is_cancelled(&self) -> bool {
            self.0.set_modified(SystemTime::UNIX_EPOCH).is_err()
        }
    }

    #[test]
    fn a_file_that_is_written_meanwhile_gets_no_hash() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows.json");
        fs::write(&path, format!("[\n{}{{}}]", "{\"text\": \"a\"},\n".repeat(300_000))).unwrap();
        let parts =
            Parts::new(Input::open(&[path.display().to_string()], &ReadOptions::default())?)?;
        let hash = |progress| {
            let hashing = Hashing::new(&parts, progress);
            thread::scope(|scope| wait_for(hashing.start(scope, 0).unwrap()))
        };
        let writer = Writer(File::options().write(true).open(&path).unwrap());
        assert_eq!(hash(&Silent)?, parts.hash(0, &Silent)?);
        assert!(hash(&writer).unwrap_err().message().ends_with("changed during the job"));
        Ok(())
    }
}
