//! RoPE in a family's config. transformers 4 has `rope_theta` and `rope_scaling`, and version 5
//! combines them in `rope_parameters`.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use super::{Custom, Field};
use crate::positions::{RopeScaling, Yarn};
use crate::settings::{Object, given, object, require, setting};
use crate::spec::Spec;

pub(super) const KEYS: &[&str] =
    &["rope_theta", "rope_scaling", "rope_parameters", PARTIAL, ORIGINAL_LENGTH];
const PARTIAL: &str = "partial_rotary_factor";
pub(super) const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// RoPE on whole heads. A family sets `rotary_base` before it if its default is not 10,000.
pub(super) const ROPE: Field = Field::Custom(Custom { keys: KEYS, read: read_whole, write });

/// RoPE on a share of each head. A family sets `rotary_percent` before it to that share's default.
pub(super) const PARTIAL_ROPE: Field =
    Field::Custom(Custom { keys: KEYS, read, write: write_partial });

/// The `rope_scaling` or `rope_parameters` of a config, and which of the two it is.
pub(super) fn parameters(config: &Object) -> Result<(&'static str, Object)> {
    let is_set = |key: &&str| given(config, key).is_some_and(|it| *it != json!({}));
    let key = ["rope_scaling", "rope_parameters"].into_iter().find(is_set).unwrap_or_default();
    Ok((key, setting(config, key)?.unwrap_or_default()))
}

/// The config, with a family's `default` parameters if it has none.
pub(super) fn or_default(config: &Object, default: Value) -> Result<Object> {
    let mut config = config.clone();
    if parameters(&config)?.1.is_empty() {
        config.insert("rope_parameters".into(), default);
    }
    Ok(config)
}

pub(super) fn read_whole(config: &Object, spec: &mut Spec) -> Result<()> {
    for holder in [config, &parameters(config)?.1] {
        require(holder, PARTIAL, &json!(1))?;
    }
    read(config, spec)
}

pub(super) fn read(config: &Object, spec: &mut Spec) -> Result<()> {
    let ((key, mut rope), own) = (parameters(config)?, &mut spec.positions);
    for holder in [config, &rope] {
        own.rotary_percent = setting(holder, PARTIAL)?.unwrap_or(own.rotary_percent);
        own.rotary_base = setting(holder, "rope_theta")?.unwrap_or(own.rotary_base);
    }
    let length = setting(config, ORIGINAL_LENGTH)?.or(setting(&rope, ORIGINAL_LENGTH)?);
    let length = length.unwrap_or(spec.seq_length);
    let kind = given(&rope, "rope_type").or(given(&rope, "type")).cloned();
    own.rope_scaling = match kind.as_ref().map(|kind| kind.as_str().unwrap_or_default()) {
        None | Some("default") => None,
        Some("mrope") if own.mrope_section.is_some() => None,
        Some("yarn") => {
            let yarn = read_yarn(&rope, length, spec.seq_length);
            Some(RopeScaling::Yarn(yarn.map_err(|it| it.at("the `yarn` RoPE scaling"))?))
        }
        Some(kind @ ("linear" | "llama3")) => {
            rope.extend(object(json!({"rope_type": kind, ORIGINAL_LENGTH: length})));
            let broken = |cause| Error::bad_input(format!("the `{kind}` RoPE scaling: {cause}"));
            Some(serde_json::from_value(rope.clone().into()).map_err(broken)?)
        }
        Some(other) => {
            return Err(Error::unsupported(format!(
                "`{key}` has the type `{other}`, which has no counterpart in Megatron"
            ))
            .with_hint("`default`, `linear`, `llama3` and `yarn` convert"));
        }
    };
    if own.mrope_section.is_some() {
        own.mrope_section = setting(&rope, "mrope_section")?.or(own.mrope_section.take());
    }
    Ok(())
}

fn read_yarn(rope: &Object, original_length: u64, length: u64) -> Result<Yarn> {
    // transformers takes a 0 for a missing value.
    let number = |key| Ok::<_, Error>(setting::<f64>(rope, key)?.filter(|it| *it != 0.0));
    let mut yarn = Yarn {
        factor: number("factor")?.unwrap_or(length as f64 / original_length as f64),
        original_max_position_embeddings: original_length,
        beta_fast: number("beta_fast")?.unwrap_or(32.0),
        beta_slow: number("beta_slow")?.unwrap_or(1.0),
        truncate: setting(rope, "truncate")?.unwrap_or(true),
        mscale: 1.0,
        mscale_all_dim: number("mscale_all_dim")?.unwrap_or(0.0),
    };
    match (setting::<f64>(rope, "attention_factor")?, number("mscale")?) {
        (None, Some(mscale)) if yarn.mscale_all_dim != 0.0 => yarn.mscale = mscale,
        (None, _) if yarn.mscale_all_dim == 0.0 => {}
        // Megatron has no `attention_factor`, so find the `mscale` that gives it.
        (stated, _) => {
            let gain = stated.unwrap_or(yarn.gain(1.0)) * yarn.gain(yarn.mscale_all_dim);
            if gain != yarn.gain(1.0) {
                yarn.mscale = (gain - 1.0) / (yarn.gain(1.0) - 1.0);
            }
        }
    }
    match yarn.factor.is_finite() && yarn.mscale.is_finite() && yarn.factor >= 1.0 {
        true => Ok(yarn),
        false => Err(Error::unsupported(
            "its `factor` must be at least 1, and above 1 if there is an `attention_factor`",
        )),
    }
}

/// The value of `rope_scaling`.
pub(super) fn scaling(spec: &Spec) -> Value {
    let mut scaling = json!(spec.positions.rope_scaling);
    if let (Some(yarn), Value::Object(fields)) = (spec.positions.yarn(), &mut scaling) {
        // transformers uses these two only if neither is 0.
        if yarn.mscale == 0.0 || yarn.mscale_all_dim == 0.0 {
            fields.retain(|key, value| key != "mscale" && *value != 0.0);
            if (yarn.mscale, yarn.mscale_all_dim) != (1.0, 0.0) {
                fields.insert("attention_factor".into(), yarn.attention_factor().into());
            }
        }
        // Code that comes with a model reads the type under its earlier name.
        fields.insert("type".into(), "yarn".into());
    }
    if let Some(section) = &spec.positions.mrope_section {
        scaling = with_type(scaling);
        scaling["mrope_section"] = json!(section);
    }
    scaling
}

/// A `rope_scaling` that is never null, for families that have a scaling by default.
pub(super) fn with_type(scaling: Value) -> Value {
    if scaling.is_null() { json!({"rope_type": "default"}) } else { scaling }
}

pub(super) fn write(spec: &Spec) -> Value {
    json!({"rope_theta": spec.positions.rotary_base, "rope_scaling": scaling(spec)})
}

pub(super) fn write_partial(spec: &Spec) -> Value {
    let mut config = write(spec);
    config[PARTIAL] = spec.positions.rotary_percent.into();
    config
}
