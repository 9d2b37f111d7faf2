//! The gated delta net, a kind of linear attention.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, Result};

use super::Block;
use crate::rule::{Interleave, Numbering, Rules};
use crate::settings::{
    Object, as_numbers, fields_of, layer_flags, no_counterpart, require, same_named, setting,
};
use crate::spec::{Spec, check_given, check_size};

pub(crate) const BLOCK: Block = Block {
    symbol: 'G',
    is_mixer: true,
    normalize,
    read,
    write,
    flags: &[
        VARIANT,
        LAYERS,
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
    ],
    has_legacy_format: false,
    rules,
};
const VARIANT: &str = "experimental_attention_variant";
const LAYERS: &str = "linear_attention_freq";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DeltaNet {
    pub linear_conv_kernel_dim: u64,
    pub linear_key_head_dim: u64,
    pub linear_value_head_dim: u64,
    pub linear_num_key_heads: u64,
    pub linear_num_value_heads: u64,
}

fn normalize(spec: &mut Spec) -> Result<()> {
    if !spec.has(&BLOCK) {
        spec.delta_net = DeltaNet::default();
        return Ok(());
    }
    let own = &spec.delta_net;
    let (key_heads, value_heads) = (own.linear_num_key_heads, own.linear_num_value_heads);
    check_given(&[("linear_num_key_heads", key_heads), ("linear_num_value_heads", value_heads)])?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(Error::bad_input(format!(
            "`linear_num_value_heads` is {value_heads}, which is no multiple of the {key_heads} \
             key heads"
        )));
    }
    let width = own.linear_key_head_dim + own.linear_value_head_dim;
    check_size("the width of all delta net heads", value_heads * width)
}

fn read(config: &Object, spec: &mut Spec, numbering: Numbering) -> Result<()> {
    match setting::<String>(config, VARIANT)?.as_deref() {
        None | Some("gdn" | "gated_delta_net") if numbering == Numbering::Blocks => {}
        None => require(config, LAYERS, &Value::Null)?,
        Some("gdn" | "gated_delta_net") => {
            let layers = layer_flags(config, LAYERS, spec.num_layers, |at, n| (at + 1) % n != 0)?;
            let layers = layers.ok_or_else(|| no_counterpart(LAYERS, "null"))?;
            spec.place(&BLOCK, |layer| layers[layer as usize]);
        }
        Some(other) => return Err(no_counterpart(VARIANT, other)),
    }
    if spec.has(&BLOCK) {
        spec.delta_net = same_named(config)?;
    }
    Ok(())
}

fn write(spec: &Spec, numbering: Numbering, config: &mut Object) -> Result<()> {
    config.extend(fields_of(&spec.delta_net));
    config.insert(VARIANT.into(), "gdn".into());
    config.insert(LAYERS.into(), as_numbers(numbering.layers_with(spec, &BLOCK)));
    Ok(())
}

fn rules(rules: &mut Rules<'_>) {
    let (hidden, own) = (rules.spec.hidden_size, &rules.spec.delta_net);
    let (groups, heads) = (own.linear_num_key_heads, own.linear_num_value_heads);
    let (keys, values) = (groups * own.linear_key_head_dim, heads * own.linear_value_head_dim);
    let parts = [
        ("query", keys),
        ("key", keys),
        ("value", values),
        ("z", values),
        ("beta", heads),
        ("alpha", heads),
    ];

    rules.norm("input_layernorm", &["self_attention.in_proj.layer_norm_"], hidden);
    let stem = "self_attention.in_proj.";
    if rules.naming.groups_delta_net {
        let num_rows = 2 * (keys + values);
        let sources =
            [("linear_attn.in_proj_qkvz", num_rows), ("linear_attn.in_proj_ba", 2 * heads)];
        let sizes = parts.map(|(_, rows)| rows / groups);
        let order = [
            Interleave::new(&sizes[..4], groups).undone(),
            Interleave::new(&sizes[4..], groups).undone().starting_at(num_rows),
        ];
        rules.linear(&sources, stem, hidden, false).reordered(order).cut(&parts);
    } else {
        let sources = [
            ("linear_attn.in_proj_qkv", 2 * keys + values),
            ("linear_attn.in_proj_z", values),
            ("linear_attn.in_proj_b", heads),
            ("linear_attn.in_proj_a", heads),
        ];
        rules.linear(&sources, stem, hidden, false).cut(&parts);
    }
    let convolution = [("linear_attn.conv1d", 2 * keys + values)];
    (rules.module(
        &convolution,
        &["self_attention.conv1d."],
        &[1, own.linear_conv_kernel_dim],
        false,
    ))
    .cut(&parts[..3]);
    rules.tensor("linear_attn.A_log", "self_attention.A_log", &[heads]);
    rules.tensor("linear_attn.dt_bias", "self_attention.dt_bias", &[heads]);
    let stems = ["self_attention.out_norm."];
    rules.norm_stored_as("linear_attn.norm", &stems, own.linear_value_head_dim, false);
    rules.linear(&[("linear_attn.out_proj", hidden)], "self_attention.out_proj.", values, false);
}
