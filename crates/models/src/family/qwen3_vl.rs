//! Qwen3-VL, dense or with experts.

use serde_json::json;

use super::Family;
use super::Field::{self, Always, Only, Same};
use super::llama::PLAIN;
use super::qwen3::ATTENTION;
use super::qwen3_vision::{INTERLEAVED, LANGUAGE_MODEL, QWEN3_VL_TOWER, write_for_bridge};
use super::rope::ROPE;
use super::shared::{DECODER, SILU, sizes};
use crate::megatron::class::ModelClass;
use crate::rule::{ExpertLayout, Naming};

const CONFIG: &[Field] = &[
    SILU,
    Always("rotary_base", "500000"),
    Always("mrope_section", "[24, 20, 20]"),
    ROPE,
    INTERLEAVED,
    Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
];

const PROVIDER: ModelClass = ModelClass {
    name: "qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider",
    write: |spec, fields| write_for_bridge(spec, "Qwen3VLVisionConfig", fields),
    read: |fields| Ok(json!({"vision": QWEN3_VL_TOWER.read(fields)?})),
    ..ModelClass::GPT_PROVIDER
};

pub(super) const QWEN3_VL: Family = Family {
    name: "qwen3_vl",
    architecture: "Qwen3VLForConditionalGeneration",
    config: &[
        sizes!(vocabulary 151936, hidden 4096, layers 32, heads 32, length 128000),
        DECODER,
        ATTENTION,
        CONFIG,
        &[
            Same("num_key_value_heads", "num_query_groups", "32"),
            Same("head_dim", "kv_channels", "128"),
            Same("intermediate_size", "ffn_hidden_size", "22016"),
        ],
    ],
    vision: Some((&QWEN3_VL_TOWER, "qwen3_vl_text")),
    tensors: Naming { renames: &[LANGUAGE_MODEL], ..Naming::USUAL },
    bridge: &PROVIDER,
    classes: &["Qwen3VL"],
    ..PLAIN
};

pub(super) const QWEN3_VL_MOE: Family = Family {
    name: "qwen3_vl_moe",
    architecture: "Qwen3VLMoeForConditionalGeneration",
    config: &[
        sizes!(vocabulary 151936, hidden 2048, layers 24, heads 16, length 128000),
        DECODER,
        ATTENTION,
        CONFIG,
        &[
            Same("num_key_value_heads", "num_query_groups", "16"),
            Same("head_dim", "kv_channels", "null"),
            Same("intermediate_size", "ffn_hidden_size", "5632"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "1408"),
            Same("num_experts|num_local_experts", "num_moe_experts", "60"),
            Same("num_experts_per_tok", "moe_router_topk", "4"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
            Field::Stated("norm_topk_prob", "true"),
            // Bridge's provider gives every layer experts.
            Only("decoder_sparse_step", "1"),
            Only("mlp_only_layers", "[]"),
        ],
    ],
    vision: Some((&QWEN3_VL_TOWER, "qwen3_vl_moe_text")),
    tensors: Naming { experts: ExpertLayout::Transposed, ..QWEN3_VL.tensors },
    follows_original: true,
    bridge: &ModelClass {
        name: "qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider",
        write: |spec, fields| write_for_bridge(spec, "Qwen3VLMoeVisionConfig", fields),
        ..PROVIDER
    },
    classes: &["Qwen3VLMoE"],
    ..PLAIN
};
