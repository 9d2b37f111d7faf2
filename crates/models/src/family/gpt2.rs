//! GPT-2.

use super::Family;
use super::Field::{self, Only, Same};
use super::llama::PLAIN;
use crate::nemo::NemoClass;
use crate::rule::Naming;
use crate::settings::require;

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    architecture: "GPT2LMHeadModel",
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
    tensors: Naming {
        renames: &[&[
            ("^model.embed_tokens", "transformer.wte"),
            ("^model.embed_positions", "transformer.wpe"),
            ("^model.norm", "transformer.ln_f"),
            ("^model.layers", "transformer.h"),
            ("input_layernorm", "ln_1"),
            ("post_attention_layernorm", "ln_2"),
            ("self_attn.q_proj", "attn.c_attn"),
            ("self_attn.k_proj", "attn.c_attn"),
            ("self_attn.v_proj", "attn.c_attn"),
            ("self_attn.o_proj", "attn.c_proj"),
            ("up_proj", "c_fc"),
            ("down_proj", "c_proj"),
        ]],
        is_transposed: true,
        ..Naming::USUAL
    },
    base_prefix: "transformer.",
    buffers: &[".attn.bias", ".attn.masked_bias"],
    nemo: Some(NemoClass::new("gpt.model.base", "GPTModel", "GPTConfig")),
    ..PLAIN
};
