//! Qwen3-Next, in which most layers have a gated delta net in place of attention.

use serde_json::json;

use super::Field::{self, Always, Same, Stated};
use super::llama::PLAIN;
use super::qwen2_moe::SHARED_EXPERT;
use super::qwen3::ATTENTION;
use super::rope::PARTIAL_ROPE;
use super::shared::{DECODER, DENSE_LAYERS, NORM_TOPK_PROB, as_kinds, layer_kinds, sizes};
use super::{Custom, Family};
use crate::block::{attention, delta_net};
use crate::megatron::class::ModelClass;
use crate::rule::Naming;
use crate::settings::{require, setting};
use crate::tower::mtp;

const KINDS: [&str; 2] = ["linear_attention", "full_attention"];

pub(super) const MIXERS: &[Field] = &[
    // Megatron's delta net gates its output with the MLP's activation, and transformers' with SiLU.
    Stated("hidden_act", "silu"),
    Always("activation", "silu"),
    Always("rotary_percent", "0.25"),
    PARTIAL_ROPE,
    Always("attention_output_gate", "true"),
    Stated("attn_output_gate", "true"),
    Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
    Same("head_dim", "kv_channels", "256"),
    Same("linear_conv_kernel_dim", "linear_conv_kernel_dim", "4"),
    Same("linear_key_head_dim", "linear_key_head_dim", "128"),
    Same("linear_value_head_dim", "linear_value_head_dim", "128"),
    Same("linear_num_key_heads", "linear_num_key_heads", "16"),
    Same("linear_num_value_heads", "linear_num_value_heads", "32"),
    Same("mtp_num_hidden_layers|num_nextn_predict_layers", "mtp_num_layers", "0"),
    Field::Custom(Custom {
        keys: &["layer_types", "full_attention_interval"],
        read: |config, spec| {
            if config.get("output_gate_type").is_some_and(|it| it != "swish") {
                require(config, "output_gate_type", &json!("silu"))?;
            }
            let listed = layer_kinds(config, "layer_types", KINDS, spec.num_layers)?;
            let period = setting(config, "full_attention_interval")?.unwrap_or(4);
            spec.mtp_blocks = format!("{}{}", attention::BLOCK.symbol, &spec.blocks[1..2]);
            spec.place(&delta_net::BLOCK, |at| {
                listed.as_ref().map_or(!(at + 1).is_multiple_of(period), |it| it[at as usize])
            });
            Ok(())
        },
        write: |spec| {
            let layers = || spec.layers_with(&delta_net::BLOCK);
            let mut config = json!({"layer_types": as_kinds(layers(), KINDS)});
            // Some serving engines read only the period.
            let period = 1 + layers().take_while(|it| *it).count();
            if (1..).zip(layers()).all(|(number, is_linear)| is_linear == (number % period != 0)) {
                config["full_attention_interval"] = period.into();
            }
            config
        },
    }),
];

pub(super) const EXPERTS: &[Field] = &[
    Same("num_key_value_heads", "num_query_groups", "2"),
    Same("moe_intermediate_size", "moe_ffn_hidden_size", "512"),
    Same("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "512"),
    Same("router_aux_loss_coef", "moe_aux_loss_coeff", "0.001"),
    Always("moe_shared_expert_gate", "true"),
];

pub(super) const NAMING: Naming =
    Naming { renames: &[SHARED_EXPERT], zero_centered_gamma: true, ..Naming::USUAL };

pub(super) const QWEN3_NEXT: Family = Family {
    name: "qwen3_next",
    architecture: "Qwen3NextForCausalLM",
    config: &[
        sizes!(vocabulary 151936, hidden 2048, layers 48, heads 16, length 32768),
        DECODER,
        ATTENTION,
        MIXERS,
        EXPERTS,
        &[
            Same("intermediate_size", "ffn_hidden_size", "5632"),
            Same("num_experts", "num_moe_experts", "512"),
            Same("num_experts_per_tok", "moe_router_topk", "10"),
            NORM_TOPK_PROB,
            DENSE_LAYERS,
        ],
    ],
    tensors: Naming { groups_delta_net: true, ..NAMING },
    follows_original: true,
    mtp: |_, index| {
        (index == 0).then(|| mtp::Names {
            embedding_norm: "mtp.pre_fc_norm_embedding".into(),
            hidden_norm: "mtp.pre_fc_norm_hidden".into(),
            projection: "mtp.fc".into(),
            final_norm: "mtp.norm".into(),
            blocks: vec!["mtp.layers.0.".into(); 2],
            copies: None,
        })
    },
    bridge: &ModelClass::GPT_CONFIG,
    classes: &["Qwen3Next"],
    ..PLAIN
};
