//! Finds the quantisation in a model's `config.json`, and takes it out.

use serde_json::Value;
use trainio_core::Error;
use trainio_core::Result;
use trainio_core::display::excerpt;

use crate::{Dtype, Tensor};

const KEY: &str = "quantization_config";
/// Early versions of compressed-tensors wrote their settings here.
const OLD_KEY: &str = "compression_config";
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

fn is_quantisation(key: &str, value: &Value) -> bool {
    key == KEY || key == OLD_KEY && value.get("quant_method").is_some()
}

/// The quantisation settings of the model, followed by those of its parts.
pub(super) fn find(config: &Value) -> Vec<&Value> {
    let entries = config.as_object().into_iter().flatten();
    let (own, others): (Vec<_>, Vec<_>) = entries.partition(|it| is_quantisation(it.0, it.1));
    let own = own.into_iter().map(|it| it.1).filter(|it| is_set(it));
    own.chain(others.into_iter().flat_map(|it| find(it.1))).collect()
}

/// Whether a setting is neither null, false nor an empty object.
pub(super) fn is_set(value: &Value) -> bool {
    !value.is_null() && *value != false && value.as_object().is_none_or(|it| !it.is_empty())
}

/// The `quant_method`, in lower case. Some programs write none, and are known by their other keys.
pub(super) fn method(settings: &Value) -> Result<String> {
    let has = |key: &str| is_set(&settings[key]);
    Ok(match settings["quant_method"].as_str() {
        _ if has("load_in_4bit") || has("load_in_8bit") => "bitsandbytes".into(),
        _ if has("quant_algo") || settings["producer"]["name"] == "modelopt" => "modelopt".into(),
        Some(method) => method.to_lowercase().replace("compressed_", "compressed-"),
        None if has("bits") && has("group_size") => "mlx".into(),
        None => return Err(invalid("it has no `quant_method`")),
    })
}

pub(super) fn unsupported_method(method: &str) -> Error {
    let name = match method {
        "gptq" | "awq" | "hqq" | "aqlm" | "eetq" | "mlx" | "gguf" => method.to_uppercase(),
        "modelopt" => "ModelOpt".into(),
        "bitsandbytes" => method.into(),
        _ => format!("`{}`", excerpt(method)),
    };
    unsupported(&name)
}

/// `what` completes "quantised with".
pub(super) fn unsupported(what: &str) -> Error {
    Error::unsupported(format!("cannot dequantise a model that is quantised with {what}"))
        .with_hint(
            "use the model's 16-bit weights, or dequantise it with the program that quantised it; \
             trainio reads block FP8, MXFP4, and compressed-tensors' INT4, INT8, FP8 and FP4",
        )
}

pub(super) fn invalid(cause: &str) -> Error {
    Error::bad_input(format!("`{KEY}` in the config is not valid: {cause}"))
        .with_hint("restore the `config.json` that came with the weights")
}

/// Reads the setting `key`, which is a tile's rows and columns, as `[128, 128]` or `"128x128"`.
pub(super) fn tile(settings: &Value, key: &str) -> Result<[u64; 2]> {
    let sizes: Option<Vec<u64>> = match &settings[key] {
        Value::Array(sizes) => sizes.iter().map(Value::as_u64).collect(),
        Value::String(text) => text.split('x').map(|it| it.parse().ok()).collect(),
        _ => None,
    };
    sizes.filter(|it| !it.contains(&0)).and_then(|it| it.try_into().ok()).ok_or_else(|| {
        let found = settings[key].to_string();
        invalid(&format!("`{key}` is {}, not two positive integers", excerpt(&found)))
    })
}

fn wide_float(name: &Value) -> Option<Dtype> {
    name.as_str()?.parse().ok().filter(|it: &Dtype| it.is_wide_float())
}

/// The type that the model runs in. If the config names none, as GPT-OSS's does not, it is that of
/// the largest unquantised weight, which is usually the embedding.
pub(super) fn dtype(config: &Value, tensors: &[(String, Tensor)]) -> Dtype {
    let named = |part: &Value| DTYPE_KEYS.iter().find_map(|key| wide_float(&part[key]));
    let of_weights = || {
        let weights = tensors.iter().filter(|(name, tensor)| {
            name.ends_with("weight") && !name.contains("scale") && tensor.dtype().is_wide_float()
        });
        weights.map(|it| &it.1).max_by_key(|it| it.region().volume()).map(Tensor::dtype)
    };
    named(config).or(named(&config["text_config"])).or_else(of_weights).unwrap_or(Dtype::BF16)
}

/// Removes the quantisation from the config and its parts, and replaces an 8-bit dtype with `to`.
pub(super) fn mend(config: &mut Value, to: Dtype) {
    let Some(entries) = config.as_object_mut() else { return };
    // DeepSeek-V4 has `expert_dtype` beside its `quantization_config`.
    let is_for_experts = |key: &str, value: &Value| {
        key == "expert_dtype" && matches!(value.as_str(), Some("fp4" | "fp8"))
    };
    entries.retain(|key, value| !is_quantisation(key, value) && !is_for_experts(key, value));
    for (key, value) in entries {
        let is_narrow = value.as_str().is_some_and(|it| it.contains("float8") || it == "fp8");
        match DTYPE_KEYS.contains(&key.as_str()) && is_narrow {
            true => *value = to.name().into(),
            false => mend(value, to),
        }
    }
}
