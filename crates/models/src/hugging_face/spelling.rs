//! How the original model spelled its tensors.
//!
//! Some families are published in several spellings that transformers loads alike: with experts
//! apart or stacked, or with an MTP head that repeats the embedding or does not. An export writes
//! the spelling of the original if it knows it, because other programs may read only that one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainio_checkpoint::Tensor;
use trainio_checkpoint::stored_names::StoredNames;
use trainio_store::Location;

use crate::family::Family;
use crate::files::{SmallFiles, read_object};
use crate::rule::renamed;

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

    /// A function from the family's name for a tensor to the original's, if the original has one.
    pub(crate) fn original_names(&self, family: &Family) -> impl Fn(String) -> String {
        let own_name = own_names(family);
        let originals: BTreeMap<_, _> = self.0.keys().map(|it| (own_name(it), it)).collect();
        move |name| {
            let Some(original) = originals.get(&pattern(&name)) else { return name };
            let mut numbers = name.split('.').filter(|part| is_number(part));
            let fill = |part| if part == "#" { numbers.next().unwrap_or(part) } else { part };
            original.split('.').map(fill).collect::<Vec<_>>().join(".")
        }
    }
}

/// A function from any name that transformers loads to the one that the family's rules use.
pub(crate) fn own_names(family: &Family) -> impl Fn(&str) -> String {
    let table = StoredNames::of(&serde_json::json!({"model_type": family.name}));
    move |name| renamed(table.stored_name(&table.memory_name(name)), family.spellings)
}

fn is_number(part: &str) -> bool {
    part.parse::<u32>().is_ok()
}

fn pattern(name: &str) -> String {
    let parts = name.split('.').map(|part| if is_number(part) { "#" } else { part });
    parts.collect::<Vec<_>>().join(".")
}
