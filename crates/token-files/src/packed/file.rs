//! Reads packs by index, from one file or from several concatenated files.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use trainio_core::display::counted;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};
use trainio_store::{Fingerprint, Hasher, Location, OpenFile, Prefetch, expand};

use super::npy::{self, NpyReader};
use super::parquet::{self, Cursors, ParquetReader, Positions};
use super::{Checksum, Layout, OriginsRecord, Pack, PackedRecord, RowOrigin};

/// The first bytes of a file that `pack --shard` wrote.
pub const SHARD_MAGIC: &[u8; 16] = b"trainio.samples\n";

/// Files beyond these are opened for each read, to stay under the limit on descriptors.
const MAX_OPEN_FILES: usize = 128;

/// Packed files from trainio, NeMo, Bridge or TRL. No pickle is run and no file is loaded whole.
///
/// Clones share one index. Threads and forked processes may read at the same time.
#[derive(Clone)]
pub struct PackedFile(Arc<Shared>);

struct Shared {
    parts: Vec<Arc<Part>>,
    /// The cumulative number of packs at the end of each part.
    part_ends: Vec<u64>,
    record: Option<PackedRecord>,
    is_remote: bool,
    cursors: Cursors,
}

pub(super) struct Part {
    pub location: Location,
    pub record: Option<PackedRecord>,
    pub checksum: Option<Checksum>,
    pub num_packs: u64,
    pub fingerprint: Fingerprint,
    /// Whether the user named this file itself, rather than a folder or glob that holds it.
    pub is_named: bool,
    absolute: Location,
    source: Option<OpenFile>,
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

    /// Opens the files that match each of `patterns`, in order.
    ///
    /// A folder or glob is refused if its files repeat data, lack shards, or mix training with
    /// validation data. Files that are named one by one are not checked.
    pub fn open_all(patterns: &[impl AsRef<str>]) -> Result<Self> {
        Self::open_with_progress(patterns, &Silent)
    }

    /// Like [`PackedFile::open_all`], with cancellable progress for scanning an unindexed `.npy`.
    pub fn open_with_progress(
        patterns: &[impl AsRef<str>],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let file = Self::open_to_inspect(patterns, progress)?;
        file.check_source(progress).map(|()| file)
    }

    /// Opens every file that matches `patterns`, even files that should not be trained on together.
    pub fn open_to_inspect(patterns: &[impl AsRef<str>], progress: &dyn Progress) -> Result<Self> {
        let mut parts = Vec::new();
        for pattern in patterns {
            let literal = Location::parse(pattern.as_ref())?;
            for location in find_files(pattern.as_ref())? {
                let is_named = location == literal;
                let part = Part::open(location, parts.len() < MAX_OPEN_FILES, progress)?;
                parts.push(Arc::new(Part { is_named, ..part }));
            }
        }
        Self::of_parts(parts)
    }

    /// The packs of all `files` in order. They must agree in format, tokenizer and padding.
    pub fn joined<'a>(files: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        Self::of_parts(files.into_iter().flat_map(|file| file.0.parts.clone()).collect())
    }

    /// Whether the first file of `pattern` is meant to hold packs, even if it is damaged.
    pub fn looks_packed(pattern: &str) -> bool {
        let is_packed = |file: &Location| {
            let source = file.open()?;
            let start = source.read_range(0..source.num_bytes().min(SHARD_MAGIC.len() as u64))?;
            Ok::<_, Error>(match start.starts_with(parquet::MAGIC) {
                true => parquet::has_packed_columns(&source)?,
                false => {
                    file.extension().is_some_and(|it| it == "npy" || it == "parquet")
                        || start == SHARD_MAGIC
                        || npy::is_npy(&source)?
                }
            })
        };
        find_files(pattern).is_ok_and(|files| is_packed(&files[0]).unwrap_or(true))
    }

    fn of_parts(parts: Vec<Arc<Part>>) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::usage("no packed file was named"))?;
        let recorded = parts.iter().find(|part| part.record.is_some()).unwrap_or(first);
        for part in &parts {
            part.check_compatible(first)?;
            part.check_compatible(recorded)?;
        }
        let part_ends = parts.iter().scan(0u64, |end, part| {
            *end = end.saturating_add(part.num_packs);
            Some(*end)
        });
        let (part_ends, record) = (part_ends.collect(), merged_record(&parts));
        let is_remote = parts.iter().any(|part| !part.location.is_local());
        Ok(Self(Arc::new(Shared {
            parts,
            part_ends,
            record,
            is_remote,
            cursors: Cursors::default(),
        })))
    }

    /// The number of packs in all files.
    pub fn num_packs(&self) -> u64 {
        self.0.part_ends.last().copied().unwrap_or(0)
    }

    /// The format of the files.
    pub fn layout(&self) -> Layout {
        self.0.parts[0].layout()
    }

    /// How the packs were made, if trainio wrote every file. With several files, the counts and the
    /// pack size cover them all, and the job is that of the first file.
    pub fn record(&self) -> Option<&PackedRecord> {
        self.0.record.as_ref()
    }

    /// The metadata of each file that has any.
    pub fn records(&self) -> impl Iterator<Item = &PackedRecord> {
        self.0.parts.iter().filter_map(|part| part.record.as_ref())
    }

    /// Whether every file is the validation file of a packing job.
    pub fn is_validation(&self) -> bool {
        let side = |part: &Arc<Part>| part.record.as_ref()?.validation_side();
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

    /// A hash of the content. Parquet from another tool is sampled rather than read in full.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        self.0.parts.iter().for_each(|part| hasher.update(&part.fingerprint.0.to_le_bytes()));
        hasher.finish()
    }

    /// Whether any of the files is in an object store or on a web server.
    pub fn is_remote(&self) -> bool {
        self.0.is_remote
    }

    /// Pack `number`, counted from 0.
    pub fn pack(&self, number: u64) -> Result<Pack> {
        let (part_number, row) = self.locate(number)?;
        self.pack_of_part(part_number, row)
    }

    /// The row that each sequence of pack `number` was made from, if the file records that.
    pub fn origins(&self, number: u64) -> Result<Option<Vec<RowOrigin>>> {
        let (part_number, row) = self.locate(number)?;
        let part = &self.0.parts[part_number];
        let read = |record: &OriginsRecord| {
            let places = record.read(&*part.source()?, row, part.num_packs)?;
            places.into_iter().map(|place| record.names.origin(place)).collect::<Result<_>>()
        };
        part.origins().map(read).transpose().map_err(|error| part.at_pack(error, row))
    }

    /// The names of the samples' sources, each once. A file that records no origins is one source,
    /// under its own name.
    pub fn source_names(&self) -> Vec<String> {
        let names = self.0.parts.iter().flat_map(|part| match part.origins() {
            Some(record) => record.names.sources.iter().map(|it| part.source_name(it)).collect(),
            None => vec![part.absolute.to_string()],
        });
        let mut seen = HashSet::new();
        names.filter(|name| seen.insert(name.clone())).collect()
    }

    /// The source of each sequence in pack `number`, as [`Self::source_names`] has it.
    pub fn sources(&self, number: u64, num_sequences: usize) -> Result<Vec<String>> {
        let part = &self.0.parts[self.locate(number)?.0];
        Ok(match self.origins(number)? {
            Some(origins) => {
                origins.iter().map(|origin| part.source_name(&origin.source)).collect()
            }
            None => vec![part.absolute.to_string(); num_sequences],
        })
    }

    /// Starts to fetch pack `number`, if it is in a remote file.
    pub fn prefetch(&self, number: u64) -> Result<Prefetch> {
        let (part_number, row) = self.locate(number)?;
        let part = &self.0.parts[part_number];
        match (part.source.as_ref().filter(|_| !part.location.is_local()), &part.reader) {
            (None, _) => Ok(Prefetch::default()),
            (Some(source), Reader::Npy(reader)) => reader.prefetch(source, row),
            (Some(source), Reader::Parquet(reader)) => reader.prefetch(source, row),
        }
    }

    /// Waits for the [prefetch](PackedFile::prefetch) of pack `number`.
    pub fn wait_for(&self, number: u64, prefetch: &Prefetch) -> Result<()> {
        let (part_number, row) = self.locate(number)?;
        prefetch.wait().map_err(|error| self.0.parts[part_number].at_pack(error, row))
    }

    /// The number of the part that holds a pack, and its row there.
    fn locate(&self, number: u64) -> Result<(usize, u64)> {
        let Shared { parts, part_ends, .. } = &*self.0;
        let part_number = part_ends.partition_point(|&end| end <= number);
        let Some(part) = parts.get(part_number) else {
            let packs = counted(self.num_packs(), "pack");
            let message = format!("there is no pack {number} among {packs}, counted from 0");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        };
        Ok((part_number, number - (part_ends[part_number] - part.num_packs)))
    }

    pub(super) fn pack_of_part(&self, part_number: usize, row: u64) -> Result<Pack> {
        let (part, cursors) = (&self.0.parts[part_number], &self.0.cursors);
        let source = part.source()?;
        let pack = match &part.reader {
            Reader::Npy(reader) => reader.pack(&source, row),
            Reader::Parquet(reader) => reader.pack(&source, row, part_number, cursors),
        };
        pack.map_err(|error| part.at_pack(error, row))
    }

    pub(super) fn parts(&self) -> &[Arc<Part>] {
        &self.0.parts
    }
}

impl PackedRecord {
    /// The metadata of a file that trainio wrote and that still matches its checksum. `None` for a
    /// file that is missing, damaged or from another tool.
    pub fn of_intact_file(file: &Location) -> Result<Option<Self>> {
        let Some(record) = Self::of_file(file)? else { return Ok(None) };
        let file = file.open()?;
        let has_origins =
            record.origins.as_ref().map_or(Ok(true), |it| it.is_intact(&file, &Silent));
        Ok((has_origins? && record.checksum.matches_from(0, &file, &Silent)?).then_some(record))
    }

    /// [`PackedRecord::of_intact_file`] without reading the packs.
    pub(super) fn of_file(file: &Location) -> Result<Option<Self>> {
        let read = || {
            let source = file.open()?;
            match npy::is_npy(&source)? {
                true => npy::read_record(&source),
                false => parquet::read_record(&source),
            }
        };
        match read() {
            Err(error) if error.kind() != ErrorKind::Io => Ok(None),
            other => other,
        }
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
        } else if source.read_range(0..source.num_bytes().min(16))? == SHARD_MAGIC {
            return Err(Error::bad_input(format!("`{location}` is a shard, and has no packs yet"))
                .with_hint("give all shards of its job to `trainio merge`"));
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
        // A remote file uses no file descriptor, so it can always stay open.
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

    pub(super) fn source(&self) -> Result<Cow<'_, OpenFile>> {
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

    pub(super) fn origins(&self) -> Option<&OriginsRecord> {
        self.record.as_ref()?.origins.as_ref()
    }

    /// A name such as `<rows>` stands for other rows in each file.
    fn source_name(&self, recorded: &str) -> String {
        match recorded.starts_with("<rows") || recorded == "<stdin>" {
            true => format!("{recorded} in {}", self.absolute),
            false => recorded.to_owned(),
        }
    }

    pub(super) fn at_pack(&self, error: Error, row: u64) -> Error {
        error.at(format!("`{}`, pack {row}", self.location))
    }

    /// A reader of the `position_ids` column, if the file has one.
    pub(super) fn positions(&self) -> Option<Positions<'_>> {
        match &self.reader {
            Reader::Npy(_) => None,
            Reader::Parquet(reader) => reader.positions(),
        }
    }

    pub(super) fn layout(&self) -> Layout {
        match &self.reader {
            Reader::Npy(_) => Layout::Nemo,
            Reader::Parquet(reader) => reader.layout,
        }
    }

    fn check_compatible(&self, other: &Self) -> Result<()> {
        let difference = match self.record.as_ref().zip(other.record.as_ref()) {
            _ if self.layout().task() != other.layout().task() => "task",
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

fn merged_record(parts: &[Arc<Part>]) -> Option<PackedRecord> {
    let mut joint = parts[0].record.clone()?;
    for part in &parts[1..] {
        let record = part.record.as_ref()?;
        joint.counts.merge(&record.counts);
        joint.pack_size = joint.pack_size.max(record.pack_size);
    }
    Some(joint)
}
