//! Qwen2 and Qwen2.5.

use serde_json::{Value, json};
use trainio_core::Result;

use super::Field::{self, Always, Same};
use super::llama::{LIKE_7B, PLAIN};
use super::rope::ROPE;
use super::shared::{DECODER, layer_types, read_layer_types};
use super::{Custom, Family};
use crate::nemo::NemoClass;
use crate::settings::{Object, flag, setting};
use crate::spec::Spec;

pub(super) const CONFIG: &[Field] = &[
    ROPE,
    Same("vocab_size", "vocab_size", "151936"),
    Same("max_position_embeddings", "seq_length", "32768"),
    Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
];

pub(super) const DENSE_CONFIG: &[Field] = &[
    Same("intermediate_size", "ffn_hidden_size", "22016"),
    Same("num_key_value_heads", "num_query_groups", "32"),
    Field::Custom(Custom {
        keys: WINDOW_KEYS,
        read: |config, spec| read_last_layers_window(config, spec, 28),
        write: write_windowed_layers,
    }),
];

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    architecture: "Qwen2ForCausalLM",
    config: &[
        LIKE_7B,
        DECODER,
        CONFIG,
        DENSE_CONFIG,
        &[Same("head_dim", "kv_channels", "null"), Always("add_qkv_bias", "true")],
    ],
    classes: &["Qwen2", "Qwen25"],
    nemo: Some(NemoClass::new("gpt.model.qwen2", "Qwen2Model", "Qwen2Config")),
    ..PLAIN
};

pub(super) const WINDOW_KEYS: &[&str] =
    &["use_sliding_window", "sliding_window", "max_window_layers", "layer_types"];

pub(super) fn read_window(config: &Object, spec: &mut Spec) -> Result<()> {
    if flag(config, "use_sliding_window")? {
        let is_default = !config.contains_key("sliding_window");
        spec.attention.sliding_window =
            setting(config, "sliding_window")?.or(is_default.then_some(4096));
    }
    Ok(())
}

pub(super) fn write_window(spec: &Spec) -> Value {
    let window = spec.attention.sliding_window;
    json!({"use_sliding_window": window.is_some(), "sliding_window": window})
}

/// Reads a window that starts at the layer `max_window_layers`, which is `first` by default.
pub(super) fn read_last_layers_window(config: &Object, spec: &mut Spec, first: u64) -> Result<()> {
    read_window(config, spec)?;
    let first = setting(config, "max_window_layers")?.unwrap_or(first);
    read_layer_types(config, spec, |layer| layer >= first)
}

pub(super) fn write_windowed_layers(spec: &Spec) -> Value {
    let (layers, mut config) =
        (spec.attention.windowed_layers(spec.num_layers), write_window(spec));
    config["max_window_layers"] = layers.iter().position(|it| *it).unwrap_or(layers.len()).into();
    config["layer_types"] = layer_types(spec);
    config
}
