//! The `args` that Megatron-LM saves, which hold the model's settings under the names of its
//! command-line flags.

use serde_json::json;
use trainio_checkpoint::Dtype;
use trainio_core::{Error, Result};

use super::{config, flags};
use crate::spec::{Activation, Object, Positions, Spec, given, object, setting};

/// A flag, and the config field that it sets.
const RENAMED: [(&str, &str); 5] = [
    ("norm_epsilon", "layernorm_epsilon"),
    ("apply_layernorm_1p", "layernorm_zero_centered_gamma"),
    ("num_experts", "num_moe_experts"),
    ("use_rope_scaling", "rope_scaling"),
    ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
];

pub(crate) fn write(spec: &Spec, dtype: Dtype) -> Result<Object> {
    config::check_core_model("Megatron", spec)?;
    let mut args = config::write(spec, dtype, "");
    args.extend(config::write_newer_fields(spec));
    for (flag, field) in RENAMED {
        args.extend(args.get(field).cloned().map(|value| (flag.into(), value)));
    }
    let derived = ["activation_func", "gated_linear_unit", "bias_activation_fusion"];
    args.retain(|key, _| !derived.contains(&key.as_str()));
    args.extend(object(json!({
        "swiglu": spec.activation == Activation::Silu,
        "squared_relu": spec.activation == Activation::Relu2,
        "bias_gelu_fusion": spec.activation == Activation::GeluNew,
        "group_query_attention": spec.num_query_groups != spec.num_attention_heads,
        "untie_embeddings_and_output_weights": !spec.share_embeddings_and_output_weights,
        "max_position_embeddings": spec.seq_length,
        "add_position_embedding": true,
        "use_rotary_position_embeddings": spec.position_embedding_type == Positions::Rope,
        "rotary_percent": 1.0,
        "rotary_interleaved": false,
        "apply_layernorm_1p": false,
        "bert_binary_head": spec.bert_binary_head,
        "padded_vocab_size": spec.padded_vocab_size(),
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
    })));
    config::check_written("Megatron-LM", &as_config(&args)?, spec)?;
    flags::for_args(&args)?;
    Ok(args)
}

/// Translates `args` into megatron-core config fields, as Megatron-LM does.
pub(crate) fn as_config(args: &Object) -> Result<Object> {
    let flag = |key, default| Ok::<_, Error>(setting(args, key)?.unwrap_or(default));
    if let Some(custom) = given(args, "spec").filter(|it| **it != json!(["local"])) {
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
    Ok(config)
}
