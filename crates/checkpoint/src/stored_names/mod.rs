//! What transformers does to a model's tensors between its files and its `state_dict()`.
//!
//! It renames some, such as Mixtral's `block_sparse_moe` to `mlp`, and fuses others, such as the
//! matrices of all experts into one tensor. It also holds some in float32, whatever type is asked
//! for.
//!
//! ```
//! use trainio_checkpoint::stored_names::StoredNames;
//!
//! let names = StoredNames::of(&serde_json::json!({"model_type": "qwen2_5_vl"}));
//! assert_eq!(names.memory_name("model.norm.weight"), "model.language_model.norm.weight");
//! assert_eq!(names.stored_name("model.visual.merger.ln_q.weight"), "visual.merger.ln_q.weight");
//! ```

pub(crate) mod float32;
mod fusion;
mod table;

use std::collections::HashSet;

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

pub(crate) use self::fusion::Group;
use self::table::{Rule, TABLE};
use crate::Tensor;

type Named = (String, Tensor);

/// The renames and fusions of one model. An architecture that the table lacks has none.
#[derive(Clone, Debug, Default)]
pub struct StoredNames {
    rules: Vec<Rule>,
    /// The rules of the language model inside a multimodal model.
    text_rules: Vec<Rule>,
    hidden_size: Option<u64>,
}

impl StoredNames {
    /// The rules for the model that has this `config.json`.
    pub fn of(config: &Value) -> Self {
        let rules_of = |config: &Value, has_moves: bool| -> Vec<Rule> {
            let kind = config["model_type"].as_str().unwrap_or_default();
            let row = TABLE.iter().find(|row| row.0.split(' ').any(|it| it == kind));
            let rules = row.into_iter().flat_map(|row| row.1.concat());
            rules.filter(|it| has_moves || !matches!(it, Rule::Move(..) | Rule::Also(..))).collect()
        };
        // Moves describe a model with a head, whose body is under `model`.
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let text = &config["text_config"];
        Self {
            rules: rules_of(config, !class.ends_with("Model")),
            text_rules: rules_of(text, false),
            hidden_size: text["hidden_size"].as_u64().or(config["hidden_size"].as_u64()),
        }
    }

    /// The model types that have rules.
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        TABLE.iter().flat_map(|row| row.0.split(' '))
    }

    /// From any spelling that transformers loads to the names and tensors of `state_dict()`.
    ///
    /// Nothing is read. Quantised weights are renamed, but not fused. It is an error if a part of a
    /// fused tensor is missing, or if two tensors would get the same name.
    pub fn to_memory(&self, tensors: Vec<Named>) -> Result<Vec<Named>> {
        Ok(self.groups(tensors)?.into_iter().flat_map(|it| it.memory).collect())
    }

    /// From any spelling that transformers loads to the one that `save_pretrained` writes.
    pub fn to_stored(&self, tensors: Vec<Named>) -> Result<Vec<Named>> {
        let unfused = fusion::unfuse(self, self.to_memory(tensors)?)?;
        Ok(unfused.into_iter().map(|(name, it)| (self.stored_name(&name), it)).collect())
    }

    /// The name after transformers' renames. A part of a fused tensor keeps a name of its own, such
    /// as `mlp.experts.0.w1.weight`.
    pub fn memory_name(&self, name: &str) -> String {
        let moves = self.rules.iter().flat_map(|rule| match *rule {
            Rule::Move(from, to) | Rule::Also(from, to) => Some([(from, to), (to, to)]),
            _ => None,
        });
        let name = moved(name, moves.flatten());
        self.rules_for(&name).fold(name, |name, rule| match *rule {
            // `post_mlp_layernorm` becomes `mlp.post_mlp_layernorm` only once.
            Rule::Rename(from, to) if to.contains(from) && find(&name, to).is_some() => name,
            Rule::Rename(from, to) | Rule::Legacy(from, to) => renamed(name, from, to),
            _ => name,
        })
    }

    /// The inverse of [`StoredNames::memory_name`]: the name that `save_pretrained` writes.
    pub fn stored_name(&self, name: &str) -> String {
        let name = self.rules_for(name).rev().fold(name.to_owned(), |name, rule| match *rule {
            Rule::Rename(stored, memory) => renamed(name, memory, stored),
            _ => name,
        });
        let moves = self.rules.iter().filter_map(|rule| match *rule {
            Rule::Move(stored, memory) => Some((memory, stored)),
            _ => None,
        });
        moved(&name, moves)
    }

    /// Sorts `tensors` into the groups that transformers converts together, keeping their order.
    pub(crate) fn groups(&self, tensors: Vec<Named>) -> Result<Vec<Group>> {
        let (groups, mut seen) = (fusion::fuse(self, tensors)?, HashSet::new());
        match groups.iter().flat_map(|it| &it.memory).find(|it| !seen.insert(&it.0)) {
            Some((name, _)) => Err(twice(name)),
            None => Ok(groups),
        }
    }

    fn rules_for<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = &'a Rule> + use<'a> {
        let is_of_text = name.contains("language_model.");
        self.rules.iter().chain(if is_of_text { &self.text_rules[..] } else { &[] })
    }
}

fn twice(name: &str) -> Error {
    Error::bad_input(format!("`{}` is there under two spellings", excerpt(name)))
        .with_hint("the files may be from different saves")
}

/// Where `part` first occurs in `name` as whole components.
fn find(name: &str, part: &str) -> Option<usize> {
    name.match_indices(part).map(|it| it.0).find(|&at| {
        let (before, after) = (&name[..at], &name[at + part.len()..]);
        (before.is_empty() || before.ends_with('.')) && (after.is_empty() || after.starts_with('.'))
    })
}

fn renamed(mut name: String, from: &str, to: &str) -> String {
    if let Some(at) = find(&name, from) {
        name.replace_range(at..at + from.len(), to);
    }
    name
}

/// Applies the move that matches the longest start of `name`.
fn moved<'a>(name: &str, moves: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    match moves.filter(|it| find(name, it.0) == Some(0)).max_by_key(|it| it.0.len()) {
        Some((from, to)) => format!("{to}{}", &name[from.len()..]),
        None => name.to_owned(),
    }
}
