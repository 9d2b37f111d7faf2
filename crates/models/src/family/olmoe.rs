//! OLMoE, whose norms of queries and keys span all heads.

use serde_json::json;
use trainio_core::Error;

use super::Family;
use super::Field::{Always, Only, Same};
use super::llama::PLAIN;
use super::qwen3::ATTENTION;
use super::rope::ROPE;
use super::shared::{DECODER, EXPERT_WIDTH, NORM_TOPK_PROB, SILU, sizes};
use crate::megatron::class::{ModelClass, in_bridge};
use crate::megatron::python_names::reference;

pub(super) const OLMOE: Family = Family {
    name: "olmoe",
    architecture: "OlmoeForCausalLM",
    config: &[
        sizes!(vocabulary 50304, hidden 2048, layers 16, heads 16, length 4096),
        DECODER,
        ATTENTION,
        &[
            SILU,
            ROPE,
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("num_key_value_heads", "num_query_groups", "null"),
            Always("qk_norm_spans_heads", "true"),
            Only("clip_qkv", "null"),
            Only("sliding_window", "null"),
            Same("intermediate_size", "ffn_hidden_size", "2048"),
            EXPERT_WIDTH,
            Same("num_experts|num_local_experts", "num_moe_experts", "64"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.01"),
            Always("moe_router_pre_softmax", "true"),
            NORM_TOPK_PROB,
        ],
    ],
    bridge: &ModelClass {
        functions: &["olmoe_layer_spec"],
        write: |spec, fields| {
            if spec.attention.num_query_groups != spec.num_attention_heads {
                return Err(Error::unsupported(
                    "`num_key_value_heads` is below `num_attention_heads`, and Bridge's OLMoE \
                     makes the norm of the keys as wide as that of the queries",
                ));
            }
            let layer = reference(&in_bridge("olmoe.olmoe_provider.olmoe_layer_spec"));
            fields.insert("transformer_layer_spec".into(), layer);
            Ok(())
        },
        read: |_| Ok(json!({"qk_norm_spans_heads": true})),
        ..ModelClass::GPT_CONFIG
    },
    classes: &["OlMoE"],
    ..PLAIN
};
