//! The progress of a run, saved now and then so that a killed one can go on.
//!
//! The tokens stay in the staged output; the journal only says how much of it is good. It is
//! believed only if the options, the parts already read and the staged bytes all still match.

use std::fs::File;
use std::io::ErrorKind::PermissionDenied;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use trainio_core::{ErrorKind, Result};
use trainio_corpus::indexed::{SavedWriter, TokenWriter};
use trainio_rows::SkippedRows;
use trainio_store::{Location, Staged, Versioned, publish};

use super::plan::Recipe;
use super::{ShardRecord, Tally};
use crate::parts::InputHash;

/// How far a run has come, and what it has counted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Position {
    /// The finished parts of this shard.
    pub num_parts: usize,
    /// The hash of those parts.
    pub input: InputHash,
    /// The part after them, once it is begun. It may be a whole archive.
    pub open_part: Option<OpenPart>,
    pub num_rows: u64,
    /// One for each key.
    pub tallies: Vec<Tally>,
    pub skipped: SkippedRows,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct OpenPart {
    pub hash: InputHash,
    pub num_rows_before: u64,
}

impl Position {
    pub fn start(num_keys: usize) -> Self {
        Self {
            num_parts: 0,
            input: InputHash::EMPTY,
            open_part: None,
            num_rows: 0,
            tallies: vec![Tally::default(); num_keys],
            skipped: SkippedRows::default(),
        }
    }

    pub fn finish_part(&mut self) {
        if let Some(part) = self.open_part.take() {
            self.input.add(part.hash);
            self.num_parts += 1;
        }
    }
}

/// A place that a run can go on from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub position: Position,
    pub writers: Vec<SavedWriter>,
}

impl Checkpoint {
    pub fn new(position: &Position, writers: &[TokenWriter]) -> Self {
        Self {
            position: position.clone(),
            writers: writers.iter().map(TokenWriter::mark).collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub options: Recipe,
    pub shard: Option<ShardRecord>,
    pub latest: Checkpoint,
    /// Replacing the one damaged archive among many must not cost the work on those before it.
    pub before_open_part: Checkpoint,
}

impl Entry {
    /// Whether a job with these options would have come to the same place.
    pub fn suits(&self, options: &Recipe, shard: Option<ShardRecord>) -> bool {
        let Self { latest, before_open_part, .. } = self;
        let has_every_key = |Checkpoint { position, writers }: &Checkpoint| {
            [writers.len(), position.tallies.len()] == [options.json_keys.len(); 2]
        };
        self.options.leads_to_same(options, &latest.position.skipped)
            && self.shard == shard
            && has_every_key(latest)
            && has_every_key(before_open_part)
    }
}

impl Versioned for Entry {
    const FORMAT: &'static str = "trainio.tokenize-progress";
    const VERSION: u32 = 1;
}

/// The journal of one output. Only the holder of that output's claim may use it.
pub(super) struct Journal {
    file: Location,
    /// The output's tokens. The journal quotes rows, so it is as private as they are.
    bin: Location,
    save_every: Option<f64>,
    opened: Instant,
    last_saved: Instant,
}

impl Journal {
    pub fn new(prefix: &Location, save_every: Option<f64>) -> Self {
        let file = prefix.parent().join(format!(".{}.progress", prefix.file_name())).or_own_name();
        Self {
            file,
            bin: prefix.with_suffix(".bin"),
            save_every,
            opened: Instant::now(),
            last_saved: Instant::now(),
        }
    }

    pub fn folder(&self) -> Location {
        self.file.parent()
    }

    pub fn exists(&self) -> Result<bool> {
        self.file.try_exists()
    }

    /// The last entry. One that is damaged, or is a colleague's private file, counts as none.
    pub fn read(&self) -> Result<Option<Entry>> {
        let is_private = |path| File::open(path).is_err_and(|it| it.kind() == PermissionDenied);
        match self.file.read() {
            Ok(text) => Ok(Entry::from_json(&text).ok()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(_) if self.file.local_path().is_some_and(is_private) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// By default a kill loses at most half of the work, and at most half a minute.
    pub fn is_due(&self) -> bool {
        let saved_seconds = (self.last_saved - self.opened).as_secs_f64();
        let interval = self.save_every.unwrap_or(saved_seconds.clamp(1.0, 30.0));
        self.last_saved.elapsed().as_secs_f64() >= interval
    }

    pub fn write(&mut self, entry: &Entry) -> Result<()> {
        let mut staged = Staged::create(&self.file)?;
        staged.take_mode_of(&self.bin)?;
        staged.append(entry.to_json()?.as_bytes())?;
        publish([staged])?;
        self.last_saved = Instant::now();
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        // Staging it also clears away an entry that a kill left half written.
        let _staged = Staged::create(&self.file)?;
        self.file.remove_file()
    }
}
