//! Llama, whose table the other decoders start from.

use serde_json::json;

use super::Family;
use super::Field::{self, Same};
use super::rope::ROPE;
use super::shared::{BIASES, DECODER, SILU};
use crate::megatron::class::ModelClass;
use crate::nemo::NemoClass;
use crate::positions::RopeScaling;
use crate::rule::Naming;
use crate::settings::{Object, object};
use crate::spec::Spec;

/// The sizes of a 7B model, which several families take by default, and their activation.
pub(super) const LIKE_7B: &[Field] = &[
    Same("hidden_size", "hidden_size", "4096"),
    Same("num_hidden_layers", "num_layers", "32"),
    Same("num_attention_heads", "num_attention_heads", "32"),
    SILU,
];

/// A decoder with the usual tensor names, which Bridge builds from its fields alone.
pub(super) const PLAIN: Family = Family {
    name: "",
    other_names: &[],
    architecture: "",
    published_code: &[],
    second_vocabulary: None,
    config: &[],
    vision: None,
    tensors: Naming::USUAL,
    spellings: &[],
    follows_original: false,
    base_prefix: "model.",
    buffers: &[".rotary_emb.inv_freq"],
    copies: &[],
    mtp: |_, _| None,
    limit_for_import: |_| None,
    bridge: &ModelClass::GPT_PROVIDER,
    classes: &[],
    nemo: None,
};

pub(super) const LLAMA: Family = Family {
    name: "llama",
    architecture: "LlamaForCausalLM",
    config: &[
        LIKE_7B,
        DECODER,
        &[
            ROPE,
            Same("vocab_size", "vocab_size", "32000"),
            Same("intermediate_size", "ffn_hidden_size", "11008"),
            Same("num_key_value_heads", "num_query_groups", "null"),
            Same("head_dim", "kv_channels", "null"),
            Same("max_position_embeddings", "seq_length", "2048"),
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            BIASES,
        ],
    ],
    classes: &["Llama", "Llama2", "Llama3", "Llama31", "Llama32", "CodeLlama"],
    nemo: Some(NemoClass {
        others: &["Llama4", "MLPerf"],
        write: write_scaling_for_nemo,
        ..NemoClass::new("gpt.model.llama", "LlamaModel", "LlamaConfig")
    }),
    ..PLAIN
};

fn write_scaling_for_nemo(spec: &Spec, fields: &mut Object) -> Option<&'static str> {
    let RopeScaling::Llama3 {
        factor,
        low_freq_factor,
        high_freq_factor,
        original_max_position_embeddings,
    } = spec.positions.rope_scaling?
    else {
        return None;
    };
    fields.extend(object(json!({
        "scale_factor": factor,
        "low_freq_factor": low_freq_factor,
        "high_freq_factor": high_freq_factor,
        "old_context_len": original_max_position_embeddings,
    })));
    Some("Llama31Config")
}
