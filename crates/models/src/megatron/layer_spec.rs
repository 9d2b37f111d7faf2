//! Checks that a config's `transformer_layer_spec` builds megatron-core's ordinary layer, or that
//! of the config's class.
//!
//! A spec is a function, a `functools.partial` of one, or a tree of modules. Any part that is not
//! listed here may compute anything, so it is refused.

use serde_json::Value;
use trainio_core::Result;

use super::class::ModelClass;
use super::python_names::{known_name, target};
use crate::settings::{Object, given, no_counterpart};

/// The fields that choose the code of a model's layers.
pub(crate) const KEYS: [&str; 5] = [
    "transformer_layer_spec",
    "mtp_layer_spec",
    "mtp_layer_spec_transform",
    "hybrid_stack_spec",
    "mamba_stack_spec",
];

/// The functions that return the ordinary layer.
const FUNCTIONS: [&str; 12] = [
    "get_transformer_block_with_experimental_attention_variant_spec",
    "get_default_hybrid_stack_spec",
    "get_default_mamba_stack_spec",
    "transformer_engine_hybrid_stack_spec",
    "transformer_engine_mamba_stack_spec",
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "transformer_engine_full_layer_spec",
    "get_gpt_decoder_block_spec",
    "get_bert_layer_with_transformer_engine_spec",
    "get_bert_layer_local_spec",
];
/// The arguments of those functions that are safe to ignore. They choose kernels or pipeline
/// stages, or their effect is checked against the tensors.
const HARMLESS_ARGUMENTS: [&str; 4] =
    ["use_transformer_engine", "normalization", "vp_stage", "pp_rank"];

/// The modules of that layer, and the classes that hold them. Which norms a layer has, and of which
/// kind, shows in its tensors.
const MODULES: [&str; 30] = [
    "ModuleSpec",
    "TransformerBlockSubmodules",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "IdentityOp",
    "IdentityFuncOp",
    "get_bias_dropout_add",
    "FusedLayerNorm",
    "WrappedTorchNorm",
    "TENorm",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "DotProductAttention",
    "TEDotProductAttention",
    "MLP",
    "MLPSubmodules",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "TEColumnParallelLinear",
    "TERowParallelLinear",
    "TELayerNormColumnParallelLinear",
    "MoELayer",
    "MoESubmodules",
    "TopKRouter",
    "SequentialMLP",
    "SharedExpertMLP",
    "_build_shared_experts",
    "TEGroupedMLP",
    "TEColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear",
];

pub(super) fn check(config: &Object, class: &ModelClass) -> Result<()> {
    let specs = KEYS.into_iter().filter_map(|key| Some((key, given(config, key)?)));
    specs.into_iter().try_for_each(|(key, spec)| check_spec(key, spec, config, class))
}

fn check_spec(key: &str, spec: &Value, config: &Object, class: &ModelClass) -> Result<()> {
    let name = known_name(target(spec).unwrap_or("an object"));
    if !FUNCTIONS.contains(&name) && !class.functions.contains(&name) {
        let class = given(config, "_target_").and_then(Value::as_str).unwrap_or_default();
        let mask = if class.contains("Bert") { "padding" } else { "causal" };
        // A hybrid stack lists a layer for each of megatron-core's blocks. The pattern says which
        // of them are built.
        let is_known = |name: &str| match key.ends_with("stack_spec") {
            true => name.starts_with("megatron.core."),
            false => MODULES.contains(&known_name(name)),
        };
        return match MODULES.contains(&name) {
            true => check_modules(key, spec, mask, &is_known),
            false => Err(no_counterpart(key, name)),
        };
    }
    let changes_layer = |(argument, value): &(&String, &Value)| match argument.as_str() {
        "_target_" | "_call_" | "_partial_" => false,
        "_args_" => value.as_array().is_none_or(|it| !it.is_empty()),
        other => !HARMLESS_ARGUMENTS.contains(&other) && **value != false,
    };
    match spec.as_object().into_iter().flatten().find(changes_layer) {
        Some((argument, value)) => {
            Err(no_counterpart(&format!("{key}.{argument}"), &value.to_string()))
        }
        None => Ok(()),
    }
}

/// Checks a tree of modules. `is_known` takes a module's full name.
pub(crate) fn check_modules(
    key: &str,
    spec: &Value,
    mask: &str,
    is_known: &dyn Fn(&str) -> bool,
) -> Result<()> {
    let name = spec.get("_target_").and_then(Value::as_str);
    match name.map(|it| it.trim_end_matches(".as_mlp_submodule")) {
        Some(name) if known_name(name) == "AttnMaskType" => {
            return match spec["_name_"].as_str().unwrap_or("?") {
                own if own == mask => Ok(()),
                other => Err(no_counterpart("attn_mask_type", other)),
            };
        }
        Some(name) if !is_known(name) => return Err(no_counterpart(key, known_name(name))),
        _ => {}
    }
    let mut arguments = spec["params"].as_object().into_iter().flat_map(Object::keys);
    if let Some(argument) =
        arguments.find(|it| !["attn_mask_type", "chunk_size"].contains(&it.as_str()))
    {
        return Err(no_counterpart(key, &format!("a module with `{argument}`")));
    }
    let fields = spec.as_object().into_iter().flat_map(Object::values);
    let mut parts = fields.chain(spec.as_array().into_iter().flatten());
    parts.try_for_each(|it| check_modules(key, it, mask, is_known))
}
