//! The base's tensors as PEFT saw them, in a loaded model, and the way back to the base's names.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::Tensor;
use crate::stored_names::{Group, StoredNames};

pub(super) struct Stored {
    pub names: StoredNames,
    groups: Vec<Group>,
    /// The stored name of each tensor of the loaded model. A fused one has that of its first part.
    origins: HashMap<String, String>,
    /// The parts of fused tensors, with their stored names. Before transformers 5 each expert's
    /// matrix was a module, and an adapter from then names it.
    parts: HashMap<String, (String, Tensor)>,
}

impl Stored {
    pub(super) fn new(config: &Value, tensors: Vec<(String, Tensor)>) -> Result<Self> {
        let names = StoredNames::of(config);
        let (groups, mut origins, mut parts) =
            (names.groups(tensors)?, HashMap::new(), HashMap::new());
        for group in &groups {
            origins.extend(group.memory.iter().map(|it| (it.0.clone(), group.stored[0].0.clone())));
            if group.is_fused() {
                let renamed = group.stored.iter().map(|it| (names.memory_name(&it.0), it.clone()));
                parts.extend(renamed.filter(|it| !origins.contains_key(&it.0)));
            }
        }
        Ok(Self { names, groups, origins, parts })
    }

    /// Every tensor that an adapter may name.
    pub(super) fn tensors(&self) -> HashMap<String, Tensor> {
        let parts = self.parts.iter().map(|(name, it)| (name.clone(), it.1.clone()));
        self.groups.iter().flat_map(|it| it.memory.iter().cloned()).chain(parts).collect()
    }

    pub(super) fn is_part(&self, name: &str) -> bool {
        self.parts.contains_key(name)
    }

    /// The base's name for `name`, which stays as it is if the base lacks it.
    pub(super) fn origin<'a>(&'a self, name: &'a str) -> &'a str {
        self.origins.get(name).or(self.parts.get(name).map(|it| &it.0)).map_or(name, String::as_str)
    }

    /// The name for a new tensor, spelled as the base spells `beside`.
    pub(super) fn new_name(&self, name: &str, beside: &str) -> String {
        if self.origin(beside) == beside { name.to_owned() } else { self.names.stored_name(name) }
    }

    /// The stored tensors that change, if the loaded model gets the tensors in `new`.
    pub(super) fn store(
        &self,
        new: &HashMap<String, Tensor>,
        num_overflows: &Arc<AtomicU64>,
    ) -> Result<HashMap<String, Tensor>> {
        let parts = new.iter().filter(|it| self.is_part(it.0));
        let mut changed: HashMap<_, _> =
            parts.map(|(name, it)| (self.origin(name).to_owned(), it.clone())).collect();
        for group in &self.groups {
            let Some(first) = group.memory.iter().find_map(|it| new.get(&it.0)) else { continue };
            // One stored tensor has one type, even if the adapter changes only a part of it.
            let value = |(name, old): &(String, Tensor)| {
                new.get(name).cloned().map_or_else(|| old.cast(first.dtype(), num_overflows), Ok)
            };
            let memory = group.memory.iter().map(value).collect::<Result<_>>()?;
            for ((name, _), tensor) in group.stored.iter().zip(group.store(memory)?) {
                if changed.insert(name.clone(), tensor).is_some() {
                    return Err(Error::bad_input(format!(
                        "it changes `{name}` both alone and as a part of `{}`",
                        group.memory[0].0
                    )));
                }
            }
        }
        Ok(changed)
    }
}
