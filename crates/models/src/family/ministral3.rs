//! Ministral 3's language model, which scales its queries up at positions past its original length.

use serde_json::{Value, json};
use trainio_core::Result;

use super::Field::{self, Same};
use super::llama::PLAIN;
use super::mistral::LAYERS_ALIKE;
use super::rope::{self, ORIGINAL_LENGTH};
use super::shared::{DECODER, SILU, sizes};
use super::{Custom, Family};
use crate::block::attention::QueryScaling;
use crate::settings::{Object, setting};
use crate::spec::Spec;

const BETA: &str = "llama_4_scaling_beta";

pub(super) const CONFIG: &[Field] = &[
    SILU,
    Same("rms_norm_eps", "layernorm_epsilon", "1e-5"),
    Same("intermediate_size", "ffn_hidden_size", "14336"),
    Same("num_key_value_heads", "num_query_groups", "8"),
    Same("head_dim", "kv_channels", "128"),
    Same("sliding_window", "sliding_window", "null"),
    LAYERS_ALIKE,
    Field::Custom(Custom { keys: rope::KEYS, read: read_rope, write: write_rope }),
];
pub(super) const SIZES: &[Field] =
    sizes!(vocabulary 131072, hidden 4096, layers 34, heads 32, length 262144);

pub(super) const MINISTRAL3: Family = Family {
    name: "ministral3",
    architecture: "Ministral3ForCausalLM",
    second_vocabulary: Some("tekken.json"),
    config: &[SIZES, DECODER, CONFIG],
    // Bridge scales queries only in the model with the vision tower.
    limit_for_import: |spec| {
        let QueryScaling { length, .. } = spec.attention.query_scaling.take()?;
        (spec.seq_length > length).then(|| {
            spec.seq_length = length;
            format!(
                "the sequence length is {length}: from there on the model scales its queries \
                 (`{BETA}`), which Megatron does not"
            )
        })
    },
    ..PLAIN
};

fn read_rope(config: &Object, spec: &mut Spec) -> Result<()> {
    let published = json!({
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "mscale": 1,
        "mscale_all_dim": 1,
        ORIGINAL_LENGTH: 16384,
        BETA: 0.1,
    });
    let config = rope::or_default(config, published)?;
    spec.attention.query_scaling = query_scaling(&config)?;
    rope::read_whole(&config, spec)
}

pub(super) fn query_scaling(config: &Object) -> Result<Option<QueryScaling>> {
    let (_, parameters) = rope::parameters(config)?;
    let both = setting(&parameters, BETA)?.zip(setting(&parameters, ORIGINAL_LENGTH)?);
    Ok(both.map(|(beta, length)| QueryScaling { beta, length }))
}

/// The family is new in transformers 5, so it has only that version's form of the keys.
fn write_rope(spec: &Spec) -> Value {
    let mut parameters = rope::with_type(rope::scaling(spec));
    let scaling = spec.attention.query_scaling;
    parameters["rope_theta"] = spec.positions.rotary_base.into();
    parameters[BETA] = scaling.map_or(0.0, |it| it.beta).into();
    if parameters[ORIGINAL_LENGTH].is_null() {
        parameters[ORIGINAL_LENGTH] = scaling.map_or(spec.seq_length, |it| it.length).into();
    }
    json!({"rope_parameters": parameters})
}
