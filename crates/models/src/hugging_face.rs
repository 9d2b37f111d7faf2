//! Converts weights between a family's Hugging Face names and Megatron's layout.

use std::collections::BTreeMap;

use trainio_checkpoint::{Tensor, same_elements};
use trainio_core::display::names;
use trainio_core::{Error, Progress, Result};

use crate::family::Family;
use crate::fuse;
use crate::parts::{Part, Slot, Weights, quantised, slots};
use crate::report::Remarks;
use crate::spec::{Spec, Stack};

/// Buffers that older versions saved, and that every model computes for itself.
const BUFFERS: [&str; 4] =
    [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".embeddings.position_ids"];
const QUANTISED: [&str; 6] =
    [".qweight", ".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax", ".SCB"];
const HEADS: [&str; 2] = ["lm_head.", "cls."];

type Named = BTreeMap<String, Tensor>;

/// Takes each slot's tensors, and fails if any is missing or left over. For BERT, it also sets in
/// `spec` which output heads the model has.
pub(crate) fn read_weights(
    tensors: Vec<(String, Tensor)>,
    (family, spec): (&Family, &mut Spec),
    remarks: &mut Remarks,
    progress: &dyn Progress,
) -> Result<Weights> {
    let mut named = normalize_names(tensors, family, remarks)?;
    if spec.stack != Stack::Decoder {
        let has = |part| named.contains_key(&format!("{}.weight", family.patterns(part)[0]));
        [spec.add_pooler, spec.add_lm_head, spec.bert_binary_head] =
            [Part::Pooler, Part::HeadDense, Part::BinaryHead].map(has);
    }
    if spec.share_embeddings_and_output_weights {
        drop_tied_copies(&mut named, family, progress)?;
    }
    let mut weights = Vec::new();
    for slot in slots(spec) {
        let (modules, rows) = (family.modules(&slot), fuse::projection_rows(&slot, spec));
        let mut take = |module: &String, rows: u64| {
            let name = format!("{module}.{}", slot.kind());
            let tensor = named.remove(&name).ok_or_else(|| missing(&name))?;
            let mut shape = [&[rows], &slot.shape[1..]].concat();
            if is_transposed(family, &slot) {
                shape.reverse();
            }
            Slot::check(&name, &tensor, &shape)?;
            if is_transposed(family, &slot) { tensor.transposed() } else { Ok(tensor) }
        };
        let projections = match &modules[..] {
            [only] => fuse::cut(&take(only, slot.shape[0])?, &rows)?,
            _ => {
                modules.iter().zip(rows).map(|(it, rows)| take(it, rows)).collect::<Result<_>>()?
            }
        };
        let fused = fuse::join(&slot, spec, &projections).map_err(|error| {
            error.at(names(&modules)).with_hint("pass `--dtype` to give all tensors one type")
        })?;
        weights.push((slot, fused));
    }
    match named.is_empty() {
        true => Ok(weights),
        false => Err(left_over(named.keys())),
    }
}

/// Splits a slot's `fused` tensor into its Hugging Face modules, as `(name, rows)` pairs.
pub(crate) fn split_by_module(
    (family, spec): (&Family, &Spec),
    slot: &Slot,
    fused: &Tensor,
) -> Result<Vec<(String, Tensor)>> {
    let (modules, mut projections) = (family.modules(slot), fuse::split(slot, spec, fused)?);
    if modules.len() == 1 {
        projections = vec![Tensor::concat(0, projections)?];
    }
    Ok(modules.into_iter().zip(projections).collect())
}

pub(crate) fn name_weights(
    weights: &Weights,
    (family, spec): (&Family, &Spec),
) -> Result<Vec<(String, Tensor)>> {
    let is_bare = spec.stack != Stack::Decoder && !spec.add_lm_head && !spec.bert_binary_head;
    let mut tensors = Vec::new();
    for (slot, fused) in weights {
        for (module, tensor) in split_by_module((family, spec), slot, fused)? {
            let module =
                if is_bare { module.trim_start_matches(family.base_prefix) } else { &module };
            let tensor = if is_transposed(family, slot) { tensor.transposed()? } else { tensor };
            tensors.push((format!("{module}.{}", slot.kind()), tensor));
        }
    }
    Ok(tensors)
}

fn is_transposed(family: &Family, slot: &Slot) -> bool {
    family.is_transposed && slot.part.is_layer_linear() && !slot.is_bias
}

pub(crate) fn missing(name: &str) -> Error {
    Error::bad_input(format!("the config disagrees with the weights: there is no `{name}`"))
        .with_hint("check that the config is this model's own, and that the model has its head")
}

pub(crate) fn left_over<T: std::fmt::Display>(tensors: impl IntoIterator<Item = T>) -> Error {
    Error::bad_input(format!("the config has no place for the tensors {}", names(tensors)))
        .with_hint("check that the config is this model's own; no tensor is dropped unasked")
}

/// Gives every tensor the name that the family's table has for it.
fn normalize_names(
    tensors: Vec<(String, Tensor)>,
    family: &Family,
    remarks: &mut Remarks,
) -> Result<Named> {
    let is_bare = !tensors.iter().any(|(name, _)| name.starts_with(family.base_prefix));
    let (mut named, mut buffers) = (Named::new(), Vec::new());
    for (stored, tensor) in tensors {
        let is_head = HEADS.iter().any(|head| stored.starts_with(head));
        let prefix = if is_bare && !is_head { family.base_prefix } else { "" };
        let name = format!("{prefix}{stored}");
        let name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias");
        if QUANTISED.iter().any(|suffix| name.ends_with(suffix)) {
            return Err(quantised(&format!("it has `{stored}`")));
        } else if BUFFERS.iter().any(|suffix| name.ends_with(suffix)) {
            buffers.push(stored);
            continue;
        }
        for (name, tensor) in unfuse_experts(name, tensor, family)? {
            if named.insert(name.clone(), tensor).is_some() {
                return Err(Error::bad_input(format!("`{name}` is there under two spellings")));
            }
        }
    }
    remarks.leave_out("buffers, which the model computes itself", buffers);
    Ok(named)
}

/// Splits a tensor that holds all experts of a layer, as transformers 5 may save it, into one
/// tensor for each expert and projection.
fn unfuse_experts(name: String, tensor: Tensor, family: &Family) -> Result<Vec<(String, Tensor)>> {
    let place = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    let (layer, rest) = place.unwrap_or_default();
    let part = match rest.strip_prefix("mlp.").or(rest.strip_prefix("block_sparse_moe.")) {
        Some("gate.weight") => Part::Router,
        Some("experts.gate_up_proj") if tensor.shape().len() == 3 => Part::ExpertUp,
        Some("experts.down_proj") if tensor.shape().len() == 3 => Part::ExpertDown,
        _ => return Ok(vec![(name, tensor)]),
    };
    let patterns = family.patterns(part);
    let spell = |pattern: &str, expert: u64| {
        format!("{}.weight", pattern.replace("{L}", layer).replace("{E}", &expert.to_string()))
    };
    let count = patterns.len() as u64;
    if count == 0 || tensor.num_bytes() == 0 {
        return Ok(vec![(name, tensor)]);
    } else if part == Part::Router {
        return Ok(vec![(spell(patterns[0], 0), tensor)]);
    }
    let (rows, mut experts) = (tensor.shape()[1], Vec::new());
    // If the number of rows is odd, the last projection gets the extra row, and fails the shape
    // check later.
    let sizes = if count == 2 { vec![rows / 2, rows - rows / 2] } else { vec![rows] };
    for expert in 0..tensor.shape()[0] {
        let projections = fuse::cut(&tensor.at(expert)?, &sizes)?;
        experts.extend(patterns.iter().map(|it| spell(it, expert)).zip(projections));
    }
    Ok(experts)
}

/// A tied tensor may be stored under either of its names, or under both if they agree.
fn drop_tied_copies(named: &mut Named, family: &Family, progress: &dyn Progress) -> Result<()> {
    let embedding = format!("{}.weight", family.patterns(Part::Embedding)[0]);
    let ties = [
        ("lm_head.weight", embedding.as_str()),
        ("cls.predictions.decoder.weight", &embedding),
        ("cls.predictions.decoder.bias", "cls.predictions.bias"),
    ];
    for (alias, name) in ties {
        let Some(copy) = named.remove(alias) else { continue };
        let kept = named.entry(name.into()).or_insert_with(|| copy.clone());
        if kept.identity() != copy.identity() && !same_elements(kept, &copy, progress)? {
            let message = format!("the config ties `{alias}` to `{name}`, but the two differ");
            return Err(Error::bad_input(message)
                .with_hint("if they were trained apart, set `tie_word_embeddings` to false"));
        }
    }
    Ok(())
}
