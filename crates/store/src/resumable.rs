//! Staged files that outlive a killed writer, for the next one to continue.
//!
//! The writer takes a [`Mark`] and stores it. The next writer [`claim`](Staged::claim)s the file,
//! and resumes from the mark only if the bytes before it still have the mark's hash.

use std::io::{Seek, SeekFrom};

use serde::{Deserialize, Serialize};
use trainio_core::{Progress, Result};

use crate::{Fingerprint, Hasher, Location, Staged};

/// The length and the hash of a prefix of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// How many bytes.
    pub num_bytes: u64,
    /// Their hash.
    pub checksum: Fingerprint,
}

/// The sole right to write a target. Whatever an earlier writer left is still untouched, and stays
/// so if this is dropped.
pub struct FileClaim(Staged);

impl Staged {
    /// Waits for the right to write `target`, without yet choosing where to start.
    ///
    /// A remote file is built whole in this machine's cache, and uploaded when it is published.
    pub fn claim(target: &Location, progress: &dyn Progress) -> Result<FileClaim> {
        Self::lock(target, progress).map(FileClaim)
    }

    /// Syncs all that is written so far. From now on the file is kept after a failure or an
    /// interrupt.
    pub fn save(&mut self) -> Result<Mark> {
        self.stop_streaming()?;
        self.sync()?;
        self.set_kept(true)?;
        Ok(self.mark())
    }

    /// The size and hash of the bytes written so far.
    pub fn mark(&self) -> Mark {
        Mark { num_bytes: self.num_bytes, checksum: self.fingerprint() }
    }

    /// Deletes the file, even if it was [saved](Staged::save).
    pub fn discard(mut self) {
        let _ = self.set_kept(false);
    }
}

impl FileClaim {
    /// Whether an earlier writer left anything.
    pub fn has_leftovers(&self) -> bool {
        self.0.is_kept
    }

    /// Whether the file starts with the bytes of `mark`. If so, [`FileClaim::resume`] keeps those.
    pub fn check(&mut self, mark: Mark, progress: &dyn Progress) -> Result<bool> {
        const BLOCK_BYTES: u64 = 256 << 10;
        let source = self.0.read_back()?;
        if source.num_bytes() < mark.num_bytes {
            return Ok(false);
        }
        let mut hasher = Hasher::new();
        for start in (0..mark.num_bytes).step_by(BLOCK_BYTES as usize) {
            let block = source.read_range(start..mark.num_bytes.min(start + BLOCK_BYTES))?;
            hasher.update(&block);
            progress.advance(block.len() as u64)?;
        }
        let is_match = hasher.finish() == mark.checksum;
        if is_match {
            (self.0.hasher, self.0.num_bytes) = (hasher, mark.num_bytes);
        }
        Ok(is_match)
    }

    /// Resumes from the mark that [`FileClaim::check`] last accepted, or else from the start.
    pub fn resume(mut self) -> Result<Staged> {
        let end = self.0.num_bytes;
        self.0.with_writer(|it| {
            // ext4 writes out a file that was cut to nothing when it is closed, even a deleted one.
            if it.get_ref().metadata()?.len() != end {
                it.get_ref().set_len(end)?;
            }
            it.seek(SeekFrom::Start(end))
        })?;
        Ok(self.0)
    }

    /// Empties the file and starts anew.
    pub fn restart(mut self) -> Result<Staged> {
        self.0.set_kept(false)?;
        (self.0.hasher, self.0.num_bytes) = (Hasher::new(), 0);
        self.resume()
    }
}

#[cfg(test)]
mod tests {
    use trainio_core::Silent;

    use super::*;
    use crate::publish;

    fn leave_saved(target: &Location) -> Result<Mark> {
        let mut staged = Staged::create(target)?;
        staged.append(b"saved")?;
        let mark = staged.save()?;
        staged.append(b" and a long tail that was not")?;
        Ok(mark)
    }

    #[test]
    fn a_saved_file_is_continued_from_its_mark() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let target = Location::from(folder.path().join("out"));
        let mark = leave_saved(&target)?;
        drop(Staged::claim(&target, &Silent)?);

        let mut claim = Staged::claim(&target, &Silent)?;
        assert!(claim.check(mark, &Silent)?);
        let mut staged = claim.resume()?;
        staged.append(b", then finished")?;
        assert_eq!(staged.fingerprint(), Fingerprint::of(b"saved, then finished"));
        publish([staged])?;
        assert_eq!(target.read()?, b"saved, then finished");
        Ok(())
    }

    #[test]
    fn other_bytes_are_noticed_and_a_restart_leaves_nothing() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let target = Location::from(folder.path().join("out"));
        let mark = leave_saved(&target)?;

        let mut claim = Staged::claim(&target, &Silent)?;
        assert!(!claim.check(Mark { checksum: Fingerprint::of(b"SAVED"), ..mark }, &Silent)?);
        assert!(!claim.check(Mark { num_bytes: 1000, ..mark }, &Silent)?);
        assert_eq!(claim.restart()?.read_back()?.num_bytes(), 0);
        assert_eq!(target.parent().list()?, []);
        Ok(())
    }
}
