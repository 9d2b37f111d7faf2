//! Gemma 3's language model, which has a second norm after each block, and a RoPE base of its own
//! in the layers with a sliding window.

use serde_json::{Value, json};
use trainio_core::Result;

use super::Field::{self, Always, Only, Same};
use super::llama::PLAIN;
use super::shared::{DECODER, WINDOW_KINDS, layer_types, read_layer_types, sizes};
use super::{Custom, Family, gemma3_bridge, rope};
use crate::block::mlp::Activation;
use crate::rule::Naming;
use crate::settings::{Object, object, require_all, setting};
use crate::spec::Spec;

pub(super) const GEMMA3_TEXT: Family = Family {
    name: "gemma3_text",
    architecture: "Gemma3ForCausalLM",
    config: &[
        sizes!(vocabulary 262208, hidden 2304, layers 26, heads 8, length 131072),
        DECODER,
        &[
            Same("tie_word_embeddings", "share_embeddings_and_output_weights", "true"),
            Same("hidden_activation", "activation", "gelu_pytorch_tanh"),
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("intermediate_size", "ffn_hidden_size", "9216"),
            Same("num_key_value_heads", "num_query_groups", "4"),
            Same("head_dim", "kv_channels", "256"),
            Same("sliding_window", "sliding_window", "4096"),
            Always("qk_layernorm", "true"),
            Always("scales_embeddings", "true"),
            Only("attention_bias", "false"),
            Only("attn_logit_softcapping", "null"),
            Only("final_logit_softcapping", "null"),
            Only("use_bidirectional_attention", "false"),
            Field::Custom(Custom {
                keys: &["query_pre_attn_scalar", "layer_types", "sliding_window_pattern"],
                read: read_layers,
                write: write_layers,
            }),
            Field::Custom(Custom {
                keys: &["rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq"],
                read: read_rope,
                write: |spec| {
                    let mut config = rope::write(spec);
                    config["rope_local_base_freq"] = spec.positions.local_rotary_base.into();
                    config
                },
            }),
        ],
    ],
    tensors: Naming { zero_centered_gamma: true, ..Naming::USUAL },
    bridge: &gemma3_bridge::PROVIDER,
    classes: &["Gemma3"],
    ..PLAIN
};

fn read_layers(config: &Object, spec: &mut Spec) -> Result<()> {
    spec.post_norm_epsilon = Some(spec.layernorm_epsilon);
    let scalar = setting::<std::num::NonZeroU32>(config, "query_pre_attn_scalar")?;
    spec.attention.softmax_scale = Some(f64::from(scalar.map_or(256, |it| it.get())).powf(-0.5));
    let period = setting(config, "sliding_window_pattern")?.unwrap_or(6);
    read_layer_types(config, spec, |layer| !(layer + 1).is_multiple_of(period))
}

fn write_layers(spec: &Spec) -> Value {
    let mut config = json!({
        "query_pre_attn_scalar": spec.attention.scale().powi(-2).round() as u32,
        "layer_types": layer_types(spec),
        // transformers needs a window even if no layer has it.
        "sliding_window": spec.attention.sliding_window.unwrap_or(4096),
    });
    if spec.mlp.activation == Activation::GeluNew {
        // Serving engines know the function only by this one of its names.
        config["hidden_activation"] = "gelu_pytorch_tanh".into();
    }
    config
}

/// transformers 5 has RoPE parameters for each kind of layer. Version 4's keys describe the layers
/// with full attention, and add `rope_local_base_freq`.
fn read_rope(config: &Object, spec: &mut Spec) -> Result<()> {
    let by_kind: Object = setting(config, "rope_parameters")?.unwrap_or_default();
    let [local, global] = WINDOW_KINDS.map(|kind| setting::<Object>(&by_kind, kind));
    let (local, mut global) = (local?.unwrap_or_default(), global?.unwrap_or_default());
    require_all(&local, &[("rope_type", "default"), ("type", "default")])?;
    let base = setting(&local, "rope_theta")?.or(setting(config, "rope_local_base_freq")?);
    (spec.positions.local_rotary_base, spec.positions.rotary_base) = (base.or(Some(1e4)), 1e6);
    global.extend(setting::<Object>(config, "rope_scaling")?.unwrap_or_default());
    let flat = json!({"rope_theta": config.get("rope_theta"), "rope_parameters": global});
    rope::read_whole(&object(flat), spec)
}
