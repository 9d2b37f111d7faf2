//! The `run_config.yaml` that Megatron-Bridge and Megatron-LM save in each step's folder.
//!
//! The file holds the whole run's settings. Its `model` section names classes, and only those of
//! megatron-core's plain models and of the known families are read, because another may change the
//! model in code.

use serde_json::Value;
use trainio_core::{Error, Result};

use super::config::{self, Config};
use super::layer_spec;
use super::python_names::{known_name, short_name, target};
use crate::family::{FAMILIES, Family, unknown_architecture};
use crate::settings::{Object, flag, given, setting};

pub(crate) const RUN_CONFIG: &str = "run_config.yaml";
/// The key of `extra_checkpoint_metadata` under which an import records the family.
pub(crate) const FAMILY_KEY: &str = "hf_model_type";

/// The [stems](stem) of the classes that build a model from its fields alone.
const PLAIN: [&str; 4] = ["GPT", "BridgeGPT", "Bert", "TransformerConfig"];
const PLAIN_WITH_LATENT_ATTENTION: [&str; 3] = ["MLA", "BridgeGPTMLA", "MLATransformerConfig"];
const PLAIN_HYBRIDS: [&str; 3] = ["Hybrid", "BridgeHybrid", "Mamba"];

/// The sections that describe the model.
#[derive(Default)]
pub(crate) struct RunConfig {
    class: Option<String>,
    model: Option<Object>,
    has_adapter: bool,
    pub tokenizer: Option<Object>,
}

impl RunConfig {
    pub(crate) fn new(run: &Object) -> Result<Self> {
        Ok(Self {
            class: setting(run, "_target_")?,
            model: setting(run, "model")?,
            has_adapter: given(run, "peft").is_some(),
            tokenizer: run.get("tokenizer").and_then(|it| it.as_object()).cloned(),
        })
    }

    /// Whether Megatron-LM wrote it. Otherwise Bridge did.
    pub(crate) fn is_from_megatron_lm(&self) -> bool {
        let of_model = || given(self.model.as_ref()?, "_target_")?.as_str();
        self.class
            .as_deref()
            .or_else(of_model)
            .is_some_and(|it| it.starts_with("megatron.training."))
    }

    /// The model's settings under megatron-core's names, if the run describes a model.
    ///
    /// As in Megatron's `args`, `vocab_size` is the size without padding, and may be missing.
    pub(crate) fn model_config(&self) -> Result<Option<Config>> {
        let Some(mut model) = self.model.clone() else { return Ok(None) };
        if self.has_adapter {
            return Err(Error::unsupported("it is a Bridge adapter checkpoint (`peft` is set)")
                .with_hint("merge it with Bridge first; NeMo's adapters are read directly"));
        }
        // A builder's config keeps the transformer's fields one level down.
        let mut fields = setting::<Object>(&model, "transformer")?.unwrap_or_default();
        check_was_saved(&model, "transformer_layer_spec", "mtp_layer_spec")?;
        check_was_saved(&fields, "activation_func", "activation_func_fp8_input_store")?;
        // Latent attention takes its RoPE from the transformer's config, whatever the model's says.
        let is_inner = |key: &str, value: &Value| value.is_null() || key.starts_with("rotary_");
        model.retain(|key, value| !(is_inner(key, value) && fields.contains_key(key)));
        fields.extend(model);
        let family = self.families().first().copied();
        self.classes().try_for_each(|class| check_class(class, family, &fields))?;

        let of_tokenizer = |key| given(self.tokenizer.as_ref()?, key);
        let size = given(&fields, "vocab_size").cloned().unwrap_or_default();
        let is_padded = setting(&fields, "should_pad_vocab")? != Some(true)
            && (self.is_from_megatron_lm() || of_tokenizer("padded_vocab_size") == Some(&size));
        if is_padded {
            fields.insert("padded_vocab_size".into(), size);
            fields.insert("vocab_size".into(), of_tokenizer("vocab_size").cloned().into());
        }
        Ok(Some(match family {
            Some(family) => Config { fields, class: family.bridge },
            None => Config::plain(fields),
        }))
    }

    /// The model's class, its builder, and the class of its `transformer`.
    fn classes(&self) -> impl Iterator<Item = &str> {
        let names = self.model.iter().flat_map(|model| {
            let of_transformer = model.get("transformer").and_then(|it| it.get("_target_"));
            [model.get("_target_"), model.get("_builder_"), of_transformer]
        });
        names.flatten().filter_map(Value::as_str)
    }

    /// The families whose own class, or else whose own layer, the config names.
    pub(crate) fn families(&self) -> Vec<&'static Family> {
        let has_class =
            |it: &&Family| self.classes().any(|class| it.classes.contains(&stem(class)));
        let has_layer = |family: &&Family| {
            let specs = layer_spec::KEYS.iter().filter_map(|key| self.model.as_ref()?.get(*key));
            specs.filter_map(target).any(|it| family.bridge.functions.contains(&known_name(it)))
        };
        let by_class: Vec<_> = FAMILIES.into_iter().filter(has_class).collect();
        if by_class.is_empty() {
            FAMILIES.into_iter().filter(has_layer).collect()
        } else {
            by_class
        }
    }

    /// The name of the family that an import recorded.
    pub(crate) fn recorded_family(&self) -> Option<&str> {
        self.model.as_ref()?.get("extra_checkpoint_metadata")?.get(FAMILY_KEY)?.as_str()
    }

    /// The Hub model or folder that Bridge imported the model from.
    pub(crate) fn source_model(&self) -> Option<&str> {
        let model = self.model.as_ref()?;
        let in_metadata = || model.get("extra_checkpoint_metadata")?.get("hf_model_id")?.as_str();
        in_metadata().or_else(|| model.get("hf_model_id")?.as_str())
    }
}

/// The part of a class's name that says which model it is: `Llama31` for `Llama31ModelProvider8B`.
fn stem(class: &str) -> &str {
    let name = short_name(class);
    let end = ["Model", "Provider"].into_iter().filter_map(|word| name.find(word)).min();
    &name[..end.unwrap_or(name.len())]
}

fn check_class(class: &str, family: Option<&Family>, fields: &Object) -> Result<()> {
    let (name, stem) = (short_name(class), stem(class));
    if name != class && !class.starts_with("megatron.") {
        return Err(Error::unsupported(format!(
            "`{class}` is not a class of Megatron, and may change the model in code"
        ))
        .with_hint(format!("if it only sets fields, name its base class in `{RUN_CONFIG}`")));
    }
    let is_known = PLAIN.contains(&stem)
        || PLAIN_WITH_LATENT_ATTENTION.contains(&stem) && flag(fields, "multi_latent_attention")?
        || PLAIN_HYBRIDS.contains(&stem) && config::pattern(fields)?.is_some()
        || family.is_some_and(|it| it.classes.contains(&stem));
    if is_known { Ok(()) } else { Err(unknown_architecture(name)) }
}

/// Fails if Megatron could not save `key`. It omits a function that has no importable name, such as
/// a lambda, and writes every other field. So if a section has the field `neighbour` and lacks
/// `key`, the run used a custom function there.
fn check_was_saved(section: &Object, key: &str, neighbour: &str) -> Result<()> {
    if section.contains_key(key) || !section.contains_key(neighbour) {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "`{RUN_CONFIG}` has no `{key}`, which Megatron leaves out if it is a function without a name"
    ))
    .with_hint(format!("if it equals one of Megatron's own, name that one as `{key}` in the file")))
}
