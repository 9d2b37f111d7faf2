//! A mixture of experts: a router, the MLPs that it chooses between, and one that all tokens share.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, Result};

use super::{Block, mlp};
use crate::rule::{ExpertLayout, Interleave, Level, Numbering, Rules, Split};
use crate::settings::{
    Object, as_numbers, fields_of, given, layer_flags, no_counterpart, require_all, same_named,
};
use crate::spec::Spec;

pub(crate) const BLOCK: Block = Block {
    symbol: 'E',
    is_mixer: false,
    normalize,
    read,
    write,
    flags: &[
        "moe_router_score_function",
        "moe_router_enable_expert_bias",
        "moe_router_topk_scaling_factor",
        "moe_router_num_groups",
        "moe_router_group_topk",
        "moe_router_dtype",
        "moe_shared_expert_intermediate_size",
        "moe_shared_expert_gate",
        "moe_latent_size",
    ],
    has_legacy_format: true,
    rules,
};

/// Settings that change the output and that no family has, each with the value that turns it off.
const REFUSED: [(&str, &str); 8] = [
    ("moe_router_topk_limited_devices", "null"),
    ("moe_apply_probs_on_input", "false"),
    ("moe_router_force_load_balancing", "false"),
    ("moe_router_force_biased", "null"),
    ("moe_num_hash_layers", "0"),
    ("moe_shortcut_connection", "false"),
    ("moe_use_norm_before_up_proj", "false"),
    ("moe_shared_expert_glu_interleave_size", "null"),
];
/// The kinds of load balancing that only add a loss. The others change which experts are chosen.
const BALANCING_LOSSES: [&str; 4] = ["none", "aux_loss", "seq_aux_loss", "global_aux_loss"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Score {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Experts {
    pub num_moe_experts: u64,
    pub moe_ffn_hidden_size: u64,
    pub moe_router_topk: u64,
    /// Whether the weights of the chosen experts stay as they are, as opposed to being scaled to a
    /// sum of 1. It is the opposite of transformers' `norm_topk_prob`.
    pub moe_router_pre_softmax: bool,
    pub moe_input_jitter_eps: f64,
    pub moe_aux_loss_coeff: f64,
    pub moe_router_score_function: Score,
    /// Whether a bias is added to the scores to choose experts, though not to weigh them.
    pub moe_router_enable_expert_bias: bool,
    pub moe_router_topk_scaling_factor: f64,
    /// If not 0, a token's experts come from the best `moe_router_group_topk` of this many groups.
    /// A group's score is the sum of its best two experts'.
    pub moe_router_num_groups: u64,
    pub moe_router_group_topk: u64,
    /// The width of all shared experts together.
    pub moe_shared_expert_intermediate_size: u64,
    pub moe_shared_expert_gate: bool,
    /// If not 0, the routed experts work on a projection of this width.
    pub moe_latent_size: u64,
}

impl Default for Experts {
    fn default() -> Self {
        Self {
            num_moe_experts: 0,
            moe_ffn_hidden_size: 0,
            moe_router_topk: 2,
            moe_router_pre_softmax: false,
            moe_input_jitter_eps: 0.0,
            moe_aux_loss_coeff: 0.0,
            moe_router_score_function: Score::Softmax,
            moe_router_enable_expert_bias: false,
            moe_router_topk_scaling_factor: 1.0,
            moe_router_num_groups: 0,
            moe_router_group_topk: 0,
            moe_shared_expert_intermediate_size: 0,
            moe_shared_expert_gate: false,
            moe_latent_size: 0,
        }
    }
}

impl Experts {
    fn has_groups(&self) -> bool {
        (1..self.moe_router_num_groups).contains(&self.moe_router_group_topk)
    }

    /// Fails unless Megatron and transformers choose the same groups of experts.
    fn check_groups(&self) -> Result<()> {
        let (experts, groups) = (self.moe_router_topk, self.moe_router_group_topk);
        if !self.has_groups() || experts / groups == 2 {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "`num_experts_per_tok` is {experts} and `topk_group` is {groups}, so Megatron scores a \
             group of experts by its best {} and transformers by its best 2, and the two choose \
             different experts",
            experts / groups
        )))
    }
}

fn normalize(spec: &mut Spec) -> Result<()> {
    if spec.experts.num_moe_experts == 0 && spec.has_pairs() {
        spec.place(&mlp::BLOCK, |_| true);
    }
    if !spec.has(&BLOCK) {
        let Experts { moe_aux_loss_coeff, moe_input_jitter_eps, .. } = spec.experts;
        spec.experts = Experts { moe_aux_loss_coeff, moe_input_jitter_eps, ..Experts::default() };
        return Ok(());
    }
    let own = &mut spec.experts;
    let (chosen, all) = (own.moe_router_topk, own.num_moe_experts);
    if !(1..=all).contains(&chosen) {
        let message = format!("`num_experts_per_tok` is {chosen}, and there are {all} experts");
        return Err(Error::bad_input(message));
    }
    if own.moe_ffn_hidden_size == 0 {
        own.moe_ffn_hidden_size = spec.mlp.ffn_hidden_size;
    }
    if !own.has_groups() {
        (own.moe_router_num_groups, own.moe_router_group_topk) = (0, 0);
    }
    if own.has_groups() && !all.is_multiple_of(own.moe_router_num_groups) {
        let message = format!("{all} experts do not make {} groups", own.moe_router_num_groups);
        return Err(Error::bad_input(message).at("`n_group`"));
    }
    own.moe_shared_expert_gate &= own.moe_shared_expert_intermediate_size > 0;
    Ok(())
}

fn read(config: &Object, spec: &mut Spec, numbering: Numbering) -> Result<()> {
    if spec.experts.num_moe_experts == 0 {
        return Ok(());
    }
    require_all(config, &REFUSED)?;
    const BALANCING: &str = "moe_router_load_balancing_type";
    let kinds =
        given(config, BALANCING).map(|it| it.as_array().cloned().unwrap_or(vec![it.clone()]));
    let is_loss = |kind: &Value| BALANCING_LOSSES.iter().any(|it| kind == it);
    if let Some(kind) = kinds.into_iter().flatten().find(|kind| !is_loss(kind)) {
        return Err(no_counterpart(BALANCING, kind.to_string().trim_matches('"')));
    }
    // A run that combines several load-balancing losses has a list of coefficients. No family can
    // express that, so it is read as 0.
    let mut fields = config.clone();
    fields.retain(|key, value| key != "moe_aux_loss_coeff" || value.is_number());
    spec.experts = same_named(&fields)?;
    let own = &mut spec.experts;
    own.check_groups()?;
    if own.moe_router_score_function == Score::Sigmoid {
        // Megatron scales sigmoid scores to a sum of 1, unless there is only one.
        own.moe_router_pre_softmax = own.moe_router_topk == 1;
    }
    if numbering != Numbering::Blocks {
        let layers = layer_flags(config, "moe_layer_freq", spec.num_layers, |at, n| at % n == 0)?;
        spec.place(&mlp::BLOCK, |layer| layers.as_ref().is_some_and(|it| !it[layer as usize]));
    }
    Ok(())
}

fn write(spec: &Spec, numbering: Numbering, config: &mut Object) -> Result<()> {
    let own = &spec.experts;
    let is_sigmoid = own.moe_router_score_function == Score::Sigmoid;
    own.check_groups()?;
    if own.moe_router_topk == 1 && !own.moe_router_pre_softmax {
        return Err(Error::unsupported(
            "Megatron cannot scale the weight of one chosen expert to 1 (`num_experts_per_tok` = 1)",
        ));
    } else if is_sigmoid && own.moe_router_topk > 1 && own.moe_router_pre_softmax {
        return Err(Error::unsupported(
            "`norm_topk_prob` is false, and Megatron always scales the sigmoid scores of the chosen \
             experts to a sum of 1",
        ));
    }
    config.insert("moe_aux_loss_coeff".into(), own.moe_aux_loss_coeff.into());
    let layers: Vec<_> = numbering.layers_with(spec, &BLOCK).collect();
    let is_listed = numbering != Numbering::Layers || layers.contains(&false);
    config.insert("moe_layer_freq".into(), if is_listed { as_numbers(layers) } else { 1.into() });
    config["moe_input_jitter_eps"] = Some(own.moe_input_jitter_eps).filter(|it| *it > 0.0).into();
    let defaults = fields_of(&Experts::default());
    config.extend(fields_of(own).into_iter().filter(|(key, value)| defaults[key] != *value));
    if is_sigmoid {
        // transformers computes these scores in float32.
        config.insert("moe_router_dtype".into(), "fp32".into());
    }
    mlp::write(spec, numbering, config)
}

fn rules(rules: &mut Rules<'_>) {
    let (spec, own) = (rules.spec, &rules.spec.experts);
    let (hidden, count, has_bias) = (spec.hidden_size, own.num_moe_experts, spec.add_bias_linear);
    // Transformer Engine cannot fuse this norm into a linear layer, but Megatron's local layer
    // still saves it under the fused name.
    let stems = ["pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"];
    rules.norm("post_attention_layernorm", &stems, hidden);
    rules.module(&[("mlp.gate", count)], &["mlp.router."], &[hidden], has_bias);
    if own.moe_router_enable_expert_bias {
        rules.tensor("mlp.gate.e_score_correction_bias", "mlp.router.expert_bias", &[count]);
    }
    let latent = own.moe_latent_size;
    if latent > 0 {
        rules.linear(&[("mlp.fc1_latent_proj", latent)], "mlp.fc1_latent_proj.", hidden, has_bias);
        rules.linear(&[("mlp.fc2_latent_proj", hidden)], "mlp.fc2_latent_proj.", latent, has_bias);
    }
    add_routed(rules, if latent > 0 { latent } else { hidden });
    if own.moe_shared_expert_intermediate_size > 0 {
        mlp::add_layers(rules, "mlp.shared_experts.", own.moe_shared_expert_intermediate_size);
    }
    if own.moe_shared_expert_gate {
        let key = "mlp.shared_experts.gate_weight";
        rules.tensor("mlp.shared_expert_gate.weight", key, &[1, hidden]);
    }
}

fn add_routed(rules: &mut Rules<'_>, num_inputs: u64) {
    let (spec, own) = (rules.spec, &rules.spec.experts);
    let (count, width, has_bias) =
        (own.num_moe_experts, own.moe_ffn_hidden_size, spec.add_bias_linear);
    let is_alternating = rules.naming.experts == ExpertLayout::Alternating;
    let joined = if spec.mlp.gated_linear_unit { "gate_up_proj" } else { "up_proj" };
    let names = if is_alternating { [joined; 2] } else { ["gate_proj", "up_proj"] };
    let (sources, split) = mlp::inputs(spec, names, width);
    let [all_inputs, all_outputs] = [joined, "down_proj"]
        .map(|it| rules.naming.name_of(format!("{}mlp.experts.{it}", rules.module)));
    for index in 0..count {
        let level = Level { name: "mlp.experts.experts.", index, count, is_stacked: true };
        let mut expert = rules.within(level, &format!("mlp.experts.{index}."));
        expert.naming.is_transposed = is_alternating;
        (expert.linear(&sources, "linear_fc1.", num_inputs, has_bias))
            .reordered(is_alternating.then(|| Interleave::new(&[1, 1], width).undone()))
            .split(split)
            .stacked_as(&all_inputs);
        (expert.linear(&[("down_proj", num_inputs)], "linear_fc2.", width, has_bias))
            .split(Split::Columns)
            .stacked_as(&all_outputs);
    }
}
