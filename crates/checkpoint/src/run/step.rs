//! A published step and its manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainio_core::{Progress, Result, Silent, Unit, parallel};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use super::step_folder;
use crate::damaged;
use crate::folder::Folder;
use crate::formats::dcp::INDEX;

pub(crate) const MANIFEST: &str = "trainio.json";

/// Named numbers that were saved with a step. JSON has no NaN or infinity, so those are `None`.
pub type Metrics = BTreeMap<String, Option<f64>>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct FileRecord {
    num_bytes: u64,
    xxh3: Fingerprint,
}

impl FileRecord {
    pub fn of(file: &Staged) -> Self {
        Self { num_bytes: file.num_bytes(), xxh3: file.fingerprint() }
    }

    pub fn of_bytes(content: &[u8]) -> Self {
        Self { num_bytes: content.len() as u64, xxh3: Fingerprint::of(content) }
    }
}

/// What a step's manifest says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// The step.
    #[serde(rename = "step")]
    pub number: u64,
    /// The number of ranks that saved it.
    pub world_size: usize,
    /// What retention can choose the best steps by.
    pub metrics: Metrics,
    pub(super) files: BTreeMap<String, FileRecord>,
    #[serde(skip)]
    pub(super) folder: Option<Location>,
}

impl Versioned for Step {
    const FORMAT: &'static str = "trainio.step";
    const VERSION: u32 = 1;
}

impl Step {
    /// Reads the manifest of a step, and checks the index and the size of every file against it.
    pub fn read(run: &Location, number: u64) -> Result<Self> {
        let folder = step_folder(run, number);
        let name = folder.to_string();
        let step = Self::within(&folder)?
            .ok_or_else(|| damaged(&name, format!("it lacks `{MANIFEST}`")))?;
        if step.number != number {
            return Err(damaged(&name, format!("it holds step {}", step.number)));
        }
        Ok(step)
    }

    /// The same for any folder. `None` if it has no manifest.
    pub(crate) fn within(folder: &Location) -> Result<Option<Self>> {
        let manifest = folder.join(MANIFEST);
        if !manifest.exists() {
            return Ok(None);
        }
        let step =
            Self::from_json(&manifest.read()?).map_err(|it| it.at(format!("`{manifest}`")))?;
        let step = Self { folder: Some(folder.clone()), ..step };
        // One listing stands in for a request about each object.
        let listed = if folder.is_local() { Vec::new() } else { folder.entries()? };
        let sizes: BTreeMap<_, _> =
            listed.iter().map(|it| (it.location.file_name(), it.num_bytes)).collect();
        for (name, record) in &step.files {
            let opened = || Folder::Disk(folder.clone()).file(name).map(|file| file.len);
            let len = sizes.get(name).copied().map_or_else(opened, Ok)?;
            if len != record.num_bytes {
                let cause = format!("it has {len} bytes, and was saved with {}", record.num_bytes);
                return Err(damaged(&folder.join(name).to_string(), cause));
            } else if name == INDEX {
                check_hash(&folder.join(name), record, &Silent)?;
            }
        }
        Ok(Some(step))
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
            check_hash(&folder.join(name), record, progress)
        };
        parallel::for_each_ordered(parallel::num_workers(None)?, share().map(Ok), || (), check, Ok)
    }
}

fn check_hash(file: &Location, record: &FileRecord, progress: &dyn Progress) -> Result<()> {
    match file.open()?.fingerprint(progress)? == record.xxh3 {
        true => Ok(()),
        false => Err(damaged(&file.to_string(), "its bytes are not those that were saved")),
    }
}
