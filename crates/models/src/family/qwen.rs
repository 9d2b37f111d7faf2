//! Qwen2, Qwen3 and Qwen3-MoE.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use super::Field::{self, Always, Only, Same};
use super::llama::{DECODER_CONFIG, DECODER_TENSORS, LLAMA, SIZES};
use super::{Custom, Family, Names};
use crate::parts::Part::*;
use crate::spec::{Object, Spec, setting};

const CONFIG: &[Field] = &[
    Same("vocab_size", "vocab_size", "151936"),
    Same("max_position_embeddings", "seq_length", "32768"),
    Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
];

const DENSE_CONFIG: &[Field] = &[
    Same("intermediate_size", "ffn_hidden_size", "22016"),
    Same("num_key_value_heads", "num_query_groups", "32"),
    Field::Custom(Custom {
        keys: &["use_sliding_window", "sliding_window", "max_window_layers", "layer_types"],
        read: read_windowed_layers,
        write: write_windowed_layers,
    }),
];

const HEAD_NORMS: Names = &[
    (QueryNorm, &["model.layers.{L}.self_attn.q_norm"]),
    (KeyNorm, &["model.layers.{L}.self_attn.k_norm"]),
];

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    class: "Qwen2",
    config: &[
        SIZES,
        DECODER_CONFIG,
        CONFIG,
        DENSE_CONFIG,
        &[Same("head_dim", "kv_channels", "null"), Always("add_qkv_bias", "true")],
    ],
    nemo: ["gpt.model.qwen2", "Qwen2Model", "Qwen2Config"],
    ..LLAMA
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    class: "Qwen3",
    config: &[
        SIZES,
        DECODER_CONFIG,
        CONFIG,
        DENSE_CONFIG,
        &[
            Same("head_dim", "kv_channels", "128"),
            Only("attention_bias", "false"),
            Always("qk_layernorm", "true"),
        ],
    ],
    tensors: &[DECODER_TENSORS, HEAD_NORMS],
    nemo: ["gpt.model.qwen3", "Qwen3Model", "Qwen3Config"],
    ..LLAMA
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3_moe",
    class: "Qwen3Moe",
    config: &[
        DECODER_CONFIG,
        CONFIG,
        &[
            Same("hidden_size", "hidden_size", "2048"),
            Same("num_hidden_layers", "num_layers", "24"),
            Same("num_attention_heads", "num_attention_heads", "32"),
            Same("num_key_value_heads", "num_query_groups", "4"),
            Same("head_dim", "kv_channels", "null"),
            Same("intermediate_size", "ffn_hidden_size", "6144"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "768"),
            Same("num_experts", "num_moe_experts", "128"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Only("attention_bias", "false"),
            Always("qk_layernorm", "true"),
            Field::Custom(Custom {
                keys: &["use_sliding_window", "sliding_window"],
                read: read_window,
                write: write_window,
            }),
            Field::Custom(Custom {
                keys: &[
                    "num_local_experts",
                    "norm_topk_prob",
                    "decoder_sparse_step",
                    "mlp_only_layers",
                ],
                read: read_routing,
                write: write_routing,
            }),
        ],
    ],
    tensors: &[
        DECODER_TENSORS,
        HEAD_NORMS,
        &[
            (Router, &["model.layers.{L}.mlp.gate"]),
            (
                ExpertUp,
                &[
                    "model.layers.{L}.mlp.experts.{E}.gate_proj",
                    "model.layers.{L}.mlp.experts.{E}.up_proj",
                ],
            ),
            (ExpertDown, &["model.layers.{L}.mlp.experts.{E}.down_proj"]),
        ],
    ],
    nemo: ["gpt.model.qwen3", "Qwen3Model", "Qwen3MoEConfig"],
    ..LLAMA
};

fn read_window(config: &Object, spec: &mut Spec) -> Result<()> {
    if setting(config, "use_sliding_window")? == Some(true) {
        let is_default = !config.contains_key("sliding_window");
        spec.sliding_window = setting(config, "sliding_window")?.or(is_default.then_some(4096));
    }
    Ok(())
}

fn write_window(spec: &Spec) -> Value {
    json!({"use_sliding_window": spec.sliding_window.is_some(), "sliding_window": spec.sliding_window})
}

fn read_windowed_layers(config: &Object, spec: &mut Spec) -> Result<()> {
    read_window(config, spec)?;
    let first = setting(config, "max_window_layers")?.unwrap_or(28);
    let is_windowed = |kind: &String| match kind.as_str() {
        "sliding_attention" => Ok(true),
        "full_attention" => Ok(false),
        _ => Err(Error::unsupported(format!("`layer_types` has `{kind}`, which Megatron lacks"))),
    };
    spec.window_layers = Some(match setting::<Vec<String>>(config, "layer_types")? {
        Some(kinds) => kinds.iter().map(is_windowed).collect::<Result<_>>()?,
        None => (0..spec.num_layers).map(|layer| layer >= first).collect(),
    });
    Ok(())
}

fn write_windowed_layers(spec: &Spec) -> Value {
    let alike = || vec![spec.sliding_window.is_some(); spec.num_layers as usize];
    let layers = spec.window_layers.clone().unwrap_or_else(alike);
    let kind =
        |is_windowed: &bool| if *is_windowed { "sliding_attention" } else { "full_attention" };
    let mut config = write_window(spec);
    config["max_window_layers"] = layers.iter().position(|it| *it).unwrap_or(layers.len()).into();
    config["layer_types"] = layers.iter().map(kind).collect();
    config
}

fn read_routing(config: &Object, spec: &mut Spec) -> Result<()> {
    // transformers 5 saves the number of experts under this key.
    spec.num_moe_experts = setting(config, "num_local_experts")?.unwrap_or(spec.num_moe_experts);
    // Renormalising the top-k probabilities is the same as applying the softmax after top-k.
    spec.moe_router_pre_softmax = !setting(config, "norm_topk_prob")?.unwrap_or(false);
    let step: u64 = setting(config, "decoder_sparse_step")?.unwrap_or(1);
    let dense: Vec<u64> = setting(config, "mlp_only_layers")?.unwrap_or_default();
    let is_sparse = |layer: u64| !dense.contains(&layer) && (layer + 1).is_multiple_of(step);
    spec.moe_layers = Some((0..spec.num_layers).map(is_sparse).collect());
    Ok(())
}

fn write_routing(spec: &Spec) -> Value {
    let dense: Vec<u64> = (0..spec.num_layers).filter(|&layer| !spec.has_experts(layer)).collect();
    json!({
        "norm_topk_prob": !spec.moe_router_pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense,
    })
}
