//! Multi-head latent attention (MLA), whose keys and values come from one narrow projection.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, Result};

use super::Block;
use crate::positions::{RopeScaling, Yarn};
use crate::rule::{Interleave, Numbering, Rules};
use crate::settings::{
    Object, fields_of, flag, no_counterpart, object, require_all, same_named, setting,
};
use crate::spec::{Spec, check_given, check_size};

pub(crate) const BLOCK: Block = Block {
    symbol: '+',
    is_mixer: true,
    normalize,
    read,
    write,
    flags: &[
        "multi_latent_attention",
        "q_lora_rank",
        "kv_lora_rank",
        "qk_head_dim",
        "qk_pos_emb_head_dim",
        "v_head_dim",
        "rope_type",
        "original_max_position_embeddings",
    ],
    has_legacy_format: false,
    rules,
};

/// Settings of ordinary attention that latent attention would follow, with the only value that a
/// family has for each.
const FIXED: [(&str, &str); 8] = [
    ("qk_layernorm", "true"),
    ("position_embedding_type", "rope"),
    ("rotary_percent", "1"),
    ("rotary_interleaved", "false"),
    ("no_rope_freq", "null"),
    ("window_size", "null"),
    ("softmax_scale", "null"),
    ("softmax_type", "vanilla"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LatentAttention {
    /// `None` means that queries come from one projection, with no norm.
    pub q_lora_rank: Option<u64>,
    pub kv_lora_rank: u64,
    /// The channels of a query or key that are not rotated.
    pub qk_head_dim: u64,
    pub qk_pos_emb_head_dim: u64,
    pub v_head_dim: u64,
    /// Whether the Hugging Face tensors have the channels that are rotated together side by side,
    /// as Megatron's do.
    pub rope_interleave: bool,
}

impl Default for LatentAttention {
    fn default() -> Self {
        Self {
            q_lora_rank: None,
            kv_lora_rank: 0,
            qk_head_dim: 0,
            qk_pos_emb_head_dim: 0,
            v_head_dim: 0,
            rope_interleave: true,
        }
    }
}

/// Says how the two sides differ in the epsilon of the latent norms, if they do. Neither has a
/// setting for it. Published models have 1e-5 or 1e-6, between which serving engines differ too, so
/// only a larger epsilon is refused.
pub(crate) fn epsilon_difference(spec: &Spec) -> Option<String> {
    const IN_TRANSFORMERS: f64 = 1e-6;
    (spec.has(&BLOCK) && spec.layernorm_epsilon != IN_TRANSFORMERS).then(|| {
        format!(
            "`rms_norm_eps` is {:e}, which Megatron also uses in the norms of latent attention, \
             where transformers always has {IN_TRANSFORMERS:e}",
            spec.layernorm_epsilon
        )
    })
}

fn normalize(spec: &mut Spec) -> Result<()> {
    if !spec.has(&BLOCK) {
        spec.latent_attention = LatentAttention::default();
        return Ok(());
    }
    if let Some(difference) = epsilon_difference(spec).filter(|_| spec.layernorm_epsilon > 1e-5) {
        return Err(Error::unsupported(difference));
    }
    let own = &spec.latent_attention;
    check_given(&[("kv_lora_rank", own.kv_lora_rank), ("v_head_dim", own.v_head_dim)])
        .map_err(|error| error.at("`multi_latent_attention`"))?;
    let width = own.qk_head_dim + own.qk_pos_emb_head_dim + own.v_head_dim;
    check_size("the width of all attention heads", spec.num_attention_heads * width)
}

fn read(config: &Object, spec: &mut Spec, numbering: Numbering) -> Result<()> {
    match (flag(config, "multi_latent_attention")?, numbering) {
        (false, _) if !spec.has(&BLOCK) => return Ok(()),
        (_, Numbering::Blocks) => {
            return Err(no_counterpart("multi_latent_attention", "set in a hybrid model"));
        }
        _ => require_all(config, &FIXED)?,
    }
    spec.place(&BLOCK, |_| true);
    spec.latent_attention = same_named(config)?;
    // The block has its own RoPE, and ignores the scaling of the model's.
    let yarn = Yarn::read(config, "")?;
    spec.positions.rope_scaling = match setting::<String>(config, "rope_type")?.as_deref() {
        None | Some("yarn") => yarn.map(RopeScaling::Yarn),
        Some("rope") if yarn.is_none_or(|it| it.gain(it.mscale_all_dim) == 1.0) => None,
        Some("rope") => return Err(no_counterpart("mscale_all_dim", "set without YaRN")),
        Some(other) => return Err(no_counterpart("rope_type", other)),
    };
    Ok(())
}

fn write(spec: &Spec, _: Numbering, config: &mut Object) -> Result<()> {
    config.extend(fields_of(&spec.latent_attention));
    config.shift_remove("rope_interleave");
    config.extend(object(json!({
        "multi_latent_attention": true,
        "qk_layernorm": true,
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
        "apply_rope_fusion": false,
    })));
    if let Some(yarn) = spec.positions.yarn() {
        config["rope_type"] = "yarn".into();
        config.extend(yarn.write(""));
    }
    Ok(())
}

fn rules(rules: &mut Rules<'_>) {
    let (spec, own) = (rules.spec, &rules.spec.latent_attention);
    let (hidden, heads, rank) = (spec.hidden_size, spec.num_attention_heads, own.kv_lora_rank);
    let (plain, rotated) = (own.qk_head_dim, own.qk_pos_emb_head_dim);
    let pairs = (!own.rope_interleave).then(|| Interleave::rotary_pairs(rotated));

    rules.norm("input_layernorm", &["input_layernorm."], hidden);
    let (source, stem, num_inputs) = match own.q_lora_rank {
        None => ("self_attn.q_proj", "self_attention.linear_q_proj.", hidden),
        Some(rank) => {
            let down = [("self_attn.q_a_proj", rank)];
            rules.linear(&down, "self_attention.linear_q_down_proj.", hidden, false);
            let stems =
                ["self_attention.linear_q_up_proj.layer_norm_", "self_attention.q_layernorm."];
            rules.norm("self_attn.q_a_layernorm", &stems, rank);
            ("self_attn.q_b_proj", "self_attention.linear_q_up_proj.", rank)
        }
    };
    let in_queries =
        pairs.clone().map(|it| it.starting_at(plain).in_each_head(heads, plain + rotated));
    rules
        .linear(&[(source, heads * (plain + rotated))], stem, num_inputs, false)
        .reordered(in_queries);

    let down = [("self_attn.kv_a_proj_with_mqa", rank + rotated)];
    (rules.linear(&down, "self_attention.linear_kv_down_proj.", hidden, false))
        .reordered(pairs.map(|it| it.starting_at(rank)));
    let stems = ["self_attention.linear_kv_up_proj.layer_norm_", "self_attention.kv_layernorm."];
    rules.norm("self_attn.kv_a_layernorm", &stems, rank);
    let up = [("self_attn.kv_b_proj", heads * (plain + own.v_head_dim))];
    rules.linear(&up, "self_attention.linear_kv_up_proj.", rank, false);
    let output = [("self_attn.o_proj", hidden)];
    (rules.linear(&output, "self_attention.linear_proj.", heads * own.v_head_dim, false))
        .beside_stateful(&["self_attention.core_attention."]);
}
