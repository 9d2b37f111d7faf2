//! The progress of a run, saved now and then so that a killed one can go on.
//!
//! The tokens stay in the staged output; the journal only says how much of it is good. It is
//! believed only if the options, the parts already read and the staged bytes all still match.

use std::fs::File;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Location, Staged, Versioned, hidden_sibling, publish};

use super::ShardRecord;
use super::job::Job;
use super::parts::InputHash;

/// How far a run has come, and what it has counted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Position<Counts> {
    /// The finished parts of this shard.
    pub num_parts: usize,
    /// The hash of those parts.
    pub input: InputHash,
    /// The part after them, once it is begun. It may be a whole archive.
    pub open_part: Option<OpenPart>,
    pub num_rows: u64,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct OpenPart {
    pub hash: InputHash,
    pub num_rows_before: u64,
}

impl<Counts> Position<Counts> {
    pub(super) fn start(counts: Counts) -> Self {
        Self { num_parts: 0, input: InputHash::EMPTY, open_part: None, num_rows: 0, counts }
    }

    pub(super) fn finish_part(&mut self) {
        if let Some(part) = self.open_part.take() {
            self.input.add(part.hash);
            self.num_parts += 1;
        }
    }
}

/// A point that a run can go on from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Checkpoint<J: Job> {
    pub position: Position<J::Counts>,
    #[serde(flatten)]
    pub writers: J::Mark,
}

impl<J: Job> Checkpoint<J> {
    pub(super) fn new(position: &Position<J::Counts>, writer: &J::Writer) -> Self {
        Self { position: position.clone(), writers: J::mark(writer) }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Entry<J: Job> {
    pub options: J::Recipe,
    pub shard: Option<ShardRecord>,
    pub latest: Checkpoint<J>,
    /// Replacing the one damaged archive among many must not cost the work on those before it.
    pub before_open_part: Checkpoint<J>,
}

impl<J: Job> Versioned for Entry<J> {
    const FORMAT: &'static str = J::PROGRESS_FORMAT;
    const VERSION: u32 = J::PROGRESS_VERSION;
}

/// The journal of one output. Only the holder of that output's claim may use it.
pub(crate) struct Journal {
    file: Location,
    /// The output's tokens. The journal quotes rows, so it is as private as they are.
    tokens: Option<Location>,
    save_every: Option<f64>,
    opened: Instant,
    last_saved: Instant,
}

impl Journal {
    pub(crate) fn new(
        prefix: &Location,
        token_files: &[Location],
        save_every: Option<f64>,
    ) -> Self {
        let file = hidden_sibling(prefix, "progress").or_own_name();
        Self {
            file,
            tokens: most_private(token_files).cloned(),
            save_every,
            opened: Instant::now(),
            last_saved: Instant::now(),
        }
    }

    pub(crate) fn of(job: &impl Job, output: &Location, save_every: Option<f64>) -> Self {
        Self::new(&job.progress_name(output), &job.token_files(output), save_every)
    }

    /// Tells the user in `error` about any progress that is kept.
    pub(super) fn mention(&self, error: Error) -> Error {
        if self.exists() != Ok(true) {
            return error;
        }
        let folder = self.file.parent();
        let kept = format!("a rerun goes on from the progress kept in hidden files in `{folder}`");
        let hint = error.hint().map_or_else(|| kept.clone(), |hint| format!("{hint}; {kept}"));
        error.with_hint(hint)
    }

    /// Forgets an interrupted run, whose saved tokens a merge is about to write over.
    pub(crate) fn forget(&self) -> Result<()> {
        if self.exists()? { self.remove() } else { Ok(()) }
    }

    pub(super) fn exists(&self) -> Result<bool> {
        self.file.try_exists()
    }

    /// The last entry. One that is damaged, or is a colleague's private file, counts as none.
    pub(super) fn read<J: Job>(&self) -> Result<Option<Entry<J>>> {
        let is_private = |path| File::open(path).is_err_and(|it| it.kind() == PermissionDenied);
        match self.file.read() {
            Ok(text) => Ok(Entry::from_json(&text).ok()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(_) if self.file.local_path().is_some_and(is_private) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// By default a kill loses at most half of the work, and at most half a minute.
    pub(super) fn is_due(&self) -> bool {
        let saved_seconds = (self.last_saved - self.opened).as_secs_f64();
        let interval = self.save_every.unwrap_or(saved_seconds.clamp(1.0, 30.0));
        self.last_saved.elapsed().as_secs_f64() >= interval
    }

    pub(super) fn write<J: Job>(&mut self, entry: &Entry<J>) -> Result<()> {
        let mut staged = Staged::create(&self.file)?;
        self.tokens.iter().try_for_each(|tokens| staged.take_mode_of(tokens))?;
        staged.append(entry.to_json()?.as_bytes())?;
        publish([staged])?;
        self.last_saved = Instant::now();
        Ok(())
    }

    pub(super) fn remove(&self) -> Result<()> {
        // Staging it also clears away an entry that a kill left half written.
        let _staged = Staged::create(&self.file)?;
        self.file.remove_file()
    }
}

/// Of those `files` that exist, the one that the fewest may read. A file that holds data of them
/// all takes its permissions.
pub(crate) fn most_private<'a>(
    files: impl IntoIterator<Item = &'a Location>,
) -> Option<&'a Location> {
    let mode = |file: &Location| Some(file.local_path()?.metadata().ok()?.permissions().mode());
    let readers = files.into_iter().filter_map(|file| Some((mode(file)?, file)));
    readers.min_by_key(|(mode, _)| (mode & 0o004, mode & 0o040)).map(|(_, file)| file)
}
