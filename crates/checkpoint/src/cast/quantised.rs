//! Finds quantised weights, and the scales, zero points and code books needed to dequantise them.

use std::collections::HashSet;

use serde_json::Value;

use super::module_and_leaf;
use crate::Tensor;

/// Substrings that only quantisers use in the last component of a tensor's name.
const ALWAYS: [&str; 13] = [
    "weight_scale",
    "weight_global_scale",
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "scale_inv",
    "zero_point",
    "absmax",
    "quant_map",
    "qmap",
    "_amax",
    "amax_history",
    "SCB",
];
/// Names of scales that belong to no weight, such as those of the KV cache. They only count in a
/// quantised model.
const IN_A_QUANTISED_MODEL: [&str; 6] =
    ["k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "output_scale"];
/// Substrings that mark a scale or a code book, if the same module has a quantised weight.
const BESIDE_A_WEIGHT: [&str; 8] =
    ["scale", "zero", "biases", "offset", "shift", "max", "codebook", "centroid"];
/// Name suffixes of integer tensors that hold packed weights.
const PACKED: [&str; 13] = [
    "weight", "_packed", "_blocks", "_proj", "qzeros", "scales", "W_q", "codes", "indices",
    "_data", "qdata", "state1", "state2",
];

/// For each tensor, whether it is a quantised weight or belongs to one.
pub(super) fn find(config: &Value, tensors: &[(String, Tensor)]) -> Vec<bool> {
    // bitsandbytes may store packed weights under any float dtype, so they are recognised by their
    // state: `X.weight.absmax` marks `X.weight`.
    let packed_by_bitsandbytes: HashSet<_> =
        tensors.iter().filter_map(|(name, _)| name.strip_suffix(".absmax")).collect();
    let is_weight = |(name, tensor): &(String, Tensor)| {
        let dtype = tensor.dtype();
        let is_narrow_float = dtype.name().starts_with("float") && !dtype.is_wide_float();
        let is_packed = dtype.name().contains("int")
            && dtype.size() < 8
            && PACKED.iter().any(|end| name.ends_with(end));
        is_narrow_float || is_packed || packed_by_bitsandbytes.contains(name.as_str())
    };
    let weights = tensors.iter().filter(|it| is_weight(it));
    // A scale of `X.weight` is named either like `X.scale` or like `X.weight.scale`.
    let modules: HashSet<_> = weights.flat_map(|it| [module_and_leaf(&it.0).0, &it.0]).collect();
    let is_quantised_model = !modules.is_empty() || !config["quantization_config"].is_null();
    let is_scale = |name: &str| {
        let (module, leaf) = module_and_leaf(name);
        let has_word = |word: &&str| leaf.contains(word);
        ALWAYS.iter().any(has_word)
            || module.ends_with("_quantizer") && leaf.starts_with('_')
            || is_quantised_model && IN_A_QUANTISED_MODEL.contains(&leaf)
            || modules.contains(module) && BESIDE_A_WEIGHT.iter().any(has_word)
    };
    tensors.iter().map(|it| is_weight(it) || is_scale(&it.0)).collect()
}
