//! The `run_config.yaml` that Megatron-Bridge and Megatron-LM save in each step's folder.
//!
//! The file holds the whole run's settings. Its `model` section names a class, and only classes
//! that build megatron-core's plain models are read, because another may change the model in code.

use trainio_core::{Error, Result};

use super::python_names::short_name;
use crate::family::unknown_architecture;
use crate::spec::{Object, given, setting};

pub(crate) const RUN_CONFIG: &str = "run_config.yaml";

/// The configs and providers of plain models, by the start of their names. Earlier releases of
/// Bridge have a provider for each size of each family.
const PLAIN_MODELS: [&str; 11] = [
    "BridgeGPTModelConfig",
    "GPTModel",
    "GPTProvider",
    "BertModel",
    "Llama",
    "CodeLlama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
    "TransformerConfig",
];
/// A name that also contains one of these belongs to an unsupported architecture.
const OTHER_MODELS: [&str; 8] =
    ["Llama4", "Nemotron", "VL", "Next", "Omni", "Qwen35", "Audio", "ASR"];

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
    pub(crate) fn model_config(&self) -> Result<Option<Object>> {
        let Some(mut model) = self.model.clone() else { return Ok(None) };
        if self.has_adapter {
            return Err(Error::unsupported("it is a Bridge adapter checkpoint (`peft` is set)")
                .with_hint("merge it with Bridge first; NeMo's adapters are read directly"));
        }
        // A builder's config keeps the transformer's fields one level down.
        let mut fields = setting::<Object>(&model, "transformer")?.unwrap_or_default();
        for (section, key) in [(&model, "_target_"), (&model, "_builder_"), (&fields, "_target_")] {
            setting::<String>(section, key)?.as_deref().map(check_class).transpose()?;
        }
        check_was_saved(&model, "transformer_layer_spec", "mtp_layer_spec")?;
        check_was_saved(&fields, "activation_func", "activation_func_fp8_input_store")?;
        model.retain(|key, value| !(value.is_null() && fields.contains_key(key)));
        fields.extend(model);

        let of_tokenizer = |key| given(self.tokenizer.as_ref()?, key);
        let size = given(&fields, "vocab_size").cloned().unwrap_or_default();
        let is_padded = setting(&fields, "should_pad_vocab")? != Some(true)
            && (self.is_from_megatron_lm() || of_tokenizer("padded_vocab_size") == Some(&size));
        if is_padded {
            fields.insert("padded_vocab_size".into(), size);
            fields.insert("vocab_size".into(), of_tokenizer("vocab_size").cloned().into());
        }
        Ok(Some(fields))
    }

    /// The Hub model or folder that Bridge imported the model from.
    pub(crate) fn source_model(&self) -> Option<&str> {
        let model = self.model.as_ref()?;
        let in_metadata = || model.get("extra_checkpoint_metadata")?.get("hf_model_id")?.as_str();
        in_metadata().or_else(|| model.get("hf_model_id")?.as_str())
    }
}

fn check_class(class: &str) -> Result<()> {
    let name = short_name(class);
    if name != class && !class.starts_with("megatron.") {
        return Err(Error::unsupported(format!(
            "`{class}` is not a class of Megatron, and may change the model in code"
        ))
        .with_hint(format!("if it only sets fields, name its base class in `{RUN_CONFIG}`")));
    }
    let is_plain = PLAIN_MODELS.iter().any(|it| name.starts_with(it))
        && !OTHER_MODELS.iter().any(|it| name.contains(it));
    if is_plain { Ok(()) } else { Err(unknown_architecture(name)) }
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
