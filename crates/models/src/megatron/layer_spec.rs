//! Checks that a config's `transformer_layer_spec` builds megatron-core's ordinary layer.
//!
//! A spec is a function, a `functools.partial` of one, or a tree of modules. Any part that is not
//! listed here may compute anything, so it is refused.

use serde_json::Value;
use trainio_core::Result;

use super::python_names::{known_name, target};
use crate::spec::{Object, given, no_counterpart};

const KEY: &str = "transformer_layer_spec";

/// The functions that return the ordinary layer.
const FUNCTIONS: [&str; 7] = [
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
    // These two are built only if `moe_shared_expert_intermediate_size` is set, which is refused.
    "SharedExpertMLP",
    "_build_shared_experts",
    "TEGroupedMLP",
    "TEColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear",
];

pub(super) fn check(config: &Object) -> Result<()> {
    let Some(spec) = given(config, KEY) else { return Ok(()) };
    let name = target(spec).unwrap_or("an object");
    if !FUNCTIONS.contains(&known_name(name)) {
        let class = given(config, "_target_").and_then(Value::as_str).unwrap_or_default();
        return match MODULES.contains(&known_name(name)) {
            true => check_modules(spec, if class.contains("Bert") { "padding" } else { "causal" }),
            false => Err(no_counterpart(KEY, known_name(name))),
        };
    }
    let changes_layer = |(argument, value): &(&String, &Value)| match argument.as_str() {
        "_target_" | "_call_" | "_partial_" => false,
        "_args_" => value.as_array().is_none_or(|it| !it.is_empty()),
        other => !HARMLESS_ARGUMENTS.contains(&other) && **value != false,
    };
    match spec.as_object().into_iter().flatten().find(changes_layer) {
        Some((argument, value)) => {
            Err(no_counterpart(&format!("{KEY}.{argument}"), &value.to_string()))
        }
        None => Ok(()),
    }
}

fn check_modules(spec: &Value, mask: &str) -> Result<()> {
    let name = spec.get("_target_").and_then(Value::as_str);
    match name.map(|it| known_name(it.trim_end_matches(".as_mlp_submodule"))) {
        Some("AttnMaskType") if spec["_name_"] == mask => return Ok(()),
        Some("AttnMaskType") => {
            return Err(no_counterpart("attn_mask_type", spec["_name_"].as_str().unwrap_or("?")));
        }
        Some(name) if !MODULES.contains(&name) => return Err(no_counterpart(KEY, name)),
        _ => {}
    }
    let mut arguments = spec["params"].as_object().into_iter().flat_map(Object::keys);
    if let Some(argument) = arguments.find(|it| *it != "attn_mask_type") {
        return Err(no_counterpart(KEY, &format!("a module with `{argument}`")));
    }
    let fields = spec.as_object().into_iter().flat_map(Object::values);
    fields.chain(spec.as_array().into_iter().flatten()).try_for_each(|it| check_modules(it, mask))
}
