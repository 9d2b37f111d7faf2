//! Finds what an adapter does to each tensor of the base, and applies it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};

use super::experts::{self, Batches};
use super::names::Prefixes;
use super::update::{Parts, Target, Update};
use super::{Base, Peft, vocabulary};
use crate::stored_names::StoredNames;
use crate::{Dtype, Tensor};

/// Model types whose linear layers, except the head, store their weights as `[in, out]`.
const TRANSPOSED_TYPES: [&str; 4] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
const TRANSPOSED_LAYERS: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];
/// Model types whose experts tell PEFT that they are `[in, out]`.
const TRANSPOSED_EXPERTS: [&str; 5] =
    ["aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter"];
/// The order in which transformers' experts define their parameters.
const EXPERT_PARAMETERS: [&str; 7] = [
    "gate_up_proj",
    "gate_up_proj_bias",
    "gate_proj",
    "up_proj",
    "up_proj_bias",
    "down_proj",
    "down_proj_bias",
];

/// What happens to one tensor of the base.
#[derive(Clone, Default)]
pub(super) struct Change {
    /// A replacement for this tensor and for any tensor that is tied to it.
    pub shared: Option<Tensor>,
    pub copy: Option<Tensor>,
    pub update: Option<Update>,
    /// The bias that `lora_bias` adds to this one, and the scale to multiply it by.
    pub addition: Option<(Tensor, f64)>,
    /// The ids of trained tokens, and their new rows.
    pub tokens: Option<(Vec<u64>, Tensor)>,
}

pub(super) type Changes = BTreeMap<String, Change>;

/// Finds the change to each tensor of the base. Fails if an adapter tensor matches none of them.
pub(super) fn find(
    adapter: &Peft,
    old: &HashMap<String, Tensor>,
    (spelling, config): (&StoredNames, &Value),
) -> Result<(Changes, Prefixes)> {
    let settings = &adapter.config;
    let modules = adapter.modules.keys().map(|it| &it.0).chain(adapter.tokens.keys());
    let wanted = modules
        .flat_map(|it| settings.parameters_of(it).into_iter().chain([format!("{it}.weight")]));
    let wanted: BTreeSet<_> =
        wanted.chain(adapter.replacements.iter().map(|it| it.name.clone())).collect();
    let prefixes = Prefixes::best(&wanted, old, spelling);
    let place = |name: &str| prefixes.find(name, old, spelling);

    let (mut changes, mut unmatched) = (Changes::new(), Vec::new());
    let mut change = |name: &str, key: &str, edit: &dyn Fn(&mut Change)| match place(name) {
        Some(name) => edit(changes.entry(name).or_default()),
        None => unmatched.push(key.to_owned()),
    };
    for ((module, depth), parts) in &adapter.modules {
        let found = |name: String| Some((old[&place(&name)?].clone(), name));
        let parameters: Vec<_> =
            settings.parameters_of(module).into_iter().filter_map(found).collect();
        let (name, update) = match &parameters[..] {
            [] if *depth > 0 || place(&format!("{module}.weight")).is_none() => {
                change("", parts.key(), &|_| {});
                continue;
            }
            [] => (format!("{module}.weight"), Update::of_module(module, parts, settings)?),
            _ => {
                let (tensor, name) = wrapped(parameters, *depth, parts)?;
                let update = Update::of_parameter((&name, &tensor), parts, settings)?;
                (name, update)
            }
        };
        change(&name, &update.key, &|it| it.update = Some(update.clone()));
        if let Some(bias) = &update.bias {
            let (key, scale) =
                (update.key.replace("lora_A.weight", "lora_B.bias"), update.low_rank.scale);
            change(&format!("{module}.bias"), &key, &|it| {
                it.addition = Some((bias.clone(), scale))
            });
        }
    }
    for new in &adapter.replacements {
        change(&new.name, &new.key, &|it| {
            *(if new.is_copy { &mut it.copy } else { &mut it.shared }) = Some(new.tensor.clone());
        });
    }
    for (module, (key, ids, rows)) in &adapter.tokens {
        change(&format!("{module}.weight"), key, &|it| {
            it.tokens = Some((ids.clone(), rows.clone()))
        });
    }
    if unmatched.is_empty() {
        orient(&mut changes, old, adapter, config);
        return Ok((changes, prefixes));
    }
    let count = counted(unmatched.len() as u64, "tensor");
    Err(Error::bad_input(format!("the model has no place for {count}: {}", names(unmatched))).with_hint(
        "check that this is the model that the adapter was trained on, saved with the same head",
    ))
}

/// Which of a module's targeted parameters the factors at this depth belong to.
///
/// PEFT wraps the module once for each, in the order of their definition, and its keys do not name
/// them. So `experts.base_layer.lora_A` is that of `gate_up_proj`, and `experts.lora_A` that of
/// `down_proj`. If the order is not known, the shapes must tell.
fn wrapped(
    mut parameters: Vec<(Tensor, String)>,
    depth: usize,
    parts: &Parts,
) -> Result<(Tensor, String)> {
    let order =
        |name: &str| EXPERT_PARAMETERS.iter().position(|it| name.rsplit('.').next() == Some(it));
    let (key, all) = (parts.key(), names(parameters.iter().map(|it| &it.1)));
    if depth >= parameters.len() {
        return Err(Error::bad_input(format!(
            "`{key}` is nested for more parameters than `target_parameters` gives: {all}"
        ))
        .with_hint("the two files may be from different saves"));
    } else if parameters.len() == 1 || parameters.iter().all(|it| order(&it.1).is_some()) {
        parameters.sort_by_key(|it| order(&it.1));
        return Ok(parameters.swap_remove(parameters.len() - 1 - depth));
    }
    parameters.retain(|it| parts.may_fit(&it.0));
    parameters.pop().filter(|_| parameters.is_empty()).ok_or_else(|| {
        Error::unsupported(format!("the shapes do not tell which parameter `{key}` updates: {all}"))
            .with_hint("merge it with PEFT")
    })
}

/// Decides for each update whether its weight is stored as `[in, out]`.
fn orient(changes: &mut Changes, old: &HashMap<String, Tensor>, adapter: &Peft, config: &Value) {
    let is_type =
        |types: &[&str]| config["model_type"].as_str().is_some_and(|it| types.contains(&it));
    let by_shape = |name: &str, update: &Update| {
        let [plain, transposed] =
            [false, true].map(|it| experts::fits(&update.low_rank, &old[name], it));
        (plain != transposed).then_some(transposed)
    };
    // Square experts fit both ways, and follow the adapter's other experts if there are any.
    let of_square_experts =
        changes.iter().find_map(|(name, it)| by_shape(name, it.update.as_ref()?)).unwrap_or(
            is_type(&TRANSPOSED_EXPERTS) || adapter.config.takes_all_experts_as_transposed(),
        );
    for (name, change) in changes {
        let Some(update) = &mut change.update else { continue };
        let weight = change.copy.as_ref().or(change.shared.as_ref()).unwrap_or(&old[name]);
        update.is_transposed = match update.target {
            Target::Embedding => true,
            Target::Matrix => false,
            Target::Experts => by_shape(name, update).unwrap_or(of_square_experts),
            // `fan_in_fan_out` alone is unreliable: PEFT decides by each layer's class, and saves
            // the value that it used for the last layer.
            Target::Linear if is_type(&TRANSPOSED_TYPES) => {
                TRANSPOSED_LAYERS.contains(&name.rsplit('.').nth(1).unwrap_or_default())
            }
            Target::Linear => {
                let fits = update.low_rank.shape(true).is_some_and(|it| it == weight.shape());
                adapter.config.fan_in_fan_out && fits
            }
        };
    }
}

impl Change {
    pub(super) fn apply(
        &self,
        old: &Tensor,
        dtype: Dtype,
        base: &Base,
        batches: &Batches,
    ) -> Result<Tensor> {
        let start = self.copy.as_ref().or(self.shared.as_ref()).unwrap_or(old);
        let cast = |it: &Tensor| match it.dtype() == dtype {
            true => Ok(it.clone()),
            false => it.cast(dtype, base.num_overflows),
        };
        match (&self.update, &self.tokens, &self.addition) {
            (Some(_), Some(_), _) => Err(Error::unsupported(
                "it has both a low-rank update and rows from `trainable_token_indices`",
            )
            .with_hint("merge it with PEFT")),
            (Some(Update { low_rank, target: Target::Experts, is_transposed, .. }), ..) => {
                experts::merge(
                    low_rank,
                    (start, *is_transposed),
                    dtype,
                    (base.num_overflows, batches),
                )
            }
            (Some(it), ..) => it.low_rank.merge(start, it.is_transposed, dtype, base.num_overflows),
            (_, Some((ids, rows)), _) => vocabulary::with_rows(&cast(start)?, ids, &cast(rows)?),
            (.., Some((bias, _))) if bias.shape() != start.shape() => {
                Err(Error::bad_input(format!("a bias of {bias} does not fit {start}")))
            }
            (.., Some((bias, scale))) => {
                let pairs = start.values()?.into_iter().zip(bias.values()?);
                let sums = pairs.flat_map(|(old, new)| (old + scale * new).to_le_bytes());
                cast(&Tensor::from_bytes(Dtype::F64, start.shape(), sums.collect::<Vec<_>>())?)
            }
            _ => cast(start),
        }
    }
}
