//! Config keys that several families share, and that need functions to read and write them.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use super::{Custom, Field};
use crate::spec::{Object, RopeScaling, Spec, given, require, setting};

/// RoPE settings. transformers 4 has `rope_theta` and `rope_scaling`, and version 5 combines them
/// in `rope_parameters`.
pub(super) const ROPE: Field = Field::Custom(Custom {
    keys: &["rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"],
    read: read_rope,
    write: |spec| json!({"rope_theta": spec.rotary_base, "rope_scaling": spec.rope_scaling}),
});

fn read_rope(config: &Object, spec: &mut Spec) -> Result<()> {
    let key =
        ["rope_scaling", "rope_parameters"].into_iter().find(|it| given(config, it).is_some());
    let mut rope: Object = setting(config, key.unwrap_or_default())?.unwrap_or_default();
    for holder in [config, &rope] {
        require(holder, "partial_rotary_factor", &json!(1))?;
        spec.rotary_base = setting(holder, "rope_theta")?.unwrap_or(spec.rotary_base);
    }
    let kind = given(&rope, "rope_type").or(given(&rope, "type")).cloned();
    match kind.as_ref().map(|kind| kind.as_str().unwrap_or_default()) {
        None | Some("default") => Ok(()),
        Some(kind @ ("linear" | "llama3")) => {
            rope.insert("rope_type".into(), kind.into());
            let scaling = serde_json::from_value::<RopeScaling>(Value::from(rope));
            let broken = |cause| Error::bad_input(format!("the `{kind}` RoPE scaling: {cause}"));
            spec.rope_scaling = Some(scaling.map_err(broken)?);
            Ok(())
        }
        Some(other) => Err(Error::unsupported(format!(
            "`{}` has the type `{other}`, which has no counterpart in Megatron",
            key.unwrap_or_default()
        ))
        .with_hint("`default`, `linear` and `llama3` convert")),
    }
}

/// Megatron has one switch for the biases of all linear layers.
pub(super) const BIASES: Field = Field::Custom(Custom {
    keys: &["attention_bias", "mlp_bias"],
    read: |config, spec| {
        spec.add_bias_linear = setting(config, "attention_bias")?.unwrap_or(false);
        if setting(config, "mlp_bias")?.unwrap_or(false) == spec.add_bias_linear {
            return Ok(());
        }
        Err(Error::unsupported(
            "`attention_bias` differs from `mlp_bias`, and Megatron has one switch for both",
        ))
    },
    write: |spec| json!({"attention_bias": spec.add_bias_linear, "mlp_bias": spec.add_bias_linear}),
});
