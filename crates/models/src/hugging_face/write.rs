//! Gives tensors their Hugging Face names.

use std::collections::HashMap;

use trainio_checkpoint::Tensor;
use trainio_core::Result;

use super::spelling::Spelling;
use crate::family::Family;
use crate::rule::{ExpertLayout, Role, Rule, Weights};
use crate::spec::{Spec, Stack};

/// Names the tensors of `weights`, whose steps have been undone.
pub(crate) fn name_weights(
    weights: &Weights,
    (family, spec): (&Family, &Spec),
    spelling: &Spelling,
) -> Result<Vec<(String, Tensor)>> {
    let layout = family.tensors.experts;
    let is_stacked = |rule: &Rule, name: &str| match layout {
        ExpertLayout::Separate => spelling.has(name),
        ExpertLayout::Transposed => !spelling.has(&rule.sources[0].0),
        ExpertLayout::Alternating => true,
    };
    // transformers 5 tells a transposed stack by its shape, so it would misread a square one.
    let is_plain = |(rule, _): &(Rule, Tensor)| {
        rule.stacked_source.as_ref().is_some_and(|name| {
            rule.shape.first() == rule.shape.get(1)
                || spelling.shape(name).is_some_and(|it| it.ends_with(&rule.shape))
        })
    };
    let transposes = layout == ExpertLayout::Transposed && !weights.iter().any(is_plain);

    let (mut tensors, mut stacks) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for (rule, joined) in weights {
        let Some(name) = rule.stacked_source.as_ref().filter(|name| is_stacked(rule, name)) else {
            tensors.extend(rule.cut_by_source(joined)?);
            continue;
        };
        let experts = stacks.entry(name).or_default();
        experts.push(if transposes { joined.transposed()? } else { joined.clone() });
        if rule.expert().is_some_and(|(index, count)| index + 1 == count) {
            tensors.push((name.clone(), Tensor::stack(std::mem::take(experts))?));
        }
    }

    let vocabulary: Vec<_> = weights.iter().filter(|it| it.0.role == Role::Vocabulary).collect();
    for layer in (0..spec.mtp_num_layers).filter_map(|index| (family.mtp)(spec, index)) {
        let is_new = !spelling.has(&format!("{}.weight", layer.projection));
        // The last is the output layer, or the embedding if the two are tied.
        let originals = vocabulary.first().into_iter().chain(vocabulary.last());
        for (name, (_, tensor)) in layer.copies.into_iter().flatten().zip(originals) {
            tensors.extend((is_new || spelling.has(&name)).then(|| (name, tensor.clone())));
        }
    }

    let is_bare = spec.stack != Stack::Decoder && !spec.add_lm_head && !spec.bert_binary_head;
    let original_name = spelling.original_names(family);
    let final_name = |name: String| match name.strip_prefix(family.base_prefix) {
        Some(bare) if is_bare => bare.into(),
        _ => original_name(name),
    };
    Ok(tensors.into_iter().map(|(name, tensor)| (final_name(name), tensor)).collect())
}
