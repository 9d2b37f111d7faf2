//! Nemotron-H and Nemotron 3, whose layers are single blocks in any order, most of them Mamba.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use super::Field::{self, Always, Only, Same};
use super::llama::PLAIN;
use super::shared::{DECODER, SIGMOID_ROUTER};
use super::{Custom, Family};
use crate::megatron::class::ModelClass;
use crate::rule::Naming;
use crate::settings::{Object, given, no_counterpart, setting};
use crate::spec::Spec;
use crate::tower::mtp;

pub(super) const NEMOTRON_H: Family = Family {
    name: "nemotron_h",
    architecture: "NemotronHForCausalLM",
    published_code: &["modeling_nemotron_h"],
    config: &[
        DECODER,
        SIGMOID_ROUTER,
        &[
            Same("vocab_size", "vocab_size", "131072"),
            Same("hidden_size", "hidden_size", "4096"),
            // The pattern of blocks replaces this number.
            Always("num_layers", "1"),
            Same("max_position_embeddings", "seq_length", "4096"),
            Always("position_embedding_type", "none"),
            Same("layer_norm_epsilon", "layernorm_epsilon", "1e-5"),
            Same("hidden_dropout", "hidden_dropout", "0"),
            Same("num_attention_heads", "num_attention_heads", "32"),
            Same("num_key_value_heads", "num_query_groups", "8"),
            Same("head_dim", "kv_channels", "128"),
            Always("gated_linear_unit", "false"),
            Same("mlp_hidden_act", "activation", "relu2"),
            Same("intermediate_size", "ffn_hidden_size", "21504"),
            Same("mamba_num_heads", "mamba_num_heads", "128"),
            Same("mamba_head_dim", "mamba_head_dim", "64"),
            Same("ssm_state_size", "mamba_state_dim", "128"),
            Same("n_groups|mamba_n_groups", "mamba_num_groups", "8"),
            Same("n_routed_experts|num_local_experts", "num_moe_experts", "8"),
            Same("num_experts_per_tok", "moe_router_topk", "2"),
            Same("moe_intermediate_size", "moe_ffn_hidden_size", "7688"),
            Same(
                "moe_shared_expert_intermediate_size",
                "moe_shared_expert_intermediate_size",
                "7688",
            ),
            Same("moe_latent_size", "moe_latent_size", "null"),
            Same("routed_scaling_factor", "moe_router_topk_scaling_factor", "1"),
            Same("num_nextn_predict_layers", "mtp_num_layers", "0"),
            Only("mamba_hidden_act", "silu"),
            Only("conv_kernel", "4"),
            Only("mamba_d_conv", "4"),
            Only("use_conv_bias", "true"),
            Only("mamba_conv_bias", "true"),
            Only("use_bias", "false"),
            Only("mlp_bias", "false"),
            Only("attention_bias", "false"),
            Only("sliding_window", "null"),
            Field::Custom(Custom {
                keys: &[
                    "num_hidden_layers",
                    "layer_types",
                    "layers_block_type",
                    "hybrid_override_pattern",
                    "mtp_layers_block_type",
                    "mtp_hybrid_override_pattern",
                ],
                read,
                write,
            }),
        ],
    ],
    tensors: Naming {
        renames: &[&[
            ("^model.embed_tokens", "backbone.embeddings"),
            ("^model.norm", "backbone.norm_f"),
            ("^model.", "backbone."),
            (".input_layernorm.", ".norm."),
            (".post_attention_layernorm.", ".norm."),
            (".self_attn.", ".mixer."),
            (".mlp.", ".mixer."),
        ]],
        numbers_blocks: true,
        ..Naming::USUAL
    },
    spellings: &[("^backbone.embedding.", "backbone.embeddings.")],
    base_prefix: "",
    mtp: mtp_names,
    bridge: &ModelClass::HYBRID_CONFIG,
    classes: &["NemotronH", "NemotronNano", "Nemotron3Nano"],
    ..PLAIN
};

/// transformers' names for the blocks, and their symbols.
const KINDS: [(&str, char); 6] = [
    ("mamba", 'M'),
    ("linear_attention", 'M'),
    ("attention", '*'),
    ("full_attention", '*'),
    ("mlp", '-'),
    ("moe", 'E'),
];

/// The blocks from a list of their names, or else from a string of their symbols.
fn read_blocks(config: &Object, [list, pattern]: [&str; 2], default: &str) -> Result<String> {
    let blocks = match setting::<Vec<String>>(config, list)? {
        None => setting(config, pattern)?.unwrap_or(default.to_owned()),
        Some(names) => {
            let symbol = |name: &String| KINDS.iter().find(|it| it.0 == name).map(|it| it.1);
            let symbols = names.iter().map(|it| symbol(it).ok_or_else(|| no_counterpart(list, it)));
            symbols.collect::<Result<_>>()?
        }
    };
    match !blocks.is_empty() && blocks.chars().all(|symbol| KINDS.iter().any(|it| it.1 == symbol)) {
        true => Ok(blocks),
        false => Err(no_counterpart(pattern, &blocks)),
    }
}

fn read(config: &Object, spec: &mut Spec) -> Result<()> {
    let list =
        if given(config, "layer_types").is_some() { "layer_types" } else { "layers_block_type" };
    spec.blocks = read_blocks(config, [list, "hybrid_override_pattern"], "ME*-")?;
    // The first published models give the width of a head under another key.
    if given(config, "head_dim").is_none() {
        spec.attention.kv_channels = setting(config, "attention_head_dim")?.unwrap_or(128);
    }
    let keys = ["mtp_layers_block_type", "mtp_hybrid_override_pattern"];
    spec.mtp_blocks = read_blocks(config, keys, "*E")?;
    // Megatron does not limit Mamba's time step. transformers writes infinity in two ways.
    for key in ["time_step_limit", "mamba_dt_limit"] {
        let Some(limits) = given(config, key) else { continue };
        let upper = limits[1].get("__float__").unwrap_or(&limits[1]).as_str().unwrap_or_default();
        let is_open = trainio_json::non_finite_word(upper).unwrap_or(upper) == "Infinity";
        if limits[0] != 0.0 || !(is_open || limits[1].is_null()) {
            let message =
                format!("`{key}` limits Mamba's time step, and Megatron has no such limit");
            return Err(Error::unsupported(message));
        }
    }
    Ok(())
}

fn write(spec: &Spec) -> Value {
    let mut config = json!({
        "num_hidden_layers": spec.blocks.len(),
        "hybrid_override_pattern": spec.blocks,
        "moe_latent_size": Some(spec.experts.moe_latent_size).filter(|it| *it > 0),
    });
    if spec.mtp_num_layers > 0 {
        config["mtp_hybrid_override_pattern"] = spec.mtp_blocks.clone().into();
    }
    config
}

/// The head's blocks are numbered through all its layers. A layer's first block also has the
/// projection and its norms, and its last block the final norm.
fn mtp_names(spec: &Spec, index: u64) -> Option<mtp::Names> {
    let count = spec.mtp_blocks.len() as u64;
    let blocks: Vec<_> =
        (0..count).map(|at| format!("mtp.layers.{}.", index * count + at)).collect();
    let (first, last) = (blocks.first()?, blocks.last()?);
    Some(mtp::Names {
        embedding_norm: format!("{first}enorm"),
        hidden_norm: format!("{first}hnorm"),
        projection: format!("{first}eh_proj"),
        final_norm: format!("{last}final_layernorm"),
        copies: None,
        blocks,
    })
}
