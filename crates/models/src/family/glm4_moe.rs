//! GLM-4.5 to 4.7, and GLM-4.7-Flash, which has latent attention.

use super::Field::{self, Always, Same};
use super::deepseek_v3::{DEEPSEEK_V3, LATENT_ATTENTION, MTP};
use super::rope::PARTIAL_ROPE;
use super::shared::{self, DECODER, SHARED_EXPERTS, SIGMOID_ROUTER, SILU, sizes};
use super::{Custom, Family};
use crate::block::mlp;
use crate::megatron::class::ModelClass;
use crate::rule::Numbering;

pub(super) const GLM4_MOE: Family = Family {
    name: "glm4_moe",
    other_names: &[],
    architecture: "Glm4MoeForCausalLM",
    published_code: &[],
    config: &[
        sizes!(vocabulary 151552, hidden 4096, layers 46, heads 96, length 131072),
        DECODER,
        SIGMOID_ROUTER,
        &[
            SILU,
            Always("rotary_percent", "0.5"),
            PARTIAL_ROPE,
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("num_key_value_heads", "num_query_groups", "8"),
            Same("head_dim", "kv_channels", "null"),
            Same("attention_bias", "add_qkv_bias", "false"),
            Same("use_qk_norm", "qk_layernorm", "false"),
            Same("intermediate_size", "ffn_hidden_size", "10944"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "1408"),
            Same("n_routed_experts|num_local_experts", "num_moe_experts", "128"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("routed_scaling_factor", "moe_router_topk_scaling_factor", "1"),
            SHARED_EXPERTS,
            MTP,
            Field::Custom(Custom {
                keys: &["first_k_dense_replace"],
                read: |config, spec| shared::read_first_dense(config, spec, 1),
                write: shared::write_first_dense,
            }),
        ],
    ],
    bridge: &ModelClass { numbering: Numbering::ListedLayers, ..ModelClass::GPT_CONFIG },
    classes: &["GLMMoE", "GLM45", "GLM45Air"],
    ..DEEPSEEK_V3
};

const KINDS: [&str; 2] = ["dense", "sparse"];

pub(super) const GLM4_MOE_LITE: Family = Family {
    name: "glm4_moe_lite",
    architecture: "Glm4MoeLiteForCausalLM",
    config: &[
        sizes!(vocabulary 154880, hidden 2048, layers 47, heads 20, length 202752),
        DECODER,
        LATENT_ATTENTION,
        SIGMOID_ROUTER,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
            Same("q_lora_rank", "q_lora_rank", "768"),
            Same("qk_nope_head_dim", "qk_head_dim", "192"),
            Same("v_head_dim", "v_head_dim", "256"),
            Same("intermediate_size", "ffn_hidden_size", "10240"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "1536"),
            Same("n_routed_experts|num_local_experts", "num_moe_experts", "64"),
            Same("num_experts_per_tok", "moe_router_topk", "4"),
            Same("routed_scaling_factor", "moe_router_topk_scaling_factor", "1.8"),
            Field::Stated("topk_method", "noaux_tc"),
            SHARED_EXPERTS,
            MTP,
            Field::Custom(Custom {
                keys: &["mlp_layer_types"],
                read: |config, spec| {
                    let dense =
                        shared::layer_kinds(config, "mlp_layer_types", KINDS, spec.num_layers)?;
                    spec.place(&mlp::BLOCK, |at| {
                        dense.as_ref().map_or(at == 0, |it| it[at as usize])
                    });
                    Ok(())
                },
                // Serving engines read `first_k_dense_replace` instead of the list.
                write: |spec| {
                    let mut config = shared::write_first_dense(spec);
                    config["mlp_layer_types"] =
                        shared::as_kinds(spec.layers_with(&mlp::BLOCK), KINDS);
                    config
                },
            }),
        ],
    ],
    bridge: DEEPSEEK_V3.bridge,
    classes: &[],
    ..GLM4_MOE
};
