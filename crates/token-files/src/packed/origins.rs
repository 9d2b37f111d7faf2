//! The row that each sample was made from.
//!
//! The table follows the packs in the same file, where no other program looks. The file's checksum
//! does not cover it, so the fingerprint of the packs does not depend on line numbers.
//!
//! ```text
//! packs     two u64 for every pack: the sequences before it, and the low half of its origins' hash
//! total     u64: all sequences
//! origins   u64 for every sequence: its file in the high 24 bits, and its line in the low 40
//! ```

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, OpenFile, Staged};

use super::Checksum;

const LINE_BITS: u32 = 40;

/// The number of an input file and a line in it, in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileLine(pub u64);

impl FileLine {
    /// The most input files that can be told apart.
    pub const MAX_FILES: usize = 1 << (u64::BITS - LINE_BITS);
    const MAX_LINE: u64 = (1 << LINE_BITS) - 1;

    /// Line `line` of the file with the number `file`.
    pub fn new(file: usize, line: u64) -> Self {
        Self((file as u64) << LINE_BITS | line.min(Self::MAX_LINE))
    }

    /// The number of the file.
    pub fn file(self) -> usize {
        (self.0 >> LINE_BITS) as usize
    }

    /// The line, counted from 1.
    pub fn line(self) -> u64 {
        self.0 & Self::MAX_LINE
    }
}

/// The names of a job's sources and input files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputNames {
    /// The name of each source.
    pub sources: Vec<String>,
    /// For each file, the number of its source, and its name.
    pub files: Vec<(usize, String)>,
}

/// Where a row is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowOrigin {
    /// The name of its source.
    pub source: String,
    /// Its file, as that was called when it was read.
    pub file: String,
    /// Its line, or its number if the file has no lines. Both count from 1.
    pub line: u64,
}

impl std::fmt::Display for RowOrigin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        if self.source == self.file { Ok(()) } else { write!(f, " ({})", self.source) }
    }
}

impl InputNames {
    /// The number of the source of `file`.
    pub fn source_of(&self, file: usize) -> Result<usize> {
        let source = self.files.get(file).map(|it| it.0).filter(|&it| it < self.sources.len());
        source.ok_or_else(damaged)
    }

    /// The row at `place`.
    pub fn origin(&self, place: FileLine) -> Result<RowOrigin> {
        let source = self.sources[self.source_of(place.file())?].clone();
        Ok(RowOrigin { source, file: self.files[place.file()].1.clone(), line: place.line() })
    }
}

/// The origins of all samples of a file that is being written.
pub struct OriginTable {
    names: InputNames,
    packs: Vec<u8>,
    origins: Vec<u8>,
}

impl OriginTable {
    /// An empty table with room for `num_samples`.
    pub fn new(names: InputNames, num_samples: usize) -> Self {
        Self { names, packs: Vec::new(), origins: Vec::with_capacity(8 * num_samples) }
    }

    /// Adds the origins of the next pack's sequences.
    pub fn push(&mut self, samples: impl Iterator<Item = FileLine>) {
        let start = self.origins.len();
        samples.for_each(|it| self.origins.extend(it.0.to_le_bytes()));
        self.packs.extend((start as u64 / 8).to_le_bytes());
        self.packs.extend((Fingerprint::of(&self.origins[start..]).0 as u64).to_le_bytes());
    }

    pub(super) fn write(self, file: &mut Staged) -> Result<OriginsRecord> {
        let (start, mut hasher) = (file.num_bytes(), trainio_store::Hasher::new());
        for bytes in
            [&self.packs[..], &(self.origins.len() as u64 / 8).to_le_bytes(), &self.origins]
        {
            hasher.update(bytes);
            file.append(bytes)?;
        }
        let table = Checksum { num_bytes: file.num_bytes() - start, fingerprint: hasher.finish() };
        Ok(OriginsRecord { names: self.names, start, table })
    }
}

/// Where a file's table of origins is, and the names that its numbers stand for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OriginsRecord {
    /// The sources and files.
    #[serde(flatten)]
    pub names: InputNames,
    /// The table's first byte.
    pub start: u64,
    /// Its size and hash.
    pub table: Checksum,
}

impl OriginsRecord {
    pub(super) fn is_intact(&self, file: &OpenFile, progress: &dyn Progress) -> Result<bool> {
        self.table.matches_from(self.start, file, progress)
    }

    /// The origins of the samples in pack `number` of `num_packs`.
    pub(super) fn read(
        &self,
        file: &OpenFile,
        number: u64,
        num_packs: u64,
    ) -> Result<Vec<FileLine>> {
        let offset = |num_words: u64| self.start.saturating_add(num_words.saturating_mul(8));
        let mut entry = [[0; 8]; 3];
        file.read_into(offset(number.saturating_mul(2)), entry.as_flattened_mut())?;
        let [first, hash, end] = entry.map(u64::from_le_bytes);
        let [first, end] = [first, end].map(|sample| {
            offset(num_packs.saturating_mul(2).saturating_add(sample).saturating_add(1))
        });
        let bytes = file.read_range(first..end).map_err(|error| match error.kind() {
            trainio_core::ErrorKind::BadInput => damaged(),
            _ => error,
        })?;
        if Fingerprint::of(&bytes).0 as u64 != hash {
            return Err(damaged());
        }
        Ok(bytes.as_chunks().0.iter().map(|&word| FileLine(u64::from_le_bytes(word))).collect())
    }
}

fn damaged() -> Error {
    Error::bad_input("the origins of the samples are damaged")
        .with_hint("copy or write the file again")
}
