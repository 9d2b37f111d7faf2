//! The dense MLP. Experts have the same activation and the same two linear layers.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::Result;

use super::{Block, latent_attention};
use crate::megatron::python_names::{known_name, target};
use crate::rule::{Numbering, Rules, Split};
use crate::settings::{Object, flag, given, no_counterpart, setting};
use crate::spec::{Spec, Stack};

pub(crate) const BLOCK: Block = Block {
    symbol: '-',
    is_mixer: false,
    normalize,
    read,
    write,
    flags: &["glu_linear_offset", "activation_func_clamp_value"],
    has_legacy_format: true,
    rules,
};

/// The activation function, serialised under transformers' names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    #[serde(alias = "swish")]
    Silu,
    #[default]
    #[serde(alias = "gelu_python")]
    Gelu,
    /// The tanh approximation of GELU.
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    /// `x * sigmoid(1.702 * x)`.
    QuickGelu,
    Relu,
    Relu2,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Mlp {
    pub ffn_hidden_size: u64,
    pub activation: Activation,
    pub gated_linear_unit: bool,
    /// A number that is added to the up projection before the gate multiplies it.
    pub glu_linear_offset: f64,
    /// The limit on the gate and up projections.
    pub activation_func_clamp_value: Option<f64>,
}

impl Activation {
    /// The dotted name of Megatron's function. Each framework has its own for `tanh_gelu`.
    pub(crate) fn function(self, tanh_gelu: &str) -> &str {
        match self {
            Self::Silu => "torch.nn.functional.silu",
            Self::Gelu => "torch.nn.functional.gelu",
            Self::GeluNew => tanh_gelu,
            Self::QuickGelu => "megatron.core.fusions.fused_bias_geglu.quick_gelu",
            Self::Relu => "torch.nn.functional.relu",
            Self::Relu2 => "megatron.core.activations.squared_relu",
        }
    }
}

fn normalize(spec: &mut Spec) -> Result<()> {
    if spec.mlp.ffn_hidden_size == 0 {
        spec.mlp.ffn_hidden_size = 4 * spec.hidden_size;
    }
    Ok(())
}

fn read(config: &Object, spec: &mut Spec, _: Numbering) -> Result<()> {
    let own = &mut spec.mlp;
    let is_fused =
        flag(config, "bias_activation_fusion")? && (spec.add_bias_linear || own.gated_linear_unit);
    let is_in_engine = config.get("transformer_impl").is_none_or(|it| it != "local")
        && (flag(config, "use_te_activation_func")?
            || flag(config, "use_transformer_engine_op_fuser")?);
    own.activation = match given(config, "activation_func").map(|it| target(it).map(known_name)) {
        // The fused kernel and Transformer Engine's kernel both compute the tanh approximation.
        None | Some(Some("gelu")) if is_fused || is_in_engine => Activation::GeluNew,
        None | Some(Some("gelu")) => Activation::Gelu,
        Some(Some("silu")) => Activation::Silu,
        Some(Some("openai_gelu" | "fast_gelu" | "unfused_fast_gelu")) => Activation::GeluNew,
        Some(Some("quick_gelu")) => Activation::QuickGelu,
        Some(Some("relu")) => Activation::Relu,
        Some(Some("squared_relu")) => Activation::Relu2,
        Some(other) => return Err(no_counterpart("activation_func", other.unwrap_or("an object"))),
    };
    own.glu_linear_offset = setting(config, "glu_linear_offset")?.unwrap_or(0.0);
    own.activation_func_clamp_value = setting(config, "activation_func_clamp_value")?;
    Ok(())
}

pub(super) fn write(spec: &Spec, _: Numbering, config: &mut Object) -> Result<()> {
    let own = &spec.mlp;
    if own.glu_linear_offset != 0.0 {
        config.insert("glu_linear_offset".into(), own.glu_linear_offset.into());
    }
    if let Some(limit) = own.activation_func_clamp_value {
        config.insert("activation_func_clamp_value".into(), json!(limit));
    }
    Ok(())
}

fn rules(rules: &mut Rules<'_>) {
    let (spec, fused) = (rules.spec, "mlp.linear_fc1.layer_norm_");
    let stems: &[&str] = match spec.stack {
        Stack::PostNormEncoder => &["post_mlp_layernorm."],
        // After latent attention, the local layer does not save the norm under its fused name.
        _ if spec.has(&latent_attention::BLOCK) => &[fused, "pre_mlp_layernorm."],
        _ => &[fused],
    };
    let has_post_norm = spec.post_norm_epsilon.is_some();
    let name = if has_post_norm { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
    rules.norm(name, stems, spec.hidden_size);
    add_layers(rules, "mlp.", spec.mlp.ffn_hidden_size);
    if has_post_norm {
        let stems = ["mlp.linear_fc2.post_layernorm."];
        rules.norm("post_feedforward_layernorm", &stems, spec.hidden_size);
    }
}

/// Adds the two linear layers of an MLP of this `width`, which is called `module` on both sides.
pub(super) fn add_layers(rules: &mut Rules<'_>, module: &str, width: u64) {
    let (hidden, has_bias) = (rules.spec.hidden_size, rules.spec.add_bias_linear);
    let [gate, up, down, first, second] =
        ["gate_proj", "up_proj", "down_proj", "linear_fc1.", "linear_fc2."]
            .map(|it| [module, it].concat());
    let (sources, split) = inputs(rules.spec, [&gate, &up], width);
    rules.linear(&sources, &first, hidden, has_bias).split(split);
    rules.linear(&[(&down, hidden)], &second, width, has_bias).split(Split::Columns);
}

/// The projections that an MLP's first linear layer joins, and how ranks split it.
pub(super) fn inputs<'a>(
    spec: &Spec,
    [gate, up]: [&'a str; 2],
    width: u64,
) -> (Vec<(&'a str, u64)>, Split) {
    match spec.mlp.gated_linear_unit {
        true => (vec![(gate, width), (up, width)], Split::GatedRows),
        false => (vec![(up, width)], Split::Rows),
    }
}
