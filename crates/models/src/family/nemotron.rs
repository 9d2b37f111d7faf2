//! Nemotron 4 and Minitron, which have zero-centred LayerNorms and an MLP without a gate.

use super::Family;
use super::Field::{Always, Same};
use super::llama::PLAIN;
use super::rope::PARTIAL_ROPE;
use super::shared::{BIASES, DECODER, sizes};
use crate::rule::Naming;

pub(super) const NEMOTRON: Family = Family {
    name: "nemotron",
    architecture: "NemotronForCausalLM",
    config: &[
        sizes!(vocabulary 256000, hidden 6144, layers 32, heads 48, length 4096),
        DECODER,
        &[
            Always("normalization", "LayerNorm"),
            Same("norm_eps", "layernorm_epsilon", "1e-5"),
            Always("gated_linear_unit", "false"),
            Same("hidden_act", "activation", "relu2"),
            Same("intermediate_size", "ffn_hidden_size", "24576"),
            Same("num_key_value_heads", "num_query_groups", "null"),
            Same("head_dim", "kv_channels", "null"),
            Same("initializer_range", "init_method_std", "0.0134"),
            Always("rotary_percent", "0.5"),
            PARTIAL_ROPE,
            BIASES,
        ],
    ],
    tensors: Naming { zero_centered_gamma: true, ..Naming::USUAL },
    classes: &["Nemotron", "Nemotron3", "Nemotron4"],
    ..PLAIN
};
