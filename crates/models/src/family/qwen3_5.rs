//! Qwen3.5 and Qwen3.6: dense or with experts, and with or without the vision tower.

use serde_json::{Value, json};

use super::Family;
use super::Field::{self, Always, Same};
use super::qwen2_moe::SHARED_EXPERT;
use super::qwen3::ATTENTION;
use super::qwen3_next::{EXPERTS, MIXERS, NAMING, QWEN3_NEXT};
use super::qwen3_vision::{self, LANGUAGE_MODEL, QWEN3_5_TOWER};
use super::shared::{DECODER, sizes};
use crate::megatron::class::{ModelClass, TRANSFORMER_CONFIG, in_bridge};
use crate::megatron::python_names::reference;
use crate::rule::Naming;

const DENSE: &[Field] = &[
    Same("num_key_value_heads", "num_query_groups", "4"),
    Same("intermediate_size", "ffn_hidden_size", "12288"),
];
const SPARSE: &[Field] = &[
    Same("num_experts", "num_moe_experts", "256"),
    Same("num_experts_per_tok", "moe_router_topk", "8"),
];
const DENSE_SIZES: &[Field] =
    sizes!(vocabulary 248320, hidden 4096, layers 32, heads 16, length 32768);
const SPARSE_SIZES: &[Field] =
    sizes!(vocabulary 248320, hidden 2048, layers 40, heads 16, length 32768);
const IMAGES: &[Field] = &[Always("mrope_section", "[11, 11, 10]"), qwen3_vision::INTERLEAVED];

pub(super) const TEXT: Family = Family {
    name: "qwen3_5_text",
    architecture: "Qwen3_5ForCausalLM",
    config: &[DENSE_SIZES, DECODER, ATTENTION, MIXERS, DENSE],
    tensors: NAMING,
    bridge: &TEXT_CLASS,
    classes: &["Qwen35", "Qwen35Hybrid"],
    ..QWEN3_NEXT
};

pub(super) const MOE_TEXT: Family = Family {
    name: "qwen3_5_moe_text",
    architecture: "Qwen3_5MoeForCausalLM",
    config: &[SPARSE_SIZES, DECODER, ATTENTION, MIXERS, EXPERTS, SPARSE],
    ..TEXT
};

pub(super) const QWEN3_5: Family = Family {
    name: "qwen3_5",
    architecture: "Qwen3_5ForConditionalGeneration",
    config: &[DENSE_SIZES, DECODER, ATTENTION, MIXERS, DENSE, IMAGES],
    vision: Some((&QWEN3_5_TOWER, TEXT.name)),
    tensors: Naming { renames: &[SHARED_EXPERT, LANGUAGE_MODEL], ..NAMING },
    bridge: &VISION_CLASS,
    classes: &["Qwen35VL", "Qwen35VLMoE", "Qwen35VLTransformerConfig"],
    ..TEXT
};

pub(super) const QWEN3_5_MOE: Family = Family {
    name: "qwen3_5_moe",
    architecture: "Qwen3_5MoeForConditionalGeneration",
    config: &[SPARSE_SIZES, DECODER, ATTENTION, MIXERS, EXPERTS, SPARSE, IMAGES],
    vision: Some((&QWEN3_5_TOWER, MOE_TEXT.name)),
    ..QWEN3_5
};

fn stack_spec(function: &str) -> (String, Value) {
    ("hybrid_stack_spec".into(), reference(&in_bridge(function)))
}

const TEXT_CLASS: ModelClass = ModelClass {
    name: "qwen.modeling_qwen35.model_config.Qwen35HybridModelConfig",
    builder: Some([
        "qwen.modeling_qwen35.model_config.Qwen35HybridModelBuilder",
        TRANSFORMER_CONFIG,
    ]),
    functions: &["qwen35_hybrid_stack_spec"],
    write: |_, fields| {
        fields.extend([stack_spec("qwen.modeling_qwen35.hybrid.qwen35_hybrid_stack_spec")]);
        Ok(())
    },
    ..ModelClass::HYBRID_CONFIG
};

const VISION_CLASS: ModelClass = ModelClass {
    name: "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    builder: Some([
        "qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
        "qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
    ]),
    own_fields: qwen3_vision::OWN_FIELDS,
    functions: &["qwen35_vl_hybrid_stack_spec"],
    write: |spec, fields| {
        let function = "qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec";
        fields.extend([stack_spec(function)]);
        let class = match spec.experts.num_moe_experts {
            0 => "Qwen3_5VisionConfig",
            _ => "Qwen3_5MoeVisionConfig",
        };
        qwen3_vision::write_for_bridge(spec, class, fields)
    },
    read: |fields| Ok(json!({"vision": QWEN3_5_TOWER.read(fields)?})),
    ..ModelClass::HYBRID_CONFIG
};
