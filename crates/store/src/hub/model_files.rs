//! Which of a revision's files a model needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::Deserialize;
use trainio_core::{Error, Progress, Result};

use super::Revision;
use crate::Location;

const MAX_INDEX_BYTES: u64 = 64 << 20;

/// The names of a model's weights file or its index of shards, in the order that transformers looks
/// for them.
pub const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
/// The names of the weights file of a PEFT adapter.
pub const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Whether a file of a model's folder may be a config, a chat template or part of the tokenizer.
pub fn is_asset(name: &str) -> bool {
    const ENDINGS: [&str; 6] =
        [".json", ".jinja", ".model", "merges.txt", "vocab.txt", ".tiktoken"];
    let is_within_reach = !name.contains('/') || name.ends_with(".jinja");
    is_within_reach && ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Like [`is_asset`], plus other `.txt` files, which some tokenizers of transformers read.
pub fn is_transformers_asset(name: &str) -> bool {
    is_asset(name) || !name.contains('/') && name.ends_with(".txt")
}

impl Revision {
    /// Downloads the files that `is_wanted` accepts, and returns the commit's local folder.
    pub fn download_if(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        progress: &dyn Progress,
    ) -> Result<Location> {
        let names: Vec<_> = self.files.iter().filter(|name| is_wanted(name)).cloned().collect();
        self.download(&names, progress)
    }

    /// Downloads the first of `entries` that the commit has. If that is an index, the shards that
    /// it lists are downloaded too. Returns false if the commit has none of them.
    pub fn download_weights(&self, entries: &[&str], progress: &dyn Progress) -> Result<bool> {
        #[derive(Deserialize)]
        struct Index {
            #[serde(default)]
            weight_map: BTreeMap<String, String>,
        }
        let Some(entry) = entries.iter().find(|name| self.files.iter().any(|it| it == *name))
        else {
            return Ok(false);
        };
        let file = self.download_if(|name| name == *entry, progress)?.join(entry);
        if entry.ends_with(".json") {
            let refused = |cause: &dyn Display| {
                Error::bad_input(format!("`{file}` is no index of weights: {cause}"))
            };
            if file.open()?.num_bytes() > MAX_INDEX_BYTES {
                return Err(refused(&"it has over 64 MiB"));
            }
            let Index { weight_map } =
                serde_json::from_slice(&file.read()?).map_err(|it| refused(&it))?;
            let shards: BTreeSet<_> = weight_map.into_values().collect();
            self.download(&Vec::from_iter(shards), progress)?;
        }
        Ok(true)
    }
}
