//! Llama, and what the other rotary decoders share with it.

use super::Field::{self, Always, Only, Same};
use super::settings::{BIASES, ROPE};
use super::{Family, Names};
use crate::parts::Part::*;

pub(super) const DECODER_CONFIG: &[Field] = &[
    Same("hidden_act", "activation", "silu"),
    Same("initializer_range", "init_method_std", "0.02"),
    Same("tie_word_embeddings", "share_embeddings_and_output_weights", "false"),
    Same("attention_dropout", "attention_dropout", "0"),
    Always("normalization", "RMSNorm"),
    Always("gated_linear_unit", "true"),
    Always("add_bias_linear", "false"),
    Always("position_embedding_type", "rope"),
    Always("hidden_dropout", "0"),
    Only("is_causal", "true"),
    ROPE,
];

/// The sizes of a 7B model, which most families take by default.
pub(super) const SIZES: &[Field] = &[
    Same("hidden_size", "hidden_size", "4096"),
    Same("num_hidden_layers", "num_layers", "32"),
    Same("num_attention_heads", "num_attention_heads", "32"),
];

pub(super) const DECODER_TENSORS: Names = &[
    (Embedding, &["model.embed_tokens"]),
    (AttentionNorm, &["model.layers.{L}.input_layernorm"]),
    (
        Qkv,
        &[
            "model.layers.{L}.self_attn.q_proj",
            "model.layers.{L}.self_attn.k_proj",
            "model.layers.{L}.self_attn.v_proj",
        ],
    ),
    (AttentionOutput, &["model.layers.{L}.self_attn.o_proj"]),
    (MlpNorm, &["model.layers.{L}.post_attention_layernorm"]),
    (Up, &["model.layers.{L}.mlp.gate_proj", "model.layers.{L}.mlp.up_proj"]),
    (Down, &["model.layers.{L}.mlp.down_proj"]),
    (FinalNorm, &["model.norm"]),
    (Head, &["lm_head"]),
];

pub(super) const LLAMA: Family = Family {
    name: "llama",
    class: "Llama",
    config: &[
        SIZES,
        DECODER_CONFIG,
        &[
            Same("vocab_size", "vocab_size", "32000"),
            Same("intermediate_size", "ffn_hidden_size", "11008"),
            Same("num_key_value_heads", "num_query_groups", "null"),
            Same("head_dim", "kv_channels", "null"),
            Same("max_position_embeddings", "seq_length", "2048"),
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            BIASES,
        ],
    ],
    tensors: &[DECODER_TENSORS],
    base_prefix: "model.",
    is_transposed: false,
    nemo: ["gpt.model.llama", "LlamaModel", "LlamaConfig"],
};
