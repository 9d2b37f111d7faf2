//! A [`Spec`] under the field names of megatron-core's `TransformerConfig` and `GPTModel`.

use serde_json::{Value, json};
use trainio_checkpoint::Dtype;
use trainio_core::{Error, Result};

use super::layer_spec;
use super::python_names::{known_name, reference, target};
use crate::spec::{
    Activation, Object, Positions, RopeScaling, Spec, Stack, given, literal, no_counterpart,
    object, require, setting,
};

/// The fields that have the same name and meaning in a [`Spec`].
const SAME: [&str; 20] = [
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "normalization",
    "layernorm_epsilon",
    "gated_linear_unit",
    "add_bias_linear",
    "add_qkv_bias",
    "qk_layernorm",
    "share_embeddings_and_output_weights",
    "position_embedding_type",
    "rotary_base",
    "hidden_dropout",
    "attention_dropout",
    "init_method_std",
    "seq_length",
    "vocab_size",
];
const SAME_FOR_EXPERTS: [&str; 5] = [
    "num_moe_experts",
    "moe_ffn_hidden_size",
    "moe_router_topk",
    "moe_router_pre_softmax",
    "moe_input_jitter_eps",
];

/// Settings that change the output and that no family supports, each with the value that turns it
/// off. Any other value is refused.
const REFUSED: [(&str, &str); 26] = [
    ("apply_residual_connection_post_layernorm", "false"),
    ("multi_latent_attention", "false"),
    ("experimental_attention_variant", "null"),
    ("linear_attention_freq", "null"),
    ("is_hybrid_model", "false"),
    ("hybrid_override_pattern", "null"),
    ("hybrid_layer_pattern", "null"),
    ("heterogeneous_block_specs", "false"),
    ("heterogeneous_layers_config_path", "null"),
    ("heterogeneous_layers_config_encoded_json", "null"),
    ("mtp_num_layers", "0"),
    ("softmax_type", "vanilla"),
    ("attn_logit_softcapping", "null"),
    ("attention_output_gate", "false"),
    ("qk_l2_norm", "false"),
    ("no_rope_freq", "null"),
    ("glu_linear_offset", "0"),
    ("activation_func_clamp_value", "null"),
    ("activation_func_tanh_clamp_scale", "null"),
    ("activation_func_tanh_clamp_scale_linear", "null"),
    ("use_mup", "false"),
    ("enable_mhc_connections", "false"),
    ("wide_residual", "null"),
    ("wide_residual_num_streams", "null"),
    ("moe_mlp_glu_interleave_size", "null"),
    // ModelOpt's quantisation, pruning and draft models.
    ("transformations", "null"),
];
const REFUSED_FOR_EXPERTS: [(&str, &str); 12] = [
    ("moe_shared_expert_intermediate_size", "null"),
    ("moe_router_score_function", "softmax"),
    ("moe_router_enable_expert_bias", "false"),
    ("moe_router_topk_scaling_factor", "1"),
    ("moe_router_group_topk", "null"),
    ("moe_router_topk_limited_devices", "null"),
    ("moe_apply_probs_on_input", "false"),
    ("moe_router_force_load_balancing", "false"),
    ("moe_router_force_biased", "null"),
    ("moe_num_hash_layers", "0"),
    ("moe_latent_size", "null"),
    ("moe_shortcut_connection", "false"),
];

/// The kinds of load balancing that only add a loss. The others change which experts are chosen.
const BALANCING_LOSSES: [&str; 4] = ["none", "aux_loss", "seq_aux_loss", "global_aux_loss"];

/// The values that megatron-core's own Llama 3 scaling has built in.
const LLAMA3: (f64, f64, u64) = (1.0, 4.0, 8192);

/// Storage conventions that change the weights' values or order, but neither their shapes nor what
/// the model computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Conventions {
    pub rotary_interleaved: bool,
    /// A norm multiplies by one plus its weight.
    pub zero_centered_gamma: bool,
}

/// Writes the fields that every framework has. `tanh_gelu` is the dotted name of the framework's
/// function for the tanh approximation of GELU.
pub(crate) fn write(spec: &Spec, dtype: Dtype, tanh_gelu: &str) -> Object {
    let (values, has_experts) = (spec.fields(), spec.num_moe_experts > 0);
    let names = SAME.iter().chain(SAME_FOR_EXPERTS.iter().filter(|_| has_experts));
    let mut config: Object = names.map(|&name| (name.into(), values[name].clone())).collect();
    let activation = match spec.activation {
        Activation::Silu => "torch.nn.functional.silu",
        Activation::Gelu => "torch.nn.functional.gelu",
        Activation::GeluNew => tanh_gelu,
        Activation::Relu => "torch.nn.functional.relu",
        Activation::Relu2 => "megatron.core.activations.squared_relu",
    };
    let linear = match spec.rope_scaling {
        Some(RopeScaling::Linear { factor }) => Some(factor),
        _ => None,
    };
    config.extend(object(json!({
        "activation_func": reference(activation),
        // Fusion is on only for SwiGLU, because fused GELU is the tanh approximation.
        "bias_activation_fusion": spec.activation == Activation::Silu && spec.gated_linear_unit,
        "window_size": spec.sliding_window.map(|window| [window.saturating_sub(1), 0]),
        "seq_len_interpolation_factor": linear,
        "make_vocab_size_divisible_by": spec.vocab_multiple(),
        "params_dtype": reference(&format!("torch.{}", dtype.name())),
        "bf16": dtype == Dtype::BF16,
        "fp16": dtype == Dtype::F16,
    })));
    if spec.rotary_base.fract() == 0.0 {
        config["rotary_base"] = (spec.rotary_base as u64).into();
    }
    if has_experts {
        config.insert("moe_aux_loss_coeff".into(), spec.moe_aux_loss_coeff.into());
        config.insert("moe_layer_freq".into(), spec.moe_layers.as_deref().map_or(1.into(), flags));
        config["moe_input_jitter_eps"] =
            Some(spec.moe_input_jitter_eps).filter(|it| *it > 0.0).into();
    }
    config
}

/// Writes the fields that Megatron and Bridge have and NeMo lacks.
pub(crate) fn write_newer_fields(spec: &Spec) -> Object {
    let mut config = Object::new();
    if let Some(RopeScaling::Llama3 { factor, .. }) = spec.rope_scaling {
        config = object(json!({"rope_scaling": true, "rope_scaling_factor": factor}));
    }
    config.extend(
        spec.window_layers.as_deref().map(|it| ("window_attn_skip_freq".into(), flags(it))),
    );
    config
}

fn flags(layers: &[bool]) -> Value {
    layers.iter().map(|&flag| u8::from(flag)).collect()
}

/// Reads a config. It does not say whether the model is an encoder or a decoder, or which output
/// heads it has. Those are inferred from the tensors later.
pub(crate) fn read(config: &Object) -> Result<(Spec, Conventions)> {
    let names = SAME.iter().chain(&SAME_FOR_EXPERTS);
    let fields = names.filter_map(|&name| Some((name, name, config.get(name)?)));
    let mut spec = Spec::from_fields(fields)?;
    let has_experts = spec.num_moe_experts > 0;
    for (key, only) in REFUSED.iter().chain(REFUSED_FOR_EXPERTS.iter().filter(|_| has_experts)) {
        require(config, key, &literal(only))?;
    }
    refuse_other_computation(config, &spec)?;

    let flag = |key| Ok::<_, Error>(setting(config, key)?.unwrap_or(false));
    let is_fused =
        flag("bias_activation_fusion")? && (spec.add_bias_linear || spec.gated_linear_unit);
    let is_in_engine = config.get("transformer_impl").is_none_or(|it| it != "local")
        && (flag("use_te_activation_func")? || flag("use_transformer_engine_op_fuser")?);
    spec.activation = match given(config, "activation_func").map(|it| target(it).map(known_name)) {
        // The fused kernel and Transformer Engine's kernel both compute the tanh approximation.
        None | Some(Some("gelu")) if is_fused || is_in_engine => Activation::GeluNew,
        None | Some(Some("gelu")) => Activation::Gelu,
        Some(Some("silu")) => Activation::Silu,
        Some(Some("openai_gelu" | "fast_gelu" | "unfused_fast_gelu")) => Activation::GeluNew,
        Some(Some("relu")) => Activation::Relu,
        Some(Some("squared_relu")) => Activation::Relu2,
        Some(other) => return Err(no_counterpart("activation_func", other.unwrap_or("an object"))),
    };
    let is_rope = spec.position_embedding_type == Positions::Rope;
    if let Some(longest) = setting::<u64>(config, "max_position_embeddings")? {
        spec.seq_length = if is_rope { longest.max(spec.seq_length) } else { longest };
    }
    spec.rope_scaling = read_rope_scaling(config)?;
    spec.sliding_window = match setting::<(i64, i64)>(config, "window_size")? {
        None | Some((-1, _)) => None,
        Some((before @ 0.., 0)) => Some(before as u64 + 1),
        Some(other) => return Err(no_counterpart("window_size", &format!("{other:?}"))),
    };
    let layers = spec.num_layers;
    spec.window_layers =
        pattern(config, "window_attn_skip_freq", layers, |at, n| (at + 1) % n != 0)?;
    spec.moe_layers = pattern(config, "moe_layer_freq", layers, |at, n| at % n == 0)?;
    // A run that combines several load-balancing losses has a list of coefficients. No family can
    // express that, so it is read as 0.
    spec.moe_aux_loss_coeff =
        given(config, "moe_aux_loss_coeff").and_then(Value::as_f64).unwrap_or(0.0);
    let conventions = Conventions {
        rotary_interleaved: is_rope && flag("rotary_interleaved")?,
        zero_centered_gamma: flag("layernorm_zero_centered_gamma")?,
    };
    Ok((spec.normalized()?, conventions))
}

/// Fails unless reading `config` back gives `spec`. `holder` names the target framework in the
/// error.
pub(crate) fn check_written(holder: &str, config: &Object, spec: &Spec) -> Result<()> {
    if spec.num_moe_experts > 0 && spec.moe_router_topk == 1 && !spec.moe_router_pre_softmax {
        let message =
            "Megatron refuses a softmax over one chosen expert (`num_experts_per_tok` = 1)";
        return Err(Error::unsupported(message));
    }
    let Spec {
        stack, vocab_size, num_tokentypes, add_pooler, add_lm_head, bert_binary_head, ..
    } = *spec;
    let (rest, _) = read(config)?;
    let reread = Spec {
        stack,
        vocab_size,
        num_tokentypes,
        add_pooler,
        add_lm_head,
        bert_binary_head,
        ..rest
    };
    spec.check_round_trip(holder, &reread)
}

/// Fails unless megatron-core's own `BertModel` or `GPTModel` can express this model.
pub(crate) fn check_core_model(holder: &str, spec: &Spec) -> Result<()> {
    let lacks = match spec.stack {
        Stack::PostNormEncoder => "a BERT that normalises after each residual",
        Stack::PreNormEncoder if !spec.add_lm_head => "a BERT without its prediction head",
        Stack::PreNormEncoder if spec.add_pooler != spec.bert_binary_head => {
            "a BERT with a pooler and no next-sentence head"
        }
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!("{holder} has no counterpart for {lacks}"))
        .with_hint("import it with `--to nemo`"))
}

fn refuse_other_computation(config: &Object, spec: &Spec) -> Result<()> {
    if spec.position_embedding_type == Positions::Rope {
        require(config, "rotary_percent", &json!(1))?;
    }
    let usual_scale = (spec.kv_channels as f64).powf(-0.5);
    if setting::<f64>(config, "softmax_scale")?
        .is_some_and(|it| (it / usual_scale - 1.0).abs() > 1e-9)
    {
        require(config, "softmax_scale", &usual_scale.into())?;
    }
    if spec.num_moe_experts > 0 {
        const KEY: &str = "moe_router_load_balancing_type";
        let kinds = given(config, KEY).map(|it| it.as_array().cloned().unwrap_or(vec![it.clone()]));
        let is_loss = |kind: &Value| BALANCING_LOSSES.iter().any(|it| kind == it);
        if let Some(kind) = kinds.into_iter().flatten().find(|kind| !is_loss(kind)) {
            return Err(no_counterpart(KEY, kind.to_string().trim_matches('"')));
        }
    }
    layer_spec::check(config)
}

fn read_rope_scaling(config: &Object) -> Result<Option<RopeScaling>> {
    let number = |key, default| Ok::<_, Error>(setting(config, key)?.unwrap_or(default));
    // NeMo stores Llama 3 scaling in a separate config class, with `scale_factor` and the other
    // three values as fields.
    let factor = match setting(config, "rope_scaling")? {
        Some(true) => Some(number("rope_scaling_factor", 8.0)?),
        _ => setting(config, "scale_factor")?,
    };
    match (factor, setting::<f64>(config, "seq_len_interpolation_factor")?.filter(|it| *it != 1.0))
    {
        (None, linear) => Ok(linear.map(|factor| RopeScaling::Linear { factor })),
        (Some(factor), None) => Ok(Some(RopeScaling::Llama3 {
            factor,
            low_freq_factor: number("low_freq_factor", LLAMA3.0)?,
            high_freq_factor: number("high_freq_factor", LLAMA3.1)?,
            original_max_position_embeddings: setting(config, "old_context_len")?
                .unwrap_or(LLAMA3.2),
        })),
        (Some(_), Some(_)) => {
            Err(no_counterpart("seq_len_interpolation_factor", "set beside `rope_scaling`"))
        }
    }
}

/// A flag for each layer, given as a list or as a period.
fn pattern(
    config: &Object,
    key: &str,
    num_layers: u64,
    is_set: fn(u64, u64) -> bool,
) -> Result<Option<Vec<bool>>> {
    Ok(match given(config, key).and_then(Value::as_u64) {
        Some(period @ 1..) => Some((0..num_layers).map(|layer| is_set(layer, period)).collect()),
        _ => setting::<Vec<u8>>(config, key)?.map(|all| all.iter().map(|it| *it != 0).collect()),
    })
}
