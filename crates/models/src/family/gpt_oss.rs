//! GPT-OSS, which has attention sinks and a clamped activation.

use serde_json::json;

use super::Field::{self, Always, Only, Same, Stated};
use super::llama::PLAIN;
use super::shared::{DECODER, EXPERT_WIDTH, layer_types, read_layer_types, sizes};
use super::{Custom, Family, rope};
use crate::megatron::class::ModelClass;
use crate::rule::{ExpertLayout, Naming};

pub(super) const GPT_OSS: Family = Family {
    name: "gpt_oss",
    architecture: "GptOssForCausalLM",
    config: &[
        sizes!(vocabulary 201088, hidden 2880, layers 36, heads 64, length 131072),
        DECODER,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("num_key_value_heads", "num_query_groups", "8"),
            Same("head_dim", "kv_channels", "64"),
            Always("attention_sinks", "true"),
            // Megatron has one switch for the biases of attention and of the experts.
            Stated("attention_bias", "true"),
            Always("add_bias_linear", "true"),
            Always("activation", "quick_gelu"),
            Only("swiglu_alpha", "1.702"),
            Always("glu_linear_offset", "1"),
            Same("swiglu_limit", "activation_func_clamp_value", "7"),
            Same("intermediate_size", "ffn_hidden_size", "2880"),
            EXPERT_WIDTH,
            Same("num_local_experts|num_experts", "num_moe_experts", "128"),
            Same("num_experts_per_tok", "moe_router_topk", "4"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Same("sliding_window", "sliding_window", "128"),
            Field::Custom(Custom {
                keys: &["layer_types"],
                read: |config, spec| read_layer_types(config, spec, |layer| layer % 2 == 0),
                // transformers needs a window even if no layer has it.
                write: |spec| {
                    let window = spec.attention.sliding_window.unwrap_or(128);
                    json!({"layer_types": layer_types(spec), "sliding_window": window})
                },
            }),
            Always("rotary_base", "150000"),
            Field::Custom(Custom {
                keys: rope::KEYS,
                read: |config, spec| {
                    let published = json!({
                        "rope_type": "yarn",
                        "factor": 32,
                        "truncate": false,
                        rope::ORIGINAL_LENGTH: 4096,
                    });
                    rope::read_whole(&rope::or_default(config, published)?, spec)
                },
                write: |spec| {
                    let mut config = rope::write(spec);
                    config["rope_scaling"] = rope::with_type(rope::scaling(spec));
                    config
                },
            }),
        ],
    ],
    tensors: Naming {
        renames: &[&[(".mlp.gate.", ".mlp.router.")]],
        experts: ExpertLayout::Alternating,
        ..Naming::USUAL
    },
    bridge: &ModelClass::GPT_CONFIG,
    classes: &["GPTOSS"],
    ..PLAIN
};
