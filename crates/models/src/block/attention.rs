//! Attention with grouped queries.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, Result};

use super::Block;
use crate::rule::{Interleave, Numbering, Rules, Split};
use crate::settings::{
    Object, as_numbers, flag, given, is_same, layer_flags, no_counterpart, require, setting,
};
use crate::spec::{Spec, Stack, check_size};

pub(crate) const BLOCK: Block = Block {
    symbol: '*',
    is_mixer: true,
    normalize,
    read,
    write,
    flags: &["attention_output_gate", "softmax_scale", "softmax_type"],
    has_legacy_format: true,
    rules,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Attention {
    pub num_query_groups: u64,
    pub kv_channels: u64,
    /// Bias on QKV only. It is false when `add_bias_linear` gives every linear layer a bias.
    pub add_qkv_bias: bool,
    pub qk_layernorm: bool,
    /// Whether the norms of queries and keys span all heads, as opposed to each head alone.
    pub qk_norm_spans_heads: bool,
    /// Whether the query projection also gives a gate for each head's output.
    pub attention_output_gate: bool,
    /// The factor on the scores. `None` means one over the square root of `kv_channels`.
    pub softmax_scale: Option<f64>,
    /// Whether each head has a learned score that takes part in the softmax and has no value.
    pub attention_sinks: bool,
    /// The number of tokens that each token attends to, itself included.
    pub sliding_window: Option<u64>,
    /// Which layers use the sliding window. `None` means all of them.
    pub window_layers: Option<Vec<bool>>,
    pub query_scaling: Option<QueryScaling>,
}

/// Multiplies the query at a position by `1 + beta * ln(1 + floor(position / length))`. That is 1
/// for the first `length` positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct QueryScaling {
    pub beta: f64,
    pub length: u64,
}

impl Attention {
    /// For each layer, whether it uses the sliding window.
    pub(crate) fn windowed_layers(&self, num_layers: u64) -> Vec<bool> {
        let alike = || vec![self.sliding_window.is_some(); num_layers as usize];
        self.window_layers.clone().unwrap_or_else(alike)
    }

    pub(crate) fn scale(&self) -> f64 {
        self.softmax_scale.unwrap_or((self.kv_channels as f64).powf(-0.5))
    }
}

fn normalize(spec: &mut Spec) -> Result<()> {
    let (heads, is_used) = (spec.num_attention_heads, spec.has(&BLOCK));
    let own = &mut spec.attention;
    if !is_used {
        *own = Attention::default();
    }
    if own.num_query_groups == 0 {
        own.num_query_groups = heads;
    }
    if own.kv_channels == 0 {
        own.kv_channels = (spec.hidden_size / heads).max(u64::from(!is_used));
    }
    if !heads.is_multiple_of(own.num_query_groups) || own.kv_channels == 0 {
        return Err(Error::bad_input(format!(
            "{heads} attention heads do not fit {} key and value heads and a width of {}",
            own.num_query_groups, spec.hidden_size
        )));
    }
    check_size("the width of all attention heads", heads * own.kv_channels)?;
    own.add_qkv_bias &= !spec.add_bias_linear;
    let usual_scale = json!((own.kv_channels as f64).powf(-0.5));
    own.softmax_scale.take_if(|it| is_same(&json!(it), &usual_scale));
    own.query_scaling.take_if(|it| it.beta == 0.0);
    own.window_layers.take_if(|it| !it.contains(&false));
    let is_nowhere = own.window_layers.as_ref().is_some_and(|it| !it.contains(&true));
    if own.sliding_window.is_none() || is_nowhere {
        (own.sliding_window, own.window_layers) = (None, None);
    }
    Ok(())
}

fn read(config: &Object, spec: &mut Spec, numbering: Numbering) -> Result<()> {
    let own = &mut spec.attention;
    own.attention_output_gate = flag(config, "attention_output_gate")?;
    own.softmax_scale = setting(config, "softmax_scale")?;
    own.attention_sinks = given(config, "softmax_type").is_some_and(|it| it == "learnable");
    if !own.attention_sinks {
        require(config, "softmax_type", &json!("vanilla"))?;
    }
    own.sliding_window = match setting::<(i64, i64)>(config, "window_size")? {
        None | Some((-1, _)) => None,
        Some((before @ 0.., 0)) if numbering != Numbering::Blocks => Some(before as u64 + 1),
        Some(other) => return Err(no_counterpart("window_size", &format!("{other:?}"))),
    };
    if own.sliding_window.is_some() && given(config, "window_attn_skip_freq").is_some() {
        let is_windowed = |at: u64, period: u64| !(at + 1).is_multiple_of(period);
        own.window_layers =
            layer_flags(config, "window_attn_skip_freq", spec.num_layers, is_windowed)?;
    }
    Ok(())
}

fn write(spec: &Spec, _: Numbering, config: &mut Object) -> Result<()> {
    let own = &spec.attention;
    let fields = [
        ("attention_output_gate", own.attention_output_gate.then_some(json!(true))),
        ("softmax_scale", own.softmax_scale.map(Into::into)),
        ("softmax_type", own.attention_sinks.then(|| "learnable".into())),
    ];
    config.extend(fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
    Ok(())
}

/// Writes the layers that have the window, a field that NeMo lacks.
pub(crate) fn write_window_layers(spec: &Spec, config: &mut Object) {
    if let Some(layers) = &spec.attention.window_layers {
        config.insert("window_attn_skip_freq".into(), as_numbers(layers.iter().copied()));
    }
}

fn rules(rules: &mut Rules<'_>) {
    let (spec, own) = (rules.spec, &rules.spec.attention);
    let (hidden, width) = (spec.hidden_size, own.kv_channels);
    let (heads, groups) = (spec.num_attention_heads, own.num_query_groups);
    let (queries, keys) = (heads * width, groups * width);
    let gates = if own.attention_output_gate { queries } else { 0 };
    let is_interleaved = rules.conventions.rotary_interleaved;
    let rotary_pairs = |start: u64, num_heads: u64| {
        let pairs = Interleave::rotary_pairs((width as f64 * spec.positions.rotary_percent) as u64);
        is_interleaved.then(|| pairs.starting_at(start).in_each_head(num_heads, width))
    };

    let stem = match spec.stack {
        Stack::PostNormEncoder => "post_att_layernorm.",
        _ => "self_attention.linear_qkv.layer_norm_",
    };
    rules.norm("input_layernorm", &[stem], hidden);
    // Each head of `q_proj` has its gate after its query. Megatron orders the rows by query group:
    // a group's queries, their gates, its key and its value.
    let order = [
        (gates > 0).then(|| Interleave::new(&[width, width], heads).undone()),
        rotary_pairs(0, heads),
        rotary_pairs(queries + gates, groups),
        Some(Interleave::new(&[queries / groups, gates / groups, width, width], groups)),
    ];
    let sources = [
        ("self_attn.q_proj", queries + gates),
        ("self_attn.k_proj", keys),
        ("self_attn.v_proj", keys),
    ];
    let has_bias = spec.add_bias_linear || own.add_qkv_bias;
    (rules.linear(&sources, "self_attention.linear_qkv.", hidden, has_bias))
        .reordered(order.into_iter().flatten())
        .split(Split::Rows)
        .beside_stateful(&["self_attention.core_attention."]);
    let norms = [
        ("self_attn.q_norm", "self_attention.q_layernorm.", heads),
        ("self_attn.k_norm", "self_attention.k_layernorm.", groups),
    ];
    for (source, stem, num_heads) in norms.into_iter().filter(|_| own.qk_layernorm) {
        let num_heads = if own.qk_norm_spans_heads { num_heads } else { 1 };
        rules.norm(source, &[stem], num_heads * width).reordered(rotary_pairs(0, num_heads));
    }
    if own.attention_sinks {
        let key = "self_attention.core_attention.softmax_offset";
        rules.tensor("self_attn.sinks", key, &[heads]).split(Split::Rows);
    }
    let output = [("self_attn.o_proj", hidden)];
    (rules.linear(&output, "self_attention.linear_proj.", queries, spec.add_bias_linear))
        .split(Split::Columns);
    if spec.post_norm_epsilon.is_some() {
        let stem = "self_attention.linear_proj.post_layernorm.";
        rules.norm("post_attention_layernorm", &[stem], hidden);
    }
}
