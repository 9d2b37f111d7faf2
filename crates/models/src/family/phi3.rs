//! Phi-3 and Phi-4, which store the projections of attention and of the MLP joined.

use trainio_core::Error;

use super::Field::{self, Same};
use super::llama::PLAIN;
use super::rope::PARTIAL_ROPE;
use super::shared::{DECODER, SILU, sizes};
use super::{Custom, Family};
use crate::rule::Naming;

pub(super) const PHI3: Family = Family {
    name: "phi3",
    architecture: "Phi3ForCausalLM",
    published_code: &["modeling_phi3"],
    config: &[
        sizes!(vocabulary 32064, hidden 3072, layers 32, heads 32, length 4096),
        DECODER,
        &[
            SILU,
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("intermediate_size", "ffn_hidden_size", "8192"),
            Same("num_key_value_heads", "num_query_groups", "null"),
            Same("head_dim", "kv_channels", "null"),
            Same("sliding_window", "sliding_window", "null"),
            Same("resid_pdrop", "hidden_dropout", "0"),
            PARTIAL_ROPE,
            Field::Custom(Custom {
                keys: &[],
                read: |_, spec| match spec.positions.rope_scaling {
                    None => Ok(()),
                    Some(_) => Err(Error::unsupported(
                        "Phi's only RoPE scaling is `longrope`, which has no counterpart in Megatron",
                    )),
                },
                write: |spec| serde_json::json!({"original_max_position_embeddings": spec.seq_length}),
            }),
        ],
    ],
    tensors: Naming {
        renames: &[&[
            (".q_proj", ".qkv_proj"),
            (".k_proj", ".qkv_proj"),
            (".v_proj", ".qkv_proj"),
            (".gate_proj", ".gate_up_proj"),
            (".up_proj", ".gate_up_proj"),
        ]],
        ..Naming::USUAL
    },
    ..PLAIN
};
