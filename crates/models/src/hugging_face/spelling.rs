//! How the original model spelled its tensors.
//!
//! Some families are published in several spellings that transformers loads alike: with experts
//! apart or stacked, or with an MTP head that repeats the embedding or does not. An export writes
//! the spelling of the original if it knows it, because other programs may read only that one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainio_checkpoint::Tensor;
use trainio_store::Location;

use crate::files::{SmallFiles, read_object};
use crate::rule::{Renames, renamed};

/// The file in which an import records the spelling, beside the original config.
pub(crate) const RECORD: &str = "tensor_names.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The original's tensors, with `#` for each number in their names. A shape is empty if it is not
/// known.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Spelling(BTreeMap<String, Vec<u64>>);

impl Spelling {
    pub(crate) fn of(tensors: &[(String, Tensor)]) -> Self {
        Self(tensors.iter().map(|(name, it)| (pattern(name), it.shape().into())).collect())
    }

    /// The spelling of the model in `folder`, from its weights or else from their index.
    pub(crate) fn in_folder(folder: &Location) -> Option<Self> {
        if let Ok(tensors) = trainio_checkpoint::open(folder).and_then(|it| it.root.tensors()) {
            return Some(Self::of(&tensors));
        }
        let index = read_object(&folder.join(INDEX)).ok()?;
        let names = index.get("weight_map")?.as_object()?.keys();
        Some(Self(names.map(|name| (pattern(name), Vec::new())).collect()))
    }

    pub(crate) fn record(&self, files: &mut SmallFiles) {
        files.add_json(RECORD, serde_json::json!(self));
    }

    /// Takes the record out of `files`. Without one, the spelling has no tensors.
    pub(crate) fn take_from(files: &mut SmallFiles) -> Self {
        let record = files.object(RECORD);
        files.0.remove(RECORD);
        record.and_then(|it| serde_json::from_value(it.into()).ok()).unwrap_or_default()
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[u64]> {
        self.0.get(&pattern(name)).map(Vec::as_slice)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    /// The original's name for a tensor, if it has one that `spellings` turn into `name`.
    pub(crate) fn respell(&self, name: String, spellings: Renames) -> String {
        if !self.is_known() || self.has(&name) {
            return name;
        }
        let undo =
            |(other, own): &(&str, &str)| name.replacen(own, other.trim_start_matches('^'), 1);
        let is_original = |it: &String| self.has(it) && renamed(it.clone(), spellings) == name;
        spellings.iter().map(undo).find(is_original).unwrap_or(name.clone())
    }
}

fn pattern(name: &str) -> String {
    let parts = name.split('.').map(|part| if part.parse::<u32>().is_ok() { "#" } else { part });
    parts.collect::<Vec<_>>().join(".")
}
