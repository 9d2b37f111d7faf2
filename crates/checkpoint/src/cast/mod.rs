//! Decides which tensors `--dtype` leaves unchanged. Every command that casts uses this rule.
//!
//! A cast changes what transformers would cast when it loads the model in that type. Three kinds of
//! tensor keep their type: those that the model holds in float32, quantised weights with their
//! scales, and the counters and settings of a training run.

mod quantised;
mod training;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::Result;
use trainio_core::display::{counted, grouped};

use crate::damage::is_damage;
use crate::formats::hugging_face;
use crate::stored_names::float32;
pub(crate) use crate::stored_names::float32::runs_in_float32;
use crate::tree::split_leaves;
use crate::{Checkpoint, Dtype, Format, Node, Tensor};

/// Why a cast leaves a tensor's dtype unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KeptBecause {
    /// The model keeps it in float32, as with the weights of an MoE router.
    Float32,
    /// It is a quantised weight, or a scale of one.
    Quantised,
    /// It is a counter or a setting of an optimizer, a scheduler or a gradient scaler.
    TrainingState,
}

impl fmt::Display for KeptBecause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Float32 => "the model runs them in float32",
            Self::Quantised => "they are quantised weights or their scales",
            Self::TrainingState => "they are counters or settings of the training run",
        })
    }
}

/// Which tensors of one checkpoint keep their dtype in a cast to a given dtype.
#[derive(Clone, Debug)]
pub struct CastRule {
    to: Dtype,
    kept: HashMap<String, KeptBecause>,
}

impl CastRule {
    /// `config` is the model's `config.json`, or null if there is none. `tensors` are all tensors
    /// of the checkpoint, under their stored names or those of transformers' modules.
    pub fn new(to: Dtype, config: &Value, tensors: &[(String, Tensor)]) -> Self {
        let reasons = [
            (KeptBecause::Quantised, quantised::find(config, tensors)),
            (KeptBecause::TrainingState, training::find(tensors)),
            (KeptBecause::Float32, float32::find(to, config, tensors)),
        ];
        let reason = |(at, (name, tensor)): (usize, &(String, Tensor))| {
            let (reason, _) = reasons.iter().find(|(_, is_found)| is_found[at])?;
            let is_float = tensor.dtype().is_wide_float();
            let is_worth_naming = is_float || *reason == KeptBecause::Quantised;
            (is_worth_naming && tensor.dtype() != to).then(|| (name.clone(), *reason))
        };
        Self { to, kept: tensors.iter().enumerate().filter_map(reason).collect() }
    }

    /// Why the named tensor is not cast. `None` if it is cast, or already has the target dtype.
    pub fn keeps(&self, name: &str) -> Option<KeptBecause> {
        self.kept.get(name).copied()
    }

    /// The type that the tensor of this name gets, if it has the type `old` now.
    pub fn dtype_of(&self, name: &str, old: Dtype) -> Dtype {
        if old.is_wide_float() && self.keeps(name).is_none() { self.to } else { old }
    }

    /// Summarises `kept` in one sentence per reason. Long lists are cut short, and refer to the
    /// report's `kept` field.
    pub fn notes(kept: &[(String, KeptBecause)]) -> Vec<String> {
        const MAX_NAMED: usize = 12;
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        kept.iter().for_each(|(name, reason)| by_reason.entry(*reason).or_default().push(name));
        let note = |(reason, names): (KeptBecause, Vec<&String>)| {
            let quote = |name: &&String| format!("`{}`", &name[..name.floor_char_boundary(200)]);
            let named: Vec<_> = names.iter().take(MAX_NAMED).map(quote).collect();
            let more = match (names.len() - named.len()) as u64 {
                0 => String::new(),
                more => {
                    format!(" and {} more, which `kept` in the JSON report lists", grouped(more))
                }
            };
            let count = counted(names.len() as u64, "tensor");
            format!("not cast, because {reason} ({count}): {}{more}", named.join(", "))
        };
        by_reason.into_iter().map(note).collect()
    }
}

/// Which tensors a conversion casts. This is decided before an adapter is merged.
pub(crate) struct CastPlan {
    pub rule: CastRule,
    /// The tensors that keep their type, by their names in the output.
    pub kept: Vec<(String, KeptBecause)>,
    pub num_cast: usize,
}

impl CastPlan {
    /// `tensors` are those of `source` that are selected, under their new names.
    pub(crate) fn new(
        to: Dtype,
        source: &Checkpoint,
        tensors: &[(String, Tensor)],
    ) -> Result<Self> {
        let (all, _) = split_leaves(&source.root);
        // Selecting or renaming can remove or add the part of a name that a rule matches, so both
        // the original and the new names are checked.
        let mut reasons = HashMap::new();
        for config in configs(source)? {
            for named in [&all[..], tensors] {
                let rule = CastRule::new(to, &config, named);
                let found =
                    named.iter().filter_map(|it| Some((it.1.identity(), rule.keeps(&it.0)?)));
                found.for_each(|(identity, reason)| _ = reasons.entry(identity).or_insert(reason));
            }
        }
        let with_reason =
            |it: &(String, Tensor)| Some((it.0.clone(), *reasons.get(&it.1.identity())?));
        let kept: Vec<_> = tensors.iter().filter_map(with_reason).collect();
        let rule = CastRule { to, kept: kept.iter().cloned().collect() };
        let is_cast = |it: &&(String, Tensor)| rule.dtype_of(&it.0, it.1.dtype()) != it.1.dtype();
        Ok(Self { num_cast: tensors.iter().filter(is_cast).count(), rule, kept })
    }

    /// Updates the planned names after a merge has added `prefix` to every tensor's name.
    pub(crate) fn add_prefix(&mut self, prefix: &str) {
        self.kept.iter_mut().for_each(|(name, _)| name.insert_str(0, prefix));
        self.rule.kept = self.kept.iter().cloned().collect();
    }

    /// Casts a tree whose tensors have the planned names.
    pub(crate) fn apply(&self, root: &mut Node, num_overflows: &Arc<AtomicU64>) -> Result<()> {
        let tensors = root.tensors()?.into_iter().filter(|it| self.rule.keeps(&it.0).is_some());
        let kept: HashMap<_, _> = tensors.map(|(_, tensor)| (tensor.identity(), tensor)).collect();
        root.map_tensors(|it| {
            match it.dtype().is_wide_float() && !kept.contains_key(&it.identity()) {
                true => it.cast(self.rule.to, num_overflows),
                false => Ok(it.clone()),
            }
        })
    }
}

/// The configs to apply the cast rule with. A `config.json` that merely sits beside a single file
/// may belong to another model, so such a file is also checked with no config.
fn configs(source: &Checkpoint) -> Result<Vec<Value>> {
    let config = hugging_face::config(source);
    Ok(match (source.format, config) {
        (Format::HuggingFace, config) => vec![config?],
        (_, Ok(config)) if !config.is_null() => vec![config, Value::Null],
        (_, Err(error)) if !is_damage(&error) => return Err(error),
        _ => vec![Value::Null],
    })
}

/// The module that holds a tensor, and the tensor's own name.
pub(crate) fn module_and_leaf(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}
