//! GPT-2.

use super::Family;
use super::Field::{self, Only, Same};
use crate::parts::Part::*;
use crate::spec::require;

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    class: "GPT2",
    config: &[&[
        Same("vocab_size", "vocab_size", "50257"),
        Same("n_positions", "seq_length", "1024"),
        Same("n_embd", "hidden_size", "768"),
        Same("n_layer", "num_layers", "12"),
        Same("n_head", "num_attention_heads", "12"),
        Same("n_inner", "ffn_hidden_size", "null"),
        Same("activation_function", "activation", "gelu_new"),
        Same("layer_norm_epsilon", "layernorm_epsilon", "1e-5"),
        Same("tie_word_embeddings", "share_embeddings_and_output_weights", "true"),
        Same("initializer_range", "init_method_std", "0.02"),
        Same("resid_pdrop", "hidden_dropout", "0.1"),
        Same("attn_pdrop", "attention_dropout", "0.1"),
        Only("scale_attn_weights", "true"),
        Only("scale_attn_by_inverse_layer_idx", "false"),
        Only("add_cross_attention", "false"),
        Only("is_causal", "true"),
        // transformers lets `num_attention_heads` override `n_head`, so the two must agree. The
        // other sizes have such aliases too, but a mismatch there fails the shape checks.
        Field::Custom(super::Custom {
            keys: &["num_attention_heads"],
            read: |config, spec| {
                require(config, "num_attention_heads", &spec.num_attention_heads.into())
            },
            write: |_| serde_json::json!({}),
        }),
        // Megatron uses one dropout rate for embeddings and residuals.
        Field::Custom(super::Custom {
            keys: &["embd_pdrop"],
            read: |_, _| Ok(()),
            write: |spec| serde_json::json!({"embd_pdrop": spec.hidden_dropout}),
        }),
    ]],
    tensors: &[&[
        (Embedding, &["transformer.wte"]),
        (Positions, &["transformer.wpe"]),
        (AttentionNorm, &["transformer.h.{L}.ln_1"]),
        (Qkv, &["transformer.h.{L}.attn.c_attn"]),
        (AttentionOutput, &["transformer.h.{L}.attn.c_proj"]),
        (MlpNorm, &["transformer.h.{L}.ln_2"]),
        (Up, &["transformer.h.{L}.mlp.c_fc"]),
        (Down, &["transformer.h.{L}.mlp.c_proj"]),
        (FinalNorm, &["transformer.ln_f"]),
        (Head, &["lm_head"]),
    ]],
    base_prefix: "transformer.",
    is_transposed: true,
    nemo: ["gpt.model.base", "GPTModel", "GPTConfig"],
};
