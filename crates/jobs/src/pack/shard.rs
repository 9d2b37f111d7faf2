//! The file of one shard: its spill, then a JSON record, the record's length and its hash.

use serde::{Deserialize, Serialize};
use trainio_core::options::Table;
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Hasher, Location, Mark, OpenFile, Staged, Versioned, publish};
use trainio_token_files::packed::SHARD_MAGIC;

use super::counts::Tally;
use super::plan::JobPlan;
use crate::{InputHash, ShardRecord};

/// The record's length as a `u64`, and its hash.
const ENDING_BYTES: u64 = 8 + 16;
const BLOCK_BYTES: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ShardFile {
    pub(super) recipe: Table,
    pub(super) shard: ShardRecord,
    /// The hash of the parts of the input that it holds.
    pub(super) input: InputHash,
    pub(super) tally: Tally,
    /// The bytes before the record.
    pub(super) spill: Mark,
    /// What `merge` needs. A cluster's hidden shards leave it out, since its merger has the job.
    pub(super) plan: Option<JobPlan>,
}

impl Versioned for ShardFile {
    const FORMAT: &'static str = "trainio.pack-shard";
    const VERSION: u32 = 2;
}

/// Whether `merge` looks into this file. It passes over token files, of which there may be many.
pub(super) fn may_be_shard(file: &Location) -> bool {
    !matches!(file.extension().as_deref(), Some("bin" | "idx" | "json"))
}

pub(super) fn is_shard(file: &OpenFile) -> Result<bool> {
    Ok(file.read_range(0..file.num_bytes().min(SHARD_MAGIC.len() as u64))? == SHARD_MAGIC)
}

fn damaged(file: &Location) -> Error {
    Error::bad_input(format!("`{file}` is cut off or damaged"))
        .with_hint("write this shard again, with `--overwrite`")
}

impl ShardFile {
    /// Ends `spill` with this record, and publishes it.
    pub(super) fn publish(&self, mut spill: Staged) -> Result<()> {
        let text = self.to_json()?;
        spill.append(text.as_bytes())?;
        spill.append(&(text.len() as u64).to_le_bytes())?;
        spill.append(&Fingerprint::of(text.as_bytes()).0.to_le_bytes())?;
        publish([spill])
    }

    pub(super) fn read(file: &OpenFile) -> Result<Self> {
        let name = file.location();
        if !is_shard(file)? {
            return Err(Error::bad_input(format!("`{name}` is not a shard of `trainio pack`")));
        }
        let end = file.num_bytes().checked_sub(ENDING_BYTES).ok_or_else(|| damaged(name))?;
        let (mut length, mut hash) = ([0; 8], [0; 16]);
        file.read_into(end, &mut length)?;
        file.read_into(end + 8, &mut hash)?;
        let start = end.checked_sub(u64::from_le_bytes(length)).ok_or_else(|| damaged(name))?;
        let text = file.read_range(start..end)?;
        if Fingerprint::of(&text).0 != u128::from_le_bytes(hash) {
            return Err(damaged(name));
        }
        let record = Self::from_json(&text).map_err(|error| error.at(name))?;
        if record.spill.num_bytes == start { Ok(record) } else { Err(damaged(name)) }
    }

    /// Gives `each` the blocks of samples in `file`, and checks them against this record.
    pub(super) fn copy(
        &self,
        file: &OpenFile,
        progress: &dyn Progress,
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut hasher, end) = (Hasher::new(), self.spill.num_bytes);
        hasher.update(SHARD_MAGIC);
        for start in (SHARD_MAGIC.len() as u64..end).step_by(BLOCK_BYTES as usize) {
            let bytes = file.read_range(start..end.min(start + BLOCK_BYTES))?;
            hasher.update(&bytes);
            each(&bytes).and(progress.advance(bytes.len() as u64))?;
        }
        if hasher.finish() == self.spill.checksum { Ok(()) } else { Err(damaged(file.location())) }
    }
}
