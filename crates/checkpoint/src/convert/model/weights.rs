//! Finds a model's weights among a trainer's state, and takes the wrappers' prefixes off their names.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;
use trainio_core::{Error, Result};

use super::class_of;
use super::ties::is_embedding;
use crate::names::WRAPPERS;
use crate::tree::{Named, name_clash, unreadable};
use crate::{Node, Tensor};

/// The keys under which trainers commonly keep the model.
const CONTAINERS: [&str; 6] =
    ["state_dict", "model_state_dict", "module", "model", "app", "pretrained_model"];
/// What transformers and PEFT call a model's body. A name that starts with one has no more prefix
/// than the model gives it.
const BODIES: [&str; 7] =
    ["model", "base_model", "transformer", "gpt_neox", "backbone", "bert", "roberta"];

type Leaves<'a> = Named<&'a Node>;

/// The tensors under `place`, and the names of the other parts.
pub(super) fn at(root: &Node, place: &str) -> Result<(Named<Tensor>, Vec<String>)> {
    let mut walk = Walk::new(root);
    place.split('.').filter(|it| !it.is_empty()).for_each(|part| walk.enter(part));
    walk.finish()
}

/// The tensors of the model that `config` describes, and the names of the other parts.
pub(super) fn find(root: &Node, config: &Value) -> Result<(Named<Tensor>, Vec<String>)> {
    let mut walk = Walk::new(root);
    loop {
        walk.retain(|name, leaf| leaf.has_tensors() && !is_training_state(first_part(name)));
        match walk.wrapper(config) {
            Some(part) => walk.enter(&part),
            None => return walk.finish(),
        }
    }
}

/// A descent from the top of a save to its model.
struct Walk<'a> {
    /// The prefix that has been taken off, with its last dot.
    path: String,
    leaves: Leaves<'a>,
    left_out: BTreeSet<String>,
}

impl<'a> Walk<'a> {
    fn new(root: &'a Node) -> Self {
        // Only `module` may be the real name of a part of a model.
        let is_kept = |part: &&str| *part == "module" || !WRAPPERS.contains(part);
        let clean = |name: String| name.split('.').filter(is_kept).collect::<Vec<_>>().join(".");
        let leaves = root.leaves().into_iter().map(|(name, leaf)| (clean(name), leaf)).collect();
        Self { path: String::new(), leaves, left_out: BTreeSet::new() }
    }

    fn retain(&mut self, is_kept: impl Fn(&str, &Node) -> bool) {
        let (kept, others): (Leaves, Leaves) =
            self.leaves.drain(..).partition(|it| is_kept(&it.0, it.1));
        let shared: HashSet<_> = kept.iter().map(|it| first_part(&it.0)).collect();
        for (name, _) in others.iter().filter(|it| !it.0.starts_with("trainio_rank_")) {
            let part = Some(first_part(name)).filter(|it| !shared.contains(it));
            self.left_out.insert(format!("{}{}", self.path, part.unwrap_or(name)));
        }
        self.leaves = kept;
    }

    fn enter(&mut self, part: &str) {
        let prefix = format!("{part}.");
        self.retain(|name, _| name.starts_with(&prefix));
        self.leaves.iter_mut().for_each(|(name, _)| name.replace_range(..prefix.len(), ""));
        self.path += &prefix;
    }

    /// The first part of the names, if the whole model lies under it and it is not the model's own.
    fn wrapper(&self, config: &Value) -> Option<String> {
        let only = Some(first_part(&self.leaves.first()?.0))
            .filter(|first| self.leaves.iter().all(|it| first_part(&it.0) == *first));
        let wraps = |part: &&str| {
            let below =
                self.leaves.iter().filter_map(|it| it.0.strip_prefix(part)?.strip_prefix('.'));
            let below: Vec<_> = below.collect();
            let is_whole_model = |name: &&str| {
                let first = first_part(name);
                // A detector's `backbone` is only one part of its body.
                BODIES.contains(&first)
                    && (first != "backbone" || name.starts_with("backbone.embed"))
                    || CONTAINERS.contains(&first)
                    || config["model_type"] == first
                    || ["lm_head", "tok_embeddings"].contains(&first)
                    || name.starts_with("language_model.lm_head.")
            };
            let is_bare =
                class_of(config).ends_with("Model") && !class_of(config).ends_with("HeadModel");
            let is_alone = only == Some(*part);
            match *part {
                _ if below.is_empty() => false,
                // PEFT's own prefix.
                "base_model" => false,
                // A head beside `model` shows that `model` is the body.
                "model" if self.leaves.iter().any(|it| first_part(&it.0) == "lm_head") => false,
                "model" => is_alone && is_bare || below.iter().any(is_whole_model),
                _ if CONTAINERS.contains(part) => {
                    is_alone || below.iter().any(|it| is_embedding(it))
                }
                _ => {
                    !BODIES.contains(part)
                        && *part != "language_model"
                        && below.iter().any(is_whole_model)
                }
            }
        };
        CONTAINERS.into_iter().chain(only).find(wraps).map(String::from)
    }

    fn finish(mut self) -> Result<(Named<Tensor>, Vec<String>)> {
        self.retain(|_, leaf| leaf.has_tensors());
        let (mut tensors, mut seen) = (Vec::new(), HashSet::new());
        for (name, leaf) in self.leaves {
            match leaf {
                _ if !seen.insert(name.clone()) => return Err(name_clash(&name)),
                Node::Tensor(tensor) => tensors.push((name, tensor.clone())),
                Node::Unreadable(kind) => return Err(unreadable(&name, kind)),
                _ => {}
            }
        }
        if tensors.is_empty() {
            return Err(Error::bad_input("it holds no weights of a model")
                .with_hint("`trainio inspect` lists the names, and `--select` picks the model"));
        }
        Ok((tensors, self.left_out.into_iter().collect()))
    }
}

fn first_part(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

pub(super) fn is_training_state(part: &str) -> bool {
    const STARTS: [&str; 8] = [
        "optimizer",
        "scheduler",
        "lr_scheduler",
        "trainio_rank_",
        "rng",
        "dataloader",
        "train_state",
        "random_state",
    ];
    STARTS.iter().any(|it| part.starts_with(it))
        || ["optim", "scaler", "callbacks", "loops", "step", "global_step", "epoch"].contains(&part)
}
