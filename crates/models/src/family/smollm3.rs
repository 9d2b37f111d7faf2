//! SmolLM3, which leaves RoPE out of some layers.

use serde_json::Value;
use trainio_core::{Error, Result};

use super::Field::{self, Always, Same};
use super::llama::PLAIN;
use super::qwen2::write_window;
use super::rope::ROPE;
use super::shared::{BIASES, DECODER, SILU, layer_types, read_layer_types, sizes};
use super::{Custom, Family};
use crate::settings::{Object, as_numbers, check_length, flag, setting};
use crate::spec::Spec;

pub(super) const SMOLLM3: Family = Family {
    name: "smollm3",
    architecture: "SmolLM3ForCausalLM",
    config: &[
        sizes!(vocabulary 128256, hidden 2048, layers 36, heads 16, length 32768),
        DECODER,
        &[
            SILU,
            Always("rotary_base", "2e6"),
            ROPE,
            Same("tie_word_embeddings", "share_embeddings_and_output_weights", "true"),
            Same("rms_norm_eps", "layernorm_epsilon", "1e-6"),
            Same("intermediate_size", "ffn_hidden_size", "11008"),
            Same("num_key_value_heads", "num_query_groups", "4"),
            Same("head_dim", "kv_channels", "null"),
            Same("sliding_window", "sliding_window", "null"),
            BIASES,
            Field::Custom(Custom {
                keys: &[
                    "no_rope_layers",
                    "no_rope_layer_interval",
                    "use_sliding_window",
                    "layer_types",
                ],
                read,
                write,
            }),
        ],
    ],
    ..PLAIN
};

/// Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
fn read(config: &Object, spec: &mut Spec) -> Result<()> {
    let period = setting(config, "no_rope_layer_interval")?.unwrap_or(4);
    let by_period =
        || (1..=spec.num_layers).map(|it| u8::from(!it.is_multiple_of(period))).collect();
    let mut has_rope: Vec<u8> = setting(config, "no_rope_layers")?.unwrap_or_else(by_period);
    has_rope.truncate(spec.num_layers as usize);
    check_length("no_rope_layers", has_rope.len(), spec.num_layers)?;
    spec.positions.rope_layers = Some(has_rope.iter().map(|it| *it != 0).collect());

    let uses_window = flag(config, "use_sliding_window")?;
    read_layer_types(config, spec, |layer| uses_window && has_rope[layer as usize] == 0)?;
    if !uses_window && spec.attention.windowed_layers(spec.num_layers).contains(&true) {
        return Err(Error::bad_input(
            "`layer_types` has `sliding_attention`, and `use_sliding_window` is false",
        )
        .with_hint("make the two agree, because transformers' kernels follow different ones"));
    }
    Ok(())
}

fn write(spec: &Spec) -> Value {
    let all = || vec![true; spec.num_layers as usize];
    let mut config = write_window(spec);
    config["no_rope_layers"] = as_numbers(spec.positions.rope_layers.clone().unwrap_or_else(all));
    config["layer_types"] = layer_types(spec);
    config
}
