//! The dotted names by which saved configs refer to Python classes, functions and constants.

use serde_json::{Value, json};

/// A reference to a function or constant, in the form that NeMo's and Bridge's YAML files use.
pub(crate) fn reference(name: &str) -> Value {
    json!({"_target_": name, "_call_": false})
}

/// The full name of a class, function or constant.
pub(crate) fn target(value: &Value) -> Option<&str> {
    value.get("_target_").unwrap_or(value).as_str()
}

/// The last part of a dotted name.
pub(crate) fn short_name(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The last part of a name from torch, Megatron or NeMo. Any other name is returned whole, so that
/// `my_code.gelu` is not mistaken for torch's `gelu`.
pub(crate) fn known_name(name: &str) -> &str {
    let is_known = ["torch.", "megatron.", "nemo."].iter().any(|it| name.starts_with(it));
    if is_known { short_name(name) } else { name }
}
