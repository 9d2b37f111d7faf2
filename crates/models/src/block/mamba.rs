//! The Mamba-2 mixer.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

use super::Block;
use crate::rule::{Numbering, Rules};
use crate::settings::{Object, fields_of, same_named};
use crate::spec::{Spec, check_given, check_size};

pub(crate) const BLOCK: Block = Block {
    symbol: 'M',
    is_mixer: true,
    normalize,
    read,
    write,
    flags: &["mamba_num_heads", "mamba_head_dim", "mamba_state_dim", "mamba_num_groups"],
    has_legacy_format: false,
    rules,
};

/// Megatron's mixer has this width of its convolution and this epsilon of its norm built in.
const KERNEL_WIDTH: u64 = 4;
const EPSILON: f64 = 1e-5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Mamba {
    pub mamba_num_heads: u64,
    pub mamba_head_dim: u64,
    pub mamba_state_dim: u64,
    pub mamba_num_groups: u64,
}

fn normalize(spec: &mut Spec) -> Result<()> {
    if !spec.has(&BLOCK) {
        spec.mamba = Mamba::default();
        return Ok(());
    } else if spec.layernorm_epsilon != EPSILON {
        return Err(Error::unsupported(format!(
            "`layer_norm_epsilon` is {}, which transformers uses in its Mamba mixer too, and \
             Megatron's mixer always has {EPSILON:e}",
            spec.layernorm_epsilon
        )));
    }
    let own = &mut spec.mamba;
    check_given(&[("mamba_head_dim", own.mamba_head_dim)])?;
    if own.mamba_num_heads == 0 {
        own.mamba_num_heads = 2 * spec.hidden_size / own.mamba_head_dim;
    }
    check_size("the width of all Mamba heads", own.mamba_num_heads * own.mamba_head_dim)?;
    check_size("the width of Mamba's state", own.mamba_num_groups * own.mamba_state_dim)
}

fn read(config: &Object, spec: &mut Spec, _: Numbering) -> Result<()> {
    if spec.has(&BLOCK) {
        spec.mamba = same_named(config)?;
    }
    Ok(())
}

fn write(spec: &Spec, _: Numbering, config: &mut Object) -> Result<()> {
    config.extend(fields_of(&spec.mamba));
    Ok(())
}

fn rules(rules: &mut Rules<'_>) {
    let (hidden, own) = (rules.spec.hidden_size, &rules.spec.mamba);
    let (heads, state) = (own.mamba_num_heads, own.mamba_num_groups * own.mamba_state_dim);
    let inner = heads * own.mamba_head_dim;
    let parts = [("z", inner), ("x", inner), ("B", state), ("C", state), ("dt", heads)];
    let convolved = inner + 2 * state;

    rules.norm("input_layernorm", &["mixer.in_proj.layer_norm_"], hidden);
    let input = [("mixer.in_proj", inner + convolved + heads)];
    rules.linear(&input, "mixer.in_proj.", hidden, false).cut(&parts);
    (rules.module(&[("mixer.conv1d", convolved)], &["mixer.conv1d."], &[1, KERNEL_WIDTH], true))
        .cut(&parts[1..4]);
    for name in ["mixer.A_log", "mixer.D", "mixer.dt_bias"] {
        rules.tensor(name, name, &[heads]);
    }
    // This norm is never zero-centred.
    rules.module(&[("mixer.norm", inner)], &["mixer.norm."], &[], false);
    rules.linear(&[("mixer.out_proj", hidden)], "mixer.out_proj.", inner, false);
}
