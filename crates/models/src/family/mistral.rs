//! Mistral and Mixtral.

use super::Family;
use super::Field::{self, Always, Same};
use super::llama::{DECODER_CONFIG, DECODER_TENSORS, LLAMA, SIZES};
use crate::parts::Part::*;
use crate::spec::require;

const CONFIG: &[Field] = &[
    Same("vocab_size", "vocab_size", "32000"),
    Same("intermediate_size", "ffn_hidden_size", "14336"),
    Same("num_key_value_heads", "num_query_groups", "8"),
    Same("head_dim", "kv_channels", "null"),
    Same("max_position_embeddings", "seq_length", "131072"),
];

pub(super) const MISTRAL: Family = Family {
    name: "mistral",
    class: "Mistral",
    config: &[
        SIZES,
        DECODER_CONFIG,
        CONFIG,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("sliding_window", "sliding_window", "4096"),
            LAYER_TYPES,
        ],
    ],
    nemo: ["gpt.model.mistral", "MistralModel", "MistralConfig7B"],
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    name: "mixtral",
    class: "Mixtral",
    config: &[
        SIZES,
        DECODER_CONFIG,
        CONFIG,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("sliding_window", "sliding_window", "null"),
            Same("num_local_experts", "num_moe_experts", "8"),
            Same("num_experts_per_tok", "moe_router_topk", "2"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Same("router_jitter_noise", "moe_input_jitter_eps", "0"),
            // The default, which a `rope_theta` replaces.
            Always("rotary_base", "1e6"),
            EXPERT_WIDTH,
        ],
    ],
    tensors: &[
        DECODER_TENSORS,
        &[
            (Router, &["model.layers.{L}.block_sparse_moe.gate"]),
            (
                ExpertUp,
                &[
                    "model.layers.{L}.block_sparse_moe.experts.{E}.w1",
                    "model.layers.{L}.block_sparse_moe.experts.{E}.w3",
                ],
            ),
            (ExpertDown, &["model.layers.{L}.block_sparse_moe.experts.{E}.w2"]),
        ],
    ],
    nemo: ["gpt.model.mixtral", "MixtralModel", "MixtralConfig"],
    ..LLAMA
};

/// If a config has `layer_types`, transformers loads it as Ministral, whose layers may differ in
/// attention type. Only a list in which all layers match `sliding_window` is accepted.
const LAYER_TYPES: Field = Field::Custom(super::Custom {
    keys: &["layer_types"],
    read: |config, spec| {
        let kind = spec.sliding_window.map_or("full_attention", |_| "sliding_attention");
        require(config, "layer_types", &vec![kind; spec.num_layers as usize].into())
    },
    write: |_| serde_json::json!({}),
});

/// Mixtral has no dense MLP, so its `intermediate_size` is the experts' hidden size.
const EXPERT_WIDTH: Field = Field::Custom(super::Custom {
    keys: &[],
    read: |_, _| Ok(()),
    write: |spec| serde_json::json!({"intermediate_size": spec.moe_ffn_hidden_size}),
});
