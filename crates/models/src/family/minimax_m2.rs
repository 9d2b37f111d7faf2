//! MiniMax-M2, which has a sigmoid router, and norms of queries and keys that span all heads.

use serde_json::json;

use super::Field::{self, Always, Only, Same, Stated};
use super::llama::PLAIN;
use super::mistral::{EXPERT_NAMES, SPARSE_BLOCK};
use super::rope::PARTIAL_ROPE;
use super::shared::{DECODER, EXPERT_WIDTH, SILU, sizes};
use super::{Custom, Family};
use crate::megatron::class::{ModelClass, in_bridge};
use crate::megatron::python_names::reference;
use crate::rule::Naming;
use crate::settings::setting;

pub(super) const MINIMAX_M2: Family = Family {
    name: "minimax_m2",
    architecture: "MiniMaxM2ForCausalLM",
    published_code: &["modeling_minimax_m2"],
    config: &[
        sizes!(vocabulary 200064, hidden 3072, layers 62, heads 48, length 196608),
        DECODER,
        &[
            SILU,
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("num_key_value_heads", "num_query_groups", "8"),
            Same("head_dim", "kv_channels", "128"),
            Always("qk_layernorm", "true"),
            Always("qk_norm_spans_heads", "true"),
            Stated("use_qk_norm", "true"),
            Only("qk_norm_type", "per_layer"),
            Only("sliding_window", "null"),
            Always("rotary_base", "5e6"),
            // `partial_rotary_factor` wins over this key, so it is read first.
            Field::Custom(Custom {
                keys: &["rotary_dim"],
                read: |config, spec| {
                    let width = spec.attention.kv_channels.max(1) as f64;
                    spec.positions.rotary_percent =
                        setting(config, "rotary_dim")?.unwrap_or(width) / width;
                    Ok(())
                },
                write: |spec| {
                    let width = spec.attention.kv_channels as f64;
                    json!({"rotary_dim": (width * spec.positions.rotary_percent) as u64})
                },
            }),
            PARTIAL_ROPE,
            Same("intermediate_size", "ffn_hidden_size", "1536"),
            EXPERT_WIDTH,
            Same("num_local_experts|num_experts", "num_moe_experts", "256"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Same("router_jitter_noise", "moe_input_jitter_eps", "0"),
            Always("moe_router_score_function", "sigmoid"),
            Always("moe_router_enable_expert_bias", "true"),
            Stated("scoring_func", "sigmoid"),
            Stated("use_routing_bias", "true"),
        ],
    ],
    tensors: Naming {
        renames: &[&[(".gate.e_score", ".e_score")], SPARSE_BLOCK, EXPERT_NAMES],
        ..Naming::USUAL
    },
    bridge: &ModelClass {
        functions: &["minimax_m2_layer_spec"],
        write: |_, fields| {
            let layer =
                reference(&in_bridge("minimax_m2.minimax_m2_provider.minimax_m2_layer_spec"));
            fields.insert("transformer_layer_spec".into(), layer);
            Ok(())
        },
        read: |_| Ok(json!({"qk_norm_spans_heads": true})),
        ..ModelClass::GPT_CONFIG
    },
    ..PLAIN
};
