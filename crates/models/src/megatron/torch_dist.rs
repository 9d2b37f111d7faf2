//! The keys of a `torch_dist` folder, and writing one that loads at any parallel sizes.

use std::collections::{BTreeSet, HashMap};

use trainio_checkpoint::run::Share;
use trainio_checkpoint::{Node, Tensor, TorchDist};
use trainio_core::{Error, Result};

use crate::parts::{Part, Slot, Weights};
use crate::spec::{Spec, Stack};

/// Where a slot's tensor is stored: the key's prefix before the stem, and `(index, length)` for
/// each leading axis that stacks layers or experts.
pub(crate) struct SlotAddress {
    pub prefix: String,
    pub axes: Vec<(u64, u64)>,
}

impl SlotAddress {
    /// Layers are either stacked along an axis of one tensor (`decoder.layers.mlp...`) or numbered
    /// in the key (`decoder.layers.3.mlp...`). The same goes for experts.
    pub(crate) fn of(slot: &Slot, spec: &Spec, stacks_layers: bool, stacks_experts: bool) -> Self {
        let block =
            if spec.stack == Stack::Decoder { "decoder.layers." } else { "encoder.layers." };
        let levels = [
            (slot.layer, block, stacks_layers, spec.num_layers),
            (slot.expert, "mlp.experts.experts.", stacks_experts, spec.num_moe_experts),
        ];
        let mut place = Self { prefix: String::new(), axes: Vec::new() };
        for (index, name, is_stacked, count) in levels {
            let Some(index) = index else { continue };
            place.prefix += name;
            match is_stacked {
                true => place.axes.push((index, count)),
                false => place.prefix += &format!("{index}."),
            }
        }
        place
    }

    /// The key of a module's extra state.
    fn extra_state(&self, stem: &str) -> String {
        let axes = if self.axes.is_empty() { &[(0, 1)][..] } else { &self.axes };
        let (at, of): (Vec<_>, Vec<_>) =
            axes.iter().map(|(a, b)| (a.to_string(), b.to_string())).unzip();
        format!("{}{stem}_extra_state/shard_{}_{}", self.prefix, at.join("."), of.join("."))
    }
}

/// Lays the weights out with `wrapper` before each key. Each layer or expert is a separate chunk,
/// because a rank always reads whole chunks.
pub(crate) fn lay_out(
    weights: &Weights,
    spec: &Spec,
    wrapper: &str,
    common: Node,
) -> Result<TorchDist> {
    let (mut chunks, mut extra_states, mut dtypes) = (Vec::new(), BTreeSet::new(), HashMap::new());
    for (slot, tensor) in weights {
        // megatron-core numbers the layers in the keys, instead of stacking them, if they are not
        // all alike.
        let place = SlotAddress::of(slot, spec, spec.moe_layers.is_none(), true);
        let tensor = if slot.part.has_vocabulary_rows() { &pad(tensor, spec)? } else { tensor };
        let (mut offsets, mut shape): (Vec<_>, Vec<_>) = place.axes.iter().copied().unzip();
        shape.extend(tensor.shape());
        offsets.resize(shape.len(), 0);
        for stem in slot.stems(spec) {
            let key = format!("{wrapper}{}{stem}{}", place.prefix, slot.kind());
            if *dtypes.entry(key.clone()).or_insert(tensor.dtype()) != tensor.dtype() {
                return Err(Error::unsupported(format!("the layers of `{key}` differ in type"))
                    .with_hint("pass `--dtype` to give all tensors one type"));
            }
            let share = Share { shape: shape.clone(), offsets: offsets.clone() };
            chunks.push((key, share, tensor.with_leading_axes(place.axes.len())?));
            // Loading fails if an `_extra_state` is missing, and ignores one that is not needed. So
            // write all that Transformer Engine expects, which includes those that the local layer
            // spec expects.
            let is_module = stem.ends_with('.');
            if is_module && (slot.part.is_layer_linear() || slot.part.is_norm()) {
                extra_states.insert(place.extra_state(stem));
            }
        }
        if slot.part == Part::Qkv {
            extra_states.insert(place.extra_state("self_attention.core_attention."));
        } else if slot.part == Part::Embedding {
            extra_states.insert(place.extra_state("output_layer."));
        }
    }
    let empty = |key| (format!("{wrapper}{key}"), Node::List(vec![Node::None]));
    Ok(TorchDist { chunks, objects: extra_states.into_iter().map(empty).collect(), common })
}

/// The checkpoint's common (unsharded) state, with the entries that tell Megatron how the keys are
/// laid out, followed by `more`.
pub(crate) fn common_state(more: impl IntoIterator<Item = (&'static str, Node)>) -> Node {
    let layout = Node::dict([("singleton_local_shards", Node::Bool(false))]);
    let always = [
        ("checkpoint_version", Node::Float(3.0)),
        ("iteration", Node::Int(0)),
        ("content_metadata", layout),
    ];
    Node::dict(always.into_iter().chain(more))
}

fn pad(tensor: &Tensor, spec: &Spec) -> Result<Tensor> {
    let shape = [&[spec.padded_vocab_size() - spec.vocab_size], &tensor.shape()[1..]].concat();
    Tensor::concat(0, [tensor.clone(), Tensor::zeros(tensor.dtype(), &shape)?])
}
