//! The `args` that Megatron-LM saves, which hold the model's settings under the names of its
//! command-line flags.

use serde_json::{Value, json};
use trainio_checkpoint::Dtype;
use trainio_core::{Error, Result};

use super::config::{self, Config};
use super::flags;
use crate::block::latent_attention;
use crate::block::mlp::Activation;
use crate::rule::{Conventions, Numbering};
use crate::settings::{Object, given, object, setting};
use crate::spec::Spec;

/// The `--spec` with which `pretrain_hybrid.py` builds megatron-core's own blocks, and its name in
/// earlier releases.
const HYBRID_SPECS: [[&str; 2]; 2] = [
    ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
    ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
];
/// The YaRN settings whose flags do not start with `yarn`.
const YARN_FLAGS: [&str; 3] = ["rotary_scaling_factor", "mscale", "mscale_all_dim"];

/// A flag, and the config field that it sets.
const RENAMED: [(&str, &str); 5] = [
    ("norm_epsilon", "layernorm_epsilon"),
    ("apply_layernorm_1p", "layernorm_zero_centered_gamma"),
    ("num_experts", "num_moe_experts"),
    ("use_rope_scaling", "rope_scaling"),
    ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
];

pub(crate) fn write(spec: &Spec, conventions: Conventions, dtype: Dtype) -> Result<Object> {
    config::check_core_model("Megatron", spec)?;
    let mut args = config::write(spec, conventions, dtype, "")?;
    config::write_newer_fields(spec, &mut args)?;
    let lacks = |what: &str| Err(Error::unsupported(format!("Megatron-LM has no {what}")));
    let scheme = args["position_embedding_type"].clone();
    if spec.has(&latent_attention::BLOCK) && spec.latent_attention.q_lora_rank.is_none() {
        return lacks("latent attention whose queries skip the norm (`q_lora_rank` is null)");
    } else if spec.mtp_num_layers > 0 && scheme == "yarn" {
        return lacks("MTP head in a model with YaRN");
    }
    for flag in YARN_FLAGS {
        let value = args.shift_remove(&format!("yarn_{flag}"));
        args.extend(value.map(|value| (flag.into(), value)));
    }
    if conventions.numbering == Numbering::Blocks {
        args.insert("spec".into(), json!(HYBRID_SPECS[0]));
    }
    for (flag, field) in RENAMED {
        args.extend(args.get(field).cloned().map(|value| (flag.into(), value)));
    }
    // No flag sets these. Reading the `args` back shows whether the model needs them.
    let unset = [
        "activation_func",
        "gated_linear_unit",
        "bias_activation_fusion",
        "beta_fast",
        "beta_slow",
    ];
    args.retain(|key, _| !unset.contains(&key.as_str()));
    let activation = spec.mlp.activation;
    args.extend(object(json!({
        "swiglu": activation == Activation::Silu,
        "squared_relu": activation == Activation::Relu2,
        "bias_gelu_fusion": activation == Activation::GeluNew,
        "group_query_attention": spec.attention.num_query_groups != spec.num_attention_heads,
        "untie_embeddings_and_output_weights": !spec.share_embeddings_and_output_weights,
        "max_position_embeddings": spec.seq_length,
        "add_position_embedding": true,
        "use_rotary_position_embeddings": scheme == "rope",
        "rotary_percent": spec.positions.rotary_percent,
        "rotary_interleaved": false,
        "apply_layernorm_1p": conventions.zero_centered_gamma,
        "bert_binary_head": spec.bert_binary_head,
        "padded_vocab_size": spec.padded_vocab_size(),
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
    })));
    if activation == Activation::QuickGelu {
        args.insert("quick_geglu".into(), true.into());
    }
    Config::plain(as_config(&args)?).check_holds("Megatron-LM", spec)?;
    flags::for_args(&args)?;
    Ok(args)
}

/// Translates `args` into megatron-core config fields, as Megatron-LM does.
pub(crate) fn as_config(args: &Object) -> Result<Object> {
    let flag = |key, default| Ok::<_, Error>(setting(args, key)?.unwrap_or(default));
    let is_plain =
        |it: &Value| *it == json!(["local"]) || HYBRID_SPECS.iter().any(|own| *it == json!(own));
    if let Some(custom) = given(args, "spec").filter(|it| !is_plain(it)) {
        let message = format!("`spec` is {custom}, and a custom layer may compute anything");
        return Err(Error::unsupported(message));
    }
    let mut config = args.clone();
    for (flag, field) in RENAMED {
        config.extend(given(args, flag).map(|value| (field.into(), value.clone())));
    }
    // Only the models from before megatron-core obey `--openai-gelu`.
    let is_core = flag("use_mcore_models", false)? || !flag("use_legacy_models", true)?;
    let (activation, is_gated) = match () {
        () if flag("swiglu", false)? => ("silu", true),
        () if flag("squared_relu", false)? => ("squared_relu", false),
        () if flag("quick_geglu", false)? => ("quick_gelu", true),
        () if flag("openai_gelu", false)? && !is_core => ("openai_gelu", false),
        () => ("gelu", false),
    };
    config.extend(object(json!({
        "activation_func": activation,
        "gated_linear_unit": is_gated,
        "bias_activation_fusion": flag("bias_gelu_fusion", true)?,
        "share_embeddings_and_output_weights": !flag("untie_embeddings_and_output_weights", false)?,
    })));
    if !flag("group_query_attention", false)? {
        config.remove("num_query_groups");
    }
    if flag("use_rotary_position_embeddings", false)? {
        config.insert("position_embedding_type".into(), "rope".into());
    }
    if config.get("position_embedding_type").is_some_and(|it| it == "yarn") {
        for flag in YARN_FLAGS {
            config.extend(given(args, flag).map(|value| (format!("yarn_{flag}"), value.clone())));
        }
        // Null means the default here, which is to round.
        config.retain(|key, value| !(key.starts_with("yarn_") && value.is_null()));
    }
    Ok(config)
}
