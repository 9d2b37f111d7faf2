//! Lays out a `torch_dist` folder that loads at any parallel sizes.

use std::collections::{BTreeSet, HashMap};

use trainio_checkpoint::run::Share;
use trainio_checkpoint::{Node, Tensor, TorchDist};
use trainio_core::{Error, Result};

use crate::rule::{Role, Rule, cut};
use crate::spec::Spec;

/// Lays the weights out with `wrapper` before each key. Each layer or expert is a separate chunk,
/// because a rank always reads whole chunks.
pub(crate) fn lay_out<'a>(
    weights: impl Iterator<Item = &'a (Rule, Tensor)>,
    spec: &Spec,
    wrapper: &str,
    common: Node,
) -> Result<TorchDist> {
    let (mut chunks, mut extra_states, mut dtypes) = (Vec::new(), BTreeSet::new(), HashMap::new());
    for (rule, tensor) in weights {
        let address = rule.place.address();
        let tensor = if rule.role == Role::Vocabulary { &pad(tensor, spec)? } else { tensor };
        let mut pieces = vec![(String::new(), tensor.clone())];
        if !rule.parts.is_empty() {
            let suffixes = rule.parts.iter().map(|(name, _)| format!(".{name}"));
            pieces = suffixes.zip(cut(tensor, rule.parts.iter().map(|it| it.1))?).collect();
        }
        for stem in &rule.stems {
            for (suffix, piece) in &pieces {
                let key = format!("{wrapper}{}{stem}{}{suffix}", address.prefix, rule.leaf);
                if *dtypes.entry(key.clone()).or_insert(piece.dtype()) != piece.dtype() {
                    return Err(Error::unsupported(format!(
                        "the layers of `{key}` differ in type"
                    ))
                    .with_hint("pass `--dtype` to give all tensors one type"));
                }
                let (mut offsets, mut shape): (Vec<_>, Vec<_>) =
                    address.axes.iter().copied().unzip();
                shape.extend(piece.shape());
                offsets.resize(shape.len(), 0);
                let chunk = piece.with_leading_axes(address.axes.len())?;
                chunks.push((key, Share { shape, offsets }, chunk));
            }
            // Loading fails if an `_extra_state` is missing, and ignores one that is not needed. So
            // write all that Transformer Engine expects, which includes those that the local layer
            // spec expects.
            if stem.ends_with('.') && matches!(rule.role, Role::Linear | Role::Norm) {
                extra_states.insert(address.extra_state(stem));
            }
        }
        extra_states.extend(rule.stateful_stems.iter().map(|stem| address.extra_state(stem)));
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
