//! Qwen3 and Qwen3-MoE.

use super::Field::{self, Always, Only, Same};
use super::llama::{LIKE_7B, PLAIN};
use super::qwen2::{CONFIG, DENSE_CONFIG, read_window, write_window};
use super::shared::{DECODER, DENSE_LAYERS, NORM_TOPK_PROB, SILU};
use super::{Custom, Family};
use crate::nemo::NemoClass;

pub(super) const ATTENTION: &[Field] =
    &[Only("attention_bias", "false"), Always("qk_layernorm", "true")];

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    architecture: "Qwen3ForCausalLM",
    config: &[
        LIKE_7B,
        DECODER,
        CONFIG,
        DENSE_CONFIG,
        ATTENTION,
        &[Same("head_dim", "kv_channels", "128")],
    ],
    classes: &["Qwen3"],
    nemo: Some(NemoClass::new("gpt.model.qwen3", "Qwen3Model", "Qwen3Config").with_max_positions()),
    ..PLAIN
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3_moe",
    architecture: "Qwen3MoeForCausalLM",
    config: &[
        &[SILU],
        DECODER,
        CONFIG,
        ATTENTION,
        &[
            Same("hidden_size", "hidden_size", "2048"),
            Same("num_hidden_layers", "num_layers", "24"),
            Same("num_attention_heads", "num_attention_heads", "32"),
            Same("num_key_value_heads", "num_query_groups", "4"),
            Same("head_dim", "kv_channels", "null"),
            Same("intermediate_size", "ffn_hidden_size", "6144"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "768"),
            Same("num_experts|num_local_experts", "num_moe_experts", "128"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Field::Custom(Custom {
                keys: &["use_sliding_window", "sliding_window"],
                read: read_window,
                write: write_window,
            }),
            Always("moe_router_pre_softmax", "true"),
            NORM_TOPK_PROB,
            DENSE_LAYERS,
        ],
    ],
    classes: &["Qwen3MoE"],
    nemo: Some(
        NemoClass::new("gpt.model.qwen3", "Qwen3Model", "Qwen3MoEConfig").with_max_positions(),
    ),
    ..PLAIN
};
