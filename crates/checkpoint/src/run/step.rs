//! A published step and its manifest.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result, Silent, Unit, parallel};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use super::{list, step_folder};
use crate::damage::{damaged, is_damage};
use crate::formats::dcp::INDEX;

pub(crate) const MANIFEST: &str = "trainio.json";
/// In an object store, a new index has this prefix until it has been copied to `.metadata`.
pub(super) const PENDING_INDEX: &str = ".index-";

/// Named numbers that were saved with a step. JSON has no NaN or infinity, so those are `None`.
pub type Metrics = BTreeMap<String, Option<f64>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FileRecord {
    num_bytes: u64,
    xxh3: Fingerprint,
    /// The file's ETag or `ctime`, which changes with any write. If it still matches, the file is
    /// known to be unchanged without hashing it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stamp: Option<String>,
}

impl FileRecord {
    pub(super) fn of(file: &Staged) -> Self {
        Self { num_bytes: file.num_bytes(), xxh3: file.fingerprint(), stamp: None }
    }

    pub(super) fn of_bytes(content: &[u8]) -> Self {
        Self { num_bytes: content.len() as u64, xxh3: Fingerprint::of(content), stamp: None }
    }
}

/// What a step's manifest says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// The step number.
    #[serde(rename = "step")]
    pub number: u64,
    /// The number of ranks that saved it.
    pub world_size: usize,
    /// The metrics by which retention can rank steps.
    pub metrics: Metrics,
    /// The id of the attempt that saved it. Steps of format version 1 all have the empty id.
    #[serde(default)]
    pub(super) attempt: String,
    /// The last step of each earlier attempt that led to this one.
    #[serde(default)]
    pub(super) continues: BTreeMap<String, u64>,
    pub(super) files: BTreeMap<String, FileRecord>,
    #[serde(skip)]
    pub(super) folder: Option<Location>,
    /// The index's temporary name, if a replacement has not yet copied it to `.metadata`.
    #[serde(skip)]
    pending_index: Option<String>,
}

impl Versioned for Step {
    const FORMAT: &'static str = "trainio.step";
    const VERSION: u32 = 2;
}

impl Step {
    pub(super) fn new(number: u64, world_size: usize, files: BTreeMap<String, FileRecord>) -> Self {
        let (metrics, attempt, continues, folder, pending_index) = Default::default();
        Self { number, world_size, metrics, attempt, continues, files, folder, pending_index }
    }

    /// Reads the manifest of a step, and checks the index and the size of every file against it.
    pub fn read(run: &Location, number: u64) -> Result<Self> {
        let folder = step_folder(run, number);
        let name = folder.to_string();
        let Some(step) = Self::within(&folder)? else {
            return Err(match folder.try_exists()? {
                true => damaged(&name, format!("it lacks `{MANIFEST}`")),
                false => Error::new(ErrorKind::NotFound, format!("`{name}` does not exist")),
            });
        };
        if step.number != number {
            return Err(damaged(&name, format!("it holds step {}", step.number)));
        }
        Ok(step)
    }

    /// Reads and checks the manifest in any folder, as [`Step::read`] does. `None` if there is
    /// none.
    pub(crate) fn within(folder: &Location) -> Result<Option<Self>> {
        let Some(mut step) = Self::manifest(folder)? else { return Ok(None) };
        // In an object store, one listing replaces a separate request for each file.
        let listed = if folder.is_local() { BTreeMap::new() } else { statuses(folder)? };
        let check = |name: &str, record: &FileRecord, is_hashed: bool| {
            let file = folder.join(name);
            let len = match listed.get(name) {
                Some(status) => status.num_bytes,
                None if file.try_exists()? => file.open()?.num_bytes(),
                None => {
                    return Err(Error::bad_input(format!("`{folder}` lacks its file `{name}`"))
                        .with_hint("copy or download the whole folder"));
                }
            };
            if len != record.num_bytes {
                let cause = format!("it has {len} bytes, and was saved with {}", record.num_bytes);
                return Err(damaged(&file.to_string(), cause));
            }
            if is_hashed { check_hash(&file, record, &Silent) } else { Ok(()) }
        };
        for (name, record) in &step.files {
            match check(name, record, name == INDEX) {
                Err(error) if name == INDEX && is_damage(&error) => {
                    let names = list(folder)?.into_iter().map(|file| file.file_name());
                    for pending in names.filter(|it| it.starts_with(PENDING_INDEX)) {
                        match check(&pending, record, true) {
                            Err(other) if is_damage(&other) => {}
                            checked => step.pending_index = Some(checked.map(|()| pending)?),
                        }
                    }
                    step.pending_index.as_ref().ok_or(error)?;
                }
                checked => checked?,
            }
        }
        Ok(Some(step))
    }

    /// Reads the manifest in `folder`, without checking the files that it lists.
    pub(super) fn manifest(folder: &Location) -> Result<Option<Self>> {
        Self::from_file(&folder.join(MANIFEST), folder)
    }

    /// The manifest in `file`, which describes `folder`. `None` if there is no such file.
    pub(super) fn from_file(file: &Location, folder: &Location) -> Result<Option<Self>> {
        if !file.try_exists()? {
            return Ok(None);
        }
        let step = Self::from_json(&file.read()?).map_err(|it| it.at(format!("`{file}`")))?;
        let is_outside =
            |name: &&String| name.contains(['/', '\0']) || ["", ".", ".."].contains(&name.as_str());
        if let Some(name) = step.files.keys().find(is_outside) {
            let message = format!("`{file}` names the file `{name}`, which is outside the folder");
            return Err(Error::bad_input(message));
        }
        Ok(Some(Self { folder: Some(folder.clone()), ..step }))
    }

    /// A hash that identifies this particular save of the step. Adding metrics does not change it.
    pub fn identity(&self) -> Fingerprint {
        let files = self.files.iter().map(|(name, record)| format!("/{name}/{}", record.xxh3));
        Fingerprint::of((self.attempt.clone() + &files.collect::<String>()).as_bytes())
    }

    pub(super) fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.pending_index.as_deref().filter(|_| name == INDEX).unwrap_or(name)
    }

    /// Reads one rank's share of the files, given as `(rank, world_size)`, and checks their hashes.
    pub fn check_content(
        &self,
        (rank, world_size): (usize, usize),
        progress: &dyn Progress,
    ) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let share = || self.files.iter().skip(rank).step_by(world_size.max(1));
        progress.begin("hashing", Some(share().map(|(_, it)| it.num_bytes).sum()), Unit::Bytes);
        let check = |(): &mut (), (name, record): (&String, _)| {
            check_hash(&folder.join(self.stored_name(name)), record, progress)
        };
        parallel::for_each_ordered(parallel::num_workers(None)?, share().map(Ok), || (), check, Ok)
    }

    /// Records the stamp that each file has in `folder`.
    pub(super) fn stamp_files(&mut self, folder: &Location) -> Result<()> {
        let mut found = statuses(folder)?;
        for (name, record) in &mut self.files {
            record.stamp = found.remove(name).and_then(|status| status.stamp);
        }
        Ok(())
    }

    /// The recorded files that are still as they were written. Only those may be deleted.
    ///
    /// A file is hashed only if its stamp differs, as after the run was copied.
    pub(super) fn unchanged_files(&self) -> Result<Vec<String>> {
        let Some(folder) = &self.folder else { return Ok(Vec::new()) };
        let (found, mut unchanged) = (statuses(folder)?, Vec::new());
        for (name, record) in &self.files {
            if let Some(status) = found.get(name).filter(|it| it.num_bytes == record.num_bytes)
                && (status.stamp.is_some() && status.stamp == record.stamp
                    || folder.join(name).open()?.fingerprint(&Silent)? == record.xxh3)
            {
                unchanged.push(name.clone());
            }
        }
        Ok(unchanged)
    }
}

fn check_hash(file: &Location, record: &FileRecord, progress: &dyn Progress) -> Result<()> {
    match file.open()?.fingerprint(progress)? == record.xxh3 {
        true => Ok(()),
        false => Err(damaged(&file.to_string(), "its bytes are not those that were saved")),
    }
}

struct Status {
    num_bytes: u64,
    /// An object's ETag, or a local file's `ctime`, which no program can set back.
    stamp: Option<String>,
}

/// The regular files in a folder, by name. Symlinks are left out, because only the user makes them.
fn statuses(folder: &Location) -> Result<BTreeMap<String, Status>> {
    let mut found = BTreeMap::new();
    if !folder.is_local() {
        let entries = if folder.try_exists()? { folder.entries()? } else { Vec::new() };
        for entry in entries.into_iter().filter(|entry| !entry.is_folder) {
            let status = Status { num_bytes: entry.num_bytes, stamp: entry.version };
            found.insert(entry.location.file_name(), status);
        }
        return Ok(found);
    }
    for file in list(folder)? {
        if let Some(it) = own_metadata(&file)?.filter(fs::Metadata::is_file) {
            let stamp = Some(format!("{}.{:09}", it.ctime(), it.ctime_nsec()));
            found.insert(file.file_name(), Status { num_bytes: it.len(), stamp });
        }
    }
    Ok(found)
}

/// Whether this is a symbolic link, wherever it leads.
pub(super) fn is_link(entry: &Location) -> Result<bool> {
    Ok(own_metadata(entry)?.is_some_and(|it| it.is_symlink()))
}

/// The status of a local entry itself, with no link followed. `None` if there is none.
fn own_metadata(entry: &Location) -> Result<Option<fs::Metadata>> {
    match entry.local_path().map(fs::symlink_metadata).transpose() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map_err(|cause| Error::io("examine", entry, cause)),
    }
}
