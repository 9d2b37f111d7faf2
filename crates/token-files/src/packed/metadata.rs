//! NeMo's metadata file: a JSON array with an entry for each packed file that shares it.
//!
//! Readers take the extremes over all entries to give batches a fixed shape. NeMo appends an entry
//! on every run, whereas trainio replaces the one that an earlier run wrote for the same file.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::ser::Serializer;
use serde_json::{Value, json};
use trainio_core::{Error, Result};
use trainio_json::PythonSpacing;
use trainio_store::{Location, Staged};

use super::{BatchStyle, PackCounts, PackedRecord};

/// The key under which trainio's entries name their file. NeMo and Bridge ignore it.
const FILE_KEY: &str = "file";

/// One entry, with NeMo's keys in NeMo's order. A sample's length is its tokens less one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NemoMetadata {
    /// The longest sample.
    pub dataset_max_seqlen: u32,
    /// The most samples in one pack.
    pub max_samples_per_bin: u32,
    /// The mean number of samples per pack, to two decimals.
    pub packing_factor: f64,
    /// The share of positions that are filled, in percent, to two decimals.
    pub packing_efficiency: f64,
    /// The number of positions in a pack.
    pub pack_size: u32,
    /// The filled positions of the emptiest pack. Older releases of NeMo leave it out.
    #[serde(default)]
    pub min_packed_seqlen: u32,
}

impl NemoMetadata {
    /// The entry for packs with these counts, which [`PackedWriter::counts`] gives.
    ///
    /// [`PackedWriter::counts`]: super::PackedWriter::counts
    pub fn new(counts: &PackCounts, pack_size: u32) -> Self {
        let num_packs = counts.num_packs.max(1) as f64;
        // The order of operations is NeMo's, since it can decide the last decimal.
        let mean_cost = counts.total_cost(BatchStyle::Nemo) as f64 / num_packs;
        Self {
            dataset_max_seqlen: BatchStyle::Nemo.cost(counts.max_sample_tokens),
            max_samples_per_bin: counts.max_samples_per_pack,
            packing_factor: round_as_python(counts.num_samples as f64 / num_packs),
            packing_efficiency: round_as_python(mean_cost / f64::from(pack_size.max(1)) * 100.0),
            pack_size,
            min_packed_seqlen: counts.pack_costs(BatchStyle::Nemo)[0],
        }
    }

    /// All entries of a metadata file.
    pub fn read_all(path: &Location) -> Result<Vec<Self>> {
        serde_json::from_str(&path.read_text()?).map_err(|cause| not_metadata(path, &cause))
    }

    /// Stages the metadata file at `path` with an entry for each packed file in `entries`, in place
    /// of any that an earlier run left for that file. Other entries stay.
    ///
    /// Call this before the packed files are published. With `only_nemo_keys` an entry cannot name
    /// its file, so the old entry is found by its values, computed from the old [`PackedRecord`].
    pub fn stage_update(
        path: &Location,
        entries: &[(Location, Self)],
        only_nemo_keys: bool,
    ) -> Result<Staged> {
        // Staging takes a lock, so it comes first to keep a second job from losing these entries.
        let mut staged = Staged::create(path)?;
        let text = if path.try_exists()? { path.read_text()? } else { "[]".to_owned() };
        let old: Vec<serde_json::Map<String, Value>> =
            serde_json::from_str(&text).map_err(|cause| not_metadata(path, &cause))?;
        if old.iter().any(|entry| !entry.contains_key("max_samples_per_bin")) {
            let cause = serde::de::Error::missing_field("max_samples_per_bin");
            return Err(not_metadata(path, &cause));
        }
        let mut all: Vec<Value> = old.into_iter().map(Value::Object).collect();
        let mut written = Vec::new();
        for (file, entry) in entries {
            let name = json!(relative_name(file, &path.parent())?);
            let previous = PackedRecord::of_file(file)?;
            let previous = previous.map(|old| json!(Self::new(&old.counts, old.pack_size)));
            let mut older = (0..all.len()).filter(|index| !written.contains(index));
            let index = (older.clone().find(|&index| all[index].get(FILE_KEY) == Some(&name)))
                .or_else(|| older.find(|&index| Some(&all[index]) == previous.as_ref()))
                .unwrap_or(all.len());
            all.resize(all.len().max(index + 1), Value::Null);
            all[index] = json!(entry);
            if !only_nemo_keys {
                all[index][FILE_KEY] = name;
            }
            written.push(index);
        }
        let saved = all.serialize(&mut Serializer::with_formatter(&mut staged, PythonSpacing));
        saved.map_err(|cause| Error::io("write", path, cause.into()))?;
        Ok(staged)
    }
}

/// Python's `round(value, 2)`: both round the exact binary value, and a tie to the even digit.
fn round_as_python(value: f64) -> f64 {
    format!("{value:.2}").parse().unwrap_or(value)
}

/// The path from `folder` to `file`, which stays valid when both are moved together.
fn relative_name(file: &Location, folder: &Location) -> Result<String> {
    let parts = |location: &Location| -> Result<Vec<String>> {
        let mut parts = Vec::new();
        for part in &PathBuf::from(location.absolute()?.to_string()) {
            match part.to_string_lossy() {
                up if up == ".." => drop(parts.pop()),
                name => parts.push(name.into_owned()),
            }
        }
        Ok(parts)
    };
    if file.is_local() != folder.is_local() {
        return Ok(file.absolute()?.to_string());
    }
    let (file, folder) = (parts(file)?, parts(folder)?);
    let num_shared = file.iter().zip(&folder).take_while(|(a, b)| a == b).count();
    Ok("../".repeat(folder.len() - num_shared) + &file[num_shared..].join("/"))
}

fn not_metadata(path: &Location, cause: &serde_json::Error) -> Error {
    Error::bad_input(format!("`{path}` is not a packing metadata file: {cause}"))
        .with_hint("it must be a JSON array of objects; name another file, or delete this one")
}
