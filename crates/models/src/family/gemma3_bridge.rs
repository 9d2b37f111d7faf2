//! Bridge's provider for Gemma 3, whose code scales the embeddings and adds the second norms.
//!
//! Its own layer builds those norms with an epsilon of 1e-5, whatever the model has. So an import
//! spells out a layer from other modules of Bridge, which follows the model's epsilon and has the
//! same keys in a checkpoint.

use serde_json::{Value, json};
use trainio_core::Result;

use super::shared::{WINDOW_KINDS, as_kinds, layer_kinds, layer_types};
use crate::megatron::class::{ModelClass, in_bridge};
use crate::megatron::layer_spec::check_modules;
use crate::megatron::python_names::{known_name, reference, target};
use crate::settings::{Object, as_numbers, given, no_counterpart, object, require_all, setting};
use crate::spec::Spec;

const LAYER_SPEC: &str = "transformer_layer_spec";
const PATTERN: &str = "interleaved_attn_pattern";
const BUILT_IN_EPSILON: f64 = 1e-5;

pub(super) const PROVIDER: ModelClass = ModelClass {
    name: "gemma.gemma3_provider.Gemma3ModelProvider",
    functions: &["gemma3_layer_spec"],
    unit_buffer: Some("layer_scalar"),
    write,
    advice: |spec| {
        (spec.layernorm_epsilon != BUILT_IN_EPSILON).then(|| {
            format!(
                "build the model from `run_config.yaml`, whose layer follows `rms_norm_eps`; Bridge's \
                 own layer has {BUILT_IN_EPSILON:e} in the norms after each block"
            )
        })
    },
    read,
    ..ModelClass::GPT_PROVIDER
};

fn mask_of(has_vision: bool) -> &'static str {
    // With a tower, the model makes its own mask, in which an image's tokens see each other.
    if has_vision { "no_mask" } else { "causal" }
}

pub(super) fn write(spec: &Spec, fields: &mut Object) -> Result<()> {
    let factor = fields.shift_remove("seq_len_interpolation_factor").filter(|it| !it.is_null());
    fields.shift_remove("window_attn_skip_freq");
    fields.extend(object(json!({
        "rotary_base": [spec.positions.local_rotary_base, Some(spec.positions.rotary_base)],
        "rope_scaling_factor": factor.unwrap_or(json!(1.0)),
        "window_size": spec.attention.sliding_window.unwrap_or(spec.seq_length),
        PATTERN: layer_types(spec),
        "softmax_scale": spec.attention.scale(),
    })));
    if spec.layernorm_epsilon != BUILT_IN_EPSILON {
        fields.insert(LAYER_SPEC.into(), exact_layer(mask_of(spec.vision.is_some())));
    }
    Ok(())
}

fn exact_layer(mask: &str) -> Value {
    let core = |name: &str| format!("megatron.core.{name}");
    let engine = |name: &str| reference(&core(&format!("extensions.transformer_engine.{name}")));
    let gemma = |name: &str| reference(&in_bridge(&format!("gemma.{name}")));
    let module_spec = core("transformer.spec_utils.ModuleSpec");
    let residual = reference(&core("fusions.fused_bias_dropout.get_bias_dropout_add"));
    let attention = json!({
        "_target_": module_spec,
        "module": gemma("gemma3_provider.Gemma3SelfAttention"),
        "params": {"attn_mask_type": {
            "_target_": core("transformer.enums.AttnMaskType"),
            "_call_": true,
            "_args_": [if mask == "causal" { 2 } else { 3 }],
            "_name_": mask,
        }},
        "submodules": {
            "_target_": core("transformer.attention.SelfAttentionSubmodules"),
            "linear_qkv": engine("TELayerNormColumnParallelLinear"),
            "core_attention": gemma("gemma3_provider.Gemma3TEDotProductAttention"),
            "q_layernorm": engine("TENorm"),
            "k_layernorm": engine("TENorm"),
            "linear_proj": engine("TERowParallelLinear"),
        },
    });
    let mlp = json!({
        "_target_": module_spec,
        "module": reference(&core("transformer.mlp.MLP")),
        "submodules": {
            "_target_": core("transformer.mlp.MLPSubmodules"),
            "linear_fc1": engine("TELayerNormColumnParallelLinear"),
            "linear_fc2": engine("TERowParallelLinear"),
        },
    });
    json!({
        "_target_": module_spec,
        "module": gemma("modeling_gemma4.Gemma4DenseTransformerLayer"),
        "submodules": {
            "_target_": in_bridge("gemma.modeling_gemma4.Gemma4DenseTransformerLayerSubmodules"),
            "self_attention": attention,
            "post_self_attn_layernorm": engine("TENorm"),
            "self_attn_bda": residual,
            "mlp": mlp,
            "post_mlp_layernorm": engine("TENorm"),
            "mlp_bda": residual,
            "sharded_state_dict_keys_map": {
                "post_self_attn_layernorm.": "self_attention.linear_proj.post_layernorm.",
                "post_mlp_layernorm.": "mlp.linear_fc2.post_layernorm.",
            },
        },
    })
}

pub(super) fn read(fields: &mut Object) -> Result<Value> {
    let mut post_norm_epsilon = json!(BUILT_IN_EPSILON);
    if let Some(tree) = given(fields, LAYER_SPEC).filter(|it| it.get("module").is_some()) {
        let mask = mask_of(fields.contains_key("vision_config"));
        let ours = exact_layer(mask);
        if target(&tree["module"]) != target(&ours["module"]) {
            return Err(no_counterpart(LAYER_SPEC, target(&tree["module"]).unwrap_or("an object")));
        }
        let text = ours.to_string();
        let is_known = |name: &str| {
            known_name(name).starts_with("Identity") || text.contains(&format!("\"{name}\""))
        };
        check_modules(LAYER_SPEC, tree, mask, &is_known)?;
        post_norm_epsilon = fields.get("layernorm_epsilon").cloned().unwrap_or(json!(1e-6));
        fields.shift_remove(LAYER_SPEC);
    }
    let unread = [
        ("position_embedding_type", "rope"),
        ("seq_len_interpolation_factor", "null"),
        ("rope_scaling", "false"),
        ("rotary_percent", "1"),
        ("window_attn_skip_freq", "null"),
    ];
    require_all(fields, &unread)?;
    let num_layers: u64 = setting(fields, "num_layers")?.unwrap_or(0);
    if let Ok(Some((local, global))) = setting::<(u32, u32)>(fields, PATTERN) {
        let period = (u64::from(local) + u64::from(global)).max(1);
        let layers = (0..num_layers.min(1 << 18)).map(|layer| layer % period < local.into());
        fields.insert(PATTERN.into(), as_kinds(layers, WINDOW_KINDS));
    }
    let layers = layer_kinds(fields, PATTERN, WINDOW_KINDS, num_layers)?;
    let (local_base, base): (f64, f64) = setting(fields, "rotary_base")?.unwrap_or((1e4, 1e6));
    let window: i64 = setting(fields, "window_size")?.unwrap_or(512);
    let factor = fields.get("rope_scaling_factor").cloned();
    fields.extend(object(json!({
        "rotary_base": base,
        "seq_len_interpolation_factor": factor,
        "window_size": [window.saturating_sub(1), 0],
        "window_attn_skip_freq": layers.map_or(json!(6), as_numbers),
    })));
    Ok(json!({
        "local_rotary_base": local_base,
        "post_norm_epsilon": post_norm_epsilon,
        "scales_embeddings": true,
    }))
}
