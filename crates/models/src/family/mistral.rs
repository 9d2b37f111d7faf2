//! Mistral and Mixtral.

use super::Field::{self, Always, Same};
use super::llama::{LIKE_7B, PLAIN};
use super::rope::ROPE;
use super::shared::{DECODER, EXPERT_WIDTH};
use super::{Custom, Family};
use crate::nemo::NemoClass;
use crate::rule::{Naming, Renames};
use crate::settings::require;

const CONFIG: &[Field] = &[
    ROPE,
    Same("vocab_size", "vocab_size", "32000"),
    Same("intermediate_size", "ffn_hidden_size", "14336"),
    Same("num_key_value_heads", "num_query_groups", "8"),
    Same("head_dim", "kv_channels", "null"),
    Same("max_position_embeddings", "seq_length", "131072"),
];

pub(super) const MISTRAL: Family = Family {
    name: "mistral",
    architecture: "MistralForCausalLM",
    config: &[
        LIKE_7B,
        DECODER,
        CONFIG,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("sliding_window", "sliding_window", "4096"),
            LAYERS_ALIKE,
        ],
    ],
    classes: &["Mistral", "MistralSmall3"],
    nemo: Some(NemoClass::new("gpt.model.mistral", "MistralModel", "MistralConfig7B")),
    ..PLAIN
};

/// transformers holds the experts as `mlp`, and renames them when it saves a model.
pub(super) const SPARSE_BLOCK: Renames = &[(".mlp.", ".block_sparse_moe.")];
pub(super) const EXPERT_NAMES: Renames =
    &[(".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2.")];

pub(super) const MIXTRAL: Family = Family {
    name: "mixtral",
    architecture: "MixtralForCausalLM",
    config: &[
        LIKE_7B,
        DECODER,
        CONFIG,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("sliding_window", "sliding_window", "null"),
            Same("num_local_experts", "num_moe_experts", "8"),
            Same("num_experts_per_tok", "moe_router_topk", "2"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Same("router_jitter_noise", "moe_input_jitter_eps", "0"),
            Always("rotary_base", "1e6"),
            EXPERT_WIDTH,
        ],
    ],
    tensors: Naming { renames: &[SPARSE_BLOCK, EXPERT_NAMES], ..Naming::USUAL },
    classes: &["Mixtral"],
    nemo: Some(
        NemoClass::new("gpt.model.mixtral", "MixtralModel", "MixtralConfig").with_max_positions(),
    ),
    ..PLAIN
};

/// If a config has `layer_types`, transformers loads it as Ministral, whose layers may differ in
/// attention type. Only a list in which all layers match `sliding_window` is accepted.
pub(super) const LAYERS_ALIKE: Field = Field::Custom(Custom {
    keys: &["layer_types"],
    read: |config, spec| require(config, "layer_types", &super::shared::layer_types(spec)),
    write: |_| serde_json::json!({}),
});
