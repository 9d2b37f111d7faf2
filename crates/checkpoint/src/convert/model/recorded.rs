//! What a step of a run records about the transformers and PEFT models in it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use trainio_core::display::names;
use trainio_core::{Error, Result};

use super::weights::is_training_state;
use crate::tree::is_under;
use crate::{Checkpoint, Node};

#[derive(Deserialize)]
pub(super) struct Recorded {
    /// The model's dotted name in the step, such as `model`.
    pub path: String,
    /// The text of the config files that `save_pretrained` would write, by name.
    pub files: BTreeMap<String, String>,
    pub adapter: Option<RecordedAdapter>,
}

#[derive(Deserialize)]
pub(super) struct RecordedAdapter {
    /// The names of the active adapters.
    pub active: Vec<String>,
    /// Tensors that may differ from the base model's: those being trained, and resized embeddings.
    pub changed: BTreeSet<String>,
}

impl Recorded {
    fn all(source: &Checkpoint) -> Result<Vec<Self>> {
        let first_rank = source.root.get("trainio_rank_0").filter(|_| source.run_step.is_some());
        let Some(Node::Str(text)) = first_rank.and_then(|it| it.get("models")) else {
            return Ok(Vec::new());
        };
        serde_json::from_str(text).map_err(|cause| {
            Error::bad_input(format!("the step's record of its models cannot be read: {cause}"))
        })
    }

    /// The model that `select` names. With no `select`, it is the one named `model` or the only
    /// entry with weights, unless it is inside a module that has further weights.
    pub(super) fn choose(
        source: &Checkpoint,
        select: &str,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let mut all = Self::all(source)?;
        if !select.is_empty() || all.is_empty() {
            return Ok(all.into_iter().find(|it| it.path == select));
        }
        let leaves = source.root.leaves();
        let has_weights = |(name, entry): &(String, &Node)| {
            let is_of_optimizer =
                |(name, _): &(String, &Node)| name.split('.').any(|it| it == "param_groups");
            entry.has_tensors()
                && !is_training_state(name)
                && !entry.leaves().iter().any(is_of_optimizer)
        };
        let is_alone = source.root.children().into_iter().filter(has_weights).count() == 1;
        let fills_its_entry = |model: &Self| {
            let entry = model.path.split('.').next().unwrap_or_default();
            let mut tensors =
                leaves.iter().filter(|it| is_under(&it.0, entry) && it.1.has_tensors());
            (is_alone || entry == "model") && tensors.all(|it| is_under(&it.0, &model.path))
        };
        let chosen = all.iter().position(fills_its_entry);
        if chosen.is_none() {
            let paths = names(all.iter().map(|it| &it.path));
            notes.push(format!("to get the folder of one model, `--select` it: {paths}"));
        }
        Ok(chosen.map(|at| all.swap_remove(at)))
    }
}
