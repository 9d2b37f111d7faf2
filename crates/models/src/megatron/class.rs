//! The classes by which Bridge describes a model. Some change the model in code, in ways that no
//! field of the config shows.

use serde_json::{Value, json};
use trainio_core::Result;

use crate::rule::Numbering;
use crate::settings::{Object, object};
use crate::spec::Spec;

/// A provider, or a config with a builder.
pub(crate) struct ModelClass {
    /// Its dotted name after `megatron.bridge.models.`.
    pub name: &'static str,
    /// For a config, the names of its builder and of its `transformer`'s class, in the same form.
    pub builder: Option<[&'static str; 2]>,
    /// A config's own fields, other than those that all configs have.
    pub own_fields: &'static [&'static str],
    pub numbering: Numbering,
    /// The functions of Bridge that build its layers, by their last names. A saved config that
    /// names one of these is read as this class.
    pub functions: &'static [&'static str],
    /// A buffer that its layers may have, and that has no effect as long as it holds a 1.
    pub unit_buffer: Option<&'static str>,
    /// Turns megatron-core's fields into the class's own.
    pub write: fn(&Spec, &mut Object) -> Result<()>,
    /// A note, if a recipe that builds the class by itself would get another model than the import's.
    pub advice: fn(&Spec) -> Option<String>,
    /// Turns the class's fields into megatron-core's, and returns the fields of the [`Spec`] that
    /// its code decides.
    pub read: fn(&mut Object) -> Result<Value>,
}

/// The fields that a config has itself. Its `transformer` has the others.
const OWN_FIELDS: [&str; 15] = [
    "extra_checkpoint_metadata",
    "hybrid_layer_pattern",
    "hybrid_stack_spec",
    "make_vocab_size_divisible_by",
    "position_embedding_type",
    "rope_scaling",
    "rope_scaling_factor",
    "rotary_base",
    "rotary_percent",
    "seq_len_interpolation_factor",
    "seq_length",
    "share_embeddings_and_output_weights",
    "should_pad_vocab",
    "transformer_layer_spec",
    "vocab_size",
];
pub(crate) const TRANSFORMER_CONFIG: &str = "transformer_config.TransformerConfig";

/// The full name of a class or function in Bridge's package of models.
pub(crate) fn in_bridge(name: &str) -> String {
    format!("megatron.bridge.models.{name}")
}

impl ModelClass {
    pub(crate) const GPT_PROVIDER: Self = Self {
        name: "gpt_provider.GPTModelProvider",
        builder: None,
        own_fields: &[],
        numbering: Numbering::Layers,
        functions: &[],
        unit_buffer: None,
        write: |_, _| Ok(()),
        advice: |_| None,
        read: |_| Ok(Value::Null),
    };

    /// Unlike the provider, its builder chooses each layer's blocks by the config.
    pub(crate) const GPT_CONFIG: Self = Self {
        name: "gpt.model_config.BridgeGPTModelConfig",
        builder: Some(["gpt.gpt_builder.GPTModelBuilder", TRANSFORMER_CONFIG]),
        ..Self::GPT_PROVIDER
    };

    pub(crate) const HYBRID_CONFIG: Self = Self {
        name: "hybrid.model_config.BridgeHybridModelConfig",
        builder: Some(["hybrid.BridgeHybridModelBuilder", TRANSFORMER_CONFIG]),
        numbering: Numbering::Blocks,
        ..Self::GPT_PROVIDER
    };

    /// The `model` section of a run's config, with these fields.
    pub(crate) fn describe(&self, fields: Object) -> Object {
        let mut section = object(json!({"_target_": in_bridge(self.name)}));
        let Some([builder, transformer_class]) = self.builder else {
            section.extend(fields);
            return section;
        };
        let mut transformer = object(json!({"_target_": in_bridge(transformer_class)}));
        section.insert("_builder_".into(), in_bridge(builder).into());
        for (key, value) in fields {
            let is_own = OWN_FIELDS.iter().chain(self.own_fields).any(|it| *it == key);
            (if is_own { &mut section } else { &mut transformer }).insert(key, value);
        }
        section.insert("transformer".into(), transformer.into());
        section
    }
}
