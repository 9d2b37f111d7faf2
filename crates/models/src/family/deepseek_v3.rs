//! DeepSeek-V3 and R1, and Kimi K2 and Moonlight, which have the same architecture.

use serde_json::json;

use super::Field::{self, Always, Only, Same, Stated};
use super::llama::PLAIN;
use super::rope::ROPE;
use super::shared::{self, DECODER, SHARED_EXPERTS, SIGMOID_ROUTER, SILU, sizes};
use super::{Custom, Family};
use crate::block::latent_attention;
use crate::megatron::class::{ModelClass, in_bridge};
use crate::megatron::python_names::reference;
use crate::rule::Numbering;
use crate::settings::{object, require};

pub(super) const LATENT_ATTENTION: &[Field] = &[
    SILU,
    ROPE,
    Only("attention_bias", "false"),
    Same("kv_lora_rank", "kv_lora_rank", "512"),
    Same("qk_rope_head_dim", "qk_pos_emb_head_dim", "64"),
    Same("rope_interleave", "rope_interleave", "true"),
    Field::Custom(Custom {
        // transformers derives the last two from the other sizes.
        keys: &["num_key_value_heads", "head_dim", "qk_head_dim"],
        read: |config, spec| {
            spec.place(&latent_attention::BLOCK, |_| true);
            require(config, "num_key_value_heads", &spec.num_attention_heads.into())
        },
        write: |spec| json!({"num_key_value_heads": spec.num_attention_heads}),
    }),
];

pub(super) const MTP: Field =
    Same("num_nextn_predict_layers|num_mtp_layers", "mtp_num_layers", "0");

pub(super) const DEEPSEEK_V3: Family = Family {
    name: "deepseek_v3",
    other_names: &["kimi_k2"],
    architecture: "DeepseekV3ForCausalLM",
    published_code: &["modeling_deepseek"],
    config: &[
        sizes!(vocabulary 129280, hidden 7168, layers 61, heads 128, length 4096),
        DECODER,
        LATENT_ATTENTION,
        SIGMOID_ROUTER,
        &[
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("q_lora_rank", "q_lora_rank", "1536"),
            Same("qk_nope_head_dim", "qk_head_dim", "128"),
            Same("v_head_dim", "v_head_dim", "128"),
            Same("intermediate_size", "ffn_hidden_size", "18432"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "2048"),
            Same("n_routed_experts|num_local_experts", "num_moe_experts", "256"),
            Same("num_experts_per_tok", "moe_router_topk", "8"),
            Same("routed_scaling_factor", "moe_router_topk_scaling_factor", "2.5"),
            Same("aux_loss_alpha", "moe_aux_loss_coeff", "0.0001"),
            Always("moe_router_num_groups", "8"),
            Always("moe_router_group_topk", "4"),
            Stated("scoring_func", "sigmoid"),
            Stated("topk_method", "noaux_tc"),
            Stated("moe_layer_freq", "1"),
            SHARED_EXPERTS,
            MTP,
            Field::Custom(Custom {
                keys: &["first_k_dense_replace"],
                read: |config, spec| shared::read_first_dense(config, spec, 3),
                write: shared::write_first_dense,
            }),
        ],
    ],
    follows_original: true,
    mtp: shared::mtp_after_layers,
    bridge: &PROVIDER,
    classes: &["DeepSeekV3", "Moonlight", "KimiK2"],
    ..PLAIN
};

/// Unlike megatron-core's own layer, this one leaves out the query norm if there is no query rank.
const PROVIDER: ModelClass = ModelClass {
    name: "mla_provider.MLAModelProvider",
    numbering: Numbering::ListedLayers,
    functions: &["get_deepseek_decoder_block_spec", "replace_mla_self_attention"],
    write: |_, fields| {
        let [layers, transform] = ["get_deepseek_decoder_block_spec", "replace_mla_self_attention"]
            .map(|name| in_bridge(&format!("deepseek.attention.{name}")));
        fields.extend(object(json!({
            "transformer_layer_spec":
                {"_target_": layers, "_partial_": true, "use_transformer_engine": true},
            "mtp_layer_spec_transform": reference(&transform),
        })));
        Ok(())
    },
    ..ModelClass::GPT_PROVIDER
};
