//! Qwen2-MoE, which adds a gated shared expert.

use super::Field::{self, Always, Same};
use super::llama::PLAIN;
use super::qwen2::{WINDOW_KEYS, read_window, write_windowed_layers};
use super::rope::ROPE;
use super::shared::{DECODER, DENSE_LAYERS, NORM_TOPK_PROB, SILU, read_layer_types, sizes};
use super::{Custom, Family};
use crate::megatron::class::ModelClass;
use crate::rule::{Naming, Renames};
use crate::settings::setting;

pub(super) const SHARED_EXPERT: Renames = &[(".shared_experts.", ".shared_expert.")];

pub(super) const QWEN2_MOE: Family = Family {
    name: "qwen2_moe",
    architecture: "Qwen2MoeForCausalLM",
    config: &[
        sizes!(vocabulary 151936, hidden 2048, layers 24, heads 16, length 32768),
        DECODER,
        &[
            SILU,
            ROPE,
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("num_key_value_heads", "num_query_groups", "16"),
            Same("head_dim", "kv_channels", "null"),
            Same("qkv_bias", "add_qkv_bias", "true"),
            Same("intermediate_size", "ffn_hidden_size", "5632"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "1408"),
            Same("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "5632"),
            Same("num_experts", "num_moe_experts", "60"),
            Same("num_experts_per_tok", "moe_router_topk", "4"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Always("moe_shared_expert_gate", "true"),
            Always("moe_router_pre_softmax", "true"),
            NORM_TOPK_PROB,
            DENSE_LAYERS,
            Field::Custom(Custom {
                keys: WINDOW_KEYS,
                read: |config, spec| {
                    read_window(config, spec)?;
                    let end = setting(config, "max_window_layers")?.unwrap_or(28);
                    read_layer_types(config, spec, |layer| layer % 2 == 0 && layer < end)
                },
                write: write_windowed_layers,
            }),
        ],
    ],
    tensors: Naming { renames: &[SHARED_EXPERT], ..Naming::USUAL },
    bridge: &ModelClass::GPT_CONFIG,
    ..PLAIN
};
