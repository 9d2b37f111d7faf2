//! Packs read by number, from one file or from several taken as one.

use std::borrow::Cow;
use std::sync::Arc;

use trainio_core::display::counted;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::{Fingerprint, Hasher, Location, Source, expand};

use super::npy::{self, NpyReader};
use super::parquet::{self, Cursors, ParquetReader, Positions};
use super::{Checksum, Format, Pack, PackedRecord};

/// Files beyond these are opened for each read, to stay under the limit on descriptors.
const MAX_OPEN_FILES: usize = 128;

/// Packed files of ours, NeMo's, Bridge's or TRL's. No pickle is run and no file is loaded whole.
///
/// Clones share one index. Threads and forked processes may read at the same time.
#[derive(Clone)]
pub struct PackedFile(Arc<Shared>);

struct Shared {
    parts: Vec<Part>,
    /// The number of packs through each part.
    part_ends: Vec<u64>,
    record: Option<PackedRecord>,
    cursors: Cursors,
}

pub(super) struct Part {
    pub location: Location,
    pub record: Option<PackedRecord>,
    pub checksum: Option<Checksum>,
    pub num_packs: u64,
    pub fingerprint: Fingerprint,
    /// Whether the user named this very file, rather than a folder or glob that holds it.
    pub is_named: bool,
    absolute: Location,
    source: Option<Source>,
    num_bytes: u64,
    reader: Reader,
}

enum Reader {
    Npy(NpyReader),
    Parquet(Box<ParquetReader>),
}

impl PackedFile {
    /// Opens a file, a glob, or a folder of `.parquet` and `.pq` files, in the order of names.
    pub fn open(pattern: &str) -> Result<Self> {
        Self::open_all(&[pattern])
    }

    /// Opens what each of `patterns` stands for, in order.
    ///
    /// A folder or glob is refused if its files repeat data, lack shards, or mix training with
    /// validation data. Files that are named one by one are taken as meant.
    pub fn open_all(patterns: &[impl AsRef<str>]) -> Result<Self> {
        Self::open_with_progress(patterns, &Silent)
    }

    /// [`PackedFile::open_all`], where the scan of a foreign `.npy` is shown and can be cancelled.
    pub fn open_with_progress(
        patterns: &[impl AsRef<str>],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let file = Self::open_to_inspect(patterns, progress)?;
        file.check_source(progress).map(|()| file)
    }

    /// Opens all that `patterns` stand for, even files that should not be trained on together.
    pub fn open_to_inspect(patterns: &[impl AsRef<str>], progress: &dyn Progress) -> Result<Self> {
        let mut parts: Vec<Part> = Vec::new();
        for pattern in patterns {
            let literal = Location::parse(pattern.as_ref())?;
            for location in find_files(pattern.as_ref())? {
                let is_named = location == literal;
                let part = Part::open(location, parts.len() < MAX_OPEN_FILES, progress)?;
                parts.push(Part { is_named, ..part });
            }
        }
        let first = parts.first().ok_or_else(|| Error::usage("no packed file was named"))?;
        let recorded = parts.iter().find(|part| part.record.is_some()).unwrap_or(first);
        for part in &parts {
            part.check_fits(first)?;
            part.check_fits(recorded)?;
        }
        let part_ends = parts.iter().scan(0u64, |end, part| {
            *end = end.saturating_add(part.num_packs);
            Some(*end)
        });
        let (part_ends, record) = (part_ends.collect(), joint_record(&parts));
        Ok(Self(Arc::new(Shared { parts, part_ends, record, cursors: Cursors::default() })))
    }

    /// The number of packs in all files.
    pub fn num_packs(&self) -> u64 {
        self.0.part_ends.last().copied().unwrap_or(0)
    }

    /// The format of the files.
    pub fn layout(&self) -> Format {
        self.0.parts[0].layout()
    }

    /// How the packs were made, if we wrote every file. With several files, the counts and the
    /// pack size cover them all, and the job is the first one's.
    pub fn record(&self) -> Option<&PackedRecord> {
        self.0.record.as_ref()
    }

    /// The record of each file that has one.
    pub fn records(&self) -> impl Iterator<Item = &PackedRecord> {
        self.0.parts.iter().filter_map(|part| part.record.as_ref())
    }

    /// Whether every file is the validation file of a packing job.
    pub fn is_validation(&self) -> bool {
        let side = |part: &Part| part.record.as_ref()?.validation_side();
        self.0.parts.iter().all(|part| side(part) == Some(true))
    }

    /// The files in order, by names that do not depend on the working folder.
    pub fn files(&self) -> impl ExactSizeIterator<Item = &Location> {
        self.0.parts.iter().map(|part| &part.absolute)
    }

    /// The size of all files.
    pub fn num_bytes(&self) -> u64 {
        self.0.parts.iter().map(|part| part.num_bytes).sum()
    }

    /// A hash of the content. Parquet that we did not write is sampled rather than read.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        self.0.parts.iter().for_each(|part| hasher.update(&part.fingerprint.0.to_le_bytes()));
        hasher.finish()
    }

    /// Pack `number`, counted from 0.
    pub fn pack(&self, number: u64) -> Result<Pack> {
        let Shared { parts, part_ends, .. } = &*self.0;
        let part_number = part_ends.partition_point(|&end| end <= number);
        let Some(part) = parts.get(part_number) else {
            let packs = counted(self.num_packs(), "pack");
            let message = format!("there is no pack {number} among {packs}, counted from 0");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        };
        self.pack_of_part(part_number, number - (part_ends[part_number] - part.num_packs))
    }

    pub(super) fn pack_of_part(&self, part_number: usize, row: u64) -> Result<Pack> {
        let (part, cursors) = (&self.0.parts[part_number], &self.0.cursors);
        let source = part.source()?;
        let pack = match &part.reader {
            Reader::Npy(reader) => reader.pack(&source, row),
            Reader::Parquet(reader) => reader.pack(&source, row, part_number, cursors),
        };
        pack.map_err(|error| error.at(format!("`{}`, pack {row}", part.location)))
    }

    pub(super) fn parts(&self) -> &[Part] {
        &self.0.parts
    }
}

impl Part {
    fn open(location: Location, keep_open: bool, progress: &dyn Progress) -> Result<Self> {
        let source = location.open()?;
        let (num_packs, record, checksum, reader) = if npy::is_npy(&source)? {
            let reader = NpyReader::open(&source, progress)?;
            (reader.num_packs, npy::read_record(&source)?, reader.checksum, Reader::Npy(reader))
        } else if source.read_range(0..source.num_bytes().min(4))? == parquet::MAGIC {
            let (reader, record) = ParquetReader::open(&source)?;
            let checksum = record.as_ref().map(|record| record.checksum);
            (reader.num_packs(), record, checksum, Reader::Parquet(Box::new(reader)))
        } else {
            return Err(Error::bad_input(format!("`{location}` is neither a `.npy` nor Parquet"))
                .with_hint("`trainio pack` makes a packed file from rows of text"));
        };
        let fingerprint = match (checksum, &reader) {
            (_, Reader::Npy(reader)) => reader.fingerprint,
            (Some(checksum), _) => checksum.fingerprint,
            (None, Reader::Parquet(_)) => ParquetReader::sampled_fingerprint(&source)?,
        };
        let (absolute, num_bytes) = (location.absolute()?, source.num_bytes());
        // An object takes no descriptor.
        let source = (keep_open || !location.is_local()).then_some(source);
        Ok(Self {
            location,
            record,
            checksum,
            num_packs,
            is_named: false,
            absolute,
            source,
            num_bytes,
            fingerprint,
            reader,
        })
    }

    pub fn source(&self) -> Result<Cow<'_, Source>> {
        if let Some(source) = &self.source {
            return Ok(Cow::Borrowed(source));
        }
        let source = self.absolute.open()?;
        if source.num_bytes() != self.num_bytes {
            return Err(Error::bad_input(format!(
                "`{}` changed after it was opened",
                self.location
            )));
        }
        Ok(Cow::Owned(source))
    }

    /// A reader of the `position_ids` column, if the file has one.
    pub fn positions(&self) -> Option<Positions<'_>> {
        match &self.reader {
            Reader::Npy(_) => None,
            Reader::Parquet(reader) => reader.positions(),
        }
    }

    pub fn layout(&self) -> Format {
        match &self.reader {
            Reader::Npy(_) => Format::Nemo,
            Reader::Parquet(reader) => reader.layout,
        }
    }

    fn check_fits(&self, other: &Self) -> Result<()> {
        let difference = match self.record.as_ref().zip(other.record.as_ref()) {
            _ if self.layout() != other.layout() => "format",
            Some((a, b)) if a.tokenizer_fingerprint != b.tokenizer_fingerprint => "tokenizer",
            Some((a, b)) if (a.pad_id, a.pad_multiple) != (b.pad_id, b.pad_multiple) => "padding",
            _ => return Ok(()),
        };
        let (this, that) = (&self.location, &other.location);
        Err(Error::bad_input(format!("`{this}` and `{that}` differ in their {difference}"))
            .with_hint("open them separately, or pack them with the same options"))
    }
}

fn find_files(pattern: &str) -> Result<Vec<Location>> {
    let has_ending = |file: &Location, endings: &[&str]| {
        file.extension().is_some_and(|ending| endings.contains(&ending.as_str()))
    };
    let mut files = expand(pattern, &mut |file| has_ending(file, &["parquet", "pq"]))?;
    if !Location::parse(pattern)?.try_exists()? {
        // A glob such as `train*` also matches sidecars and metadata.
        files.retain(|file| has_ending(file, &["parquet", "pq", "npy"]));
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, format!("`{pattern}` holds no packed file"))
            .with_hint("name a `.npy` or Parquet file, a glob of them, or a folder of Parquet"));
    }
    Ok(files)
}

fn joint_record(parts: &[Part]) -> Option<PackedRecord> {
    let mut joint = parts[0].record.clone()?;
    for part in &parts[1..] {
        let record = part.record.as_ref()?;
        joint.counts.merge(&record.counts);
        joint.pack_size = joint.pack_size.max(record.pack_size);
    }
    Some(joint)
}
