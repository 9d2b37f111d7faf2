//! Model families. Each is one table, which is used for both import and export.
//!
//! A new family is a file with a [`Family`], a line in [`FAMILIES`], and a line in the tests.

mod bert;
mod deepseek_v3;
mod field;
mod gemma3;
mod gemma3_bridge;
mod gemma3_vision;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mistral3;
mod nemotron;
mod nemotron_h;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen3_vision;
mod qwen3_vl;
mod rope;
mod shared;
mod smollm3;

use serde_json::{Value, json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use self::field::{Custom, Field};
use crate::megatron::class::ModelClass;
use crate::nemo::NemoClass;
use crate::own_code;
use crate::rule::{Naming, Renames};
use crate::settings::{Object, given, require, setting};
use crate::spec::{Spec, Stack};
use crate::tower::mtp;
use crate::tower::vision::{self, Tower};

/// All families. If a checkpoint records none and several hold its model, the first is chosen.
pub(crate) const FAMILIES: [&Family; 32] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &mistral::MIXTRAL,
    &qwen3::QWEN3_MOE,
    &gpt2::GPT2,
    &bert::BERT,
    &bert::MEGATRON_BERT,
    &qwen2_moe::QWEN2_MOE,
    &qwen3_5::TEXT,
    &qwen3_next::QWEN3_NEXT,
    &qwen3_5::MOE_TEXT,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &qwen3_vl::QWEN3_VL,
    &qwen3_vl::QWEN3_VL_MOE,
    &qwen2_5_vl::QWEN2_5_VL,
    &deepseek_v3::DEEPSEEK_V3,
    // Before GLM, which with no expert layers also holds a dense model with partial rotary.
    &phi3::PHI3,
    &glm4_moe::GLM4_MOE,
    &glm4_moe::GLM4_MOE_LITE,
    &gpt_oss::GPT_OSS,
    &gemma3::GEMMA3_TEXT,
    &gemma3_vision::GEMMA3,
    &nemotron::NEMOTRON,
    &nemotron_h::NEMOTRON_H,
    &olmoe::OLMOE,
    &minimax_m2::MINIMAX_M2,
    &smollm3::SMOLLM3,
    &ministral3::MINISTRAL3,
    &mistral3::MISTRAL3,
];

pub(crate) const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

pub(crate) struct Family {
    /// transformers' `model_type`.
    pub name: &'static str,
    /// Other values of `model_type` under which the same architecture is published.
    pub other_names: &'static [&'static str],
    /// Its class in transformers. An encoder's name goes on with its task.
    pub architecture: &'static str,
    /// The modules that published models bring along and name in `auto_map`, and that compute what
    /// transformers' class does.
    pub published_code: &'static [&'static str],
    /// A further vocabulary file that its models have beside `tokenizer.json`.
    pub second_vocabulary: Option<&'static str>,
    /// The keys of its config, or of its `text_config` if it has a vision tower.
    pub config: &'static [&'static [Field]],
    /// The vision tower, and the `model_type` of the `text_config` beside it.
    pub vision: Option<(&'static Tower, &'static str)>,
    pub tensors: Naming,
    /// From the names that `save_pretrained` writes to those of `tensors`, where the two differ.
    pub spellings: Renames,
    /// Whether its published models differ in spelling, so that an export follows the original.
    pub follows_original: bool,
    /// The prefix, such as `model.`, that tensor names lack if the model was saved without a head.
    pub base_prefix: &'static str,
    /// The ends of the names of buffers that files may hold, and that the model computes itself.
    pub buffers: &'static [&'static str],
    /// Tensors that a file may hold twice, as the copy's name and the original's.
    pub copies: Renames,
    /// The names of one layer of its MTP head, if the head can have a layer with this index.
    pub mtp: fn(&Spec, u64) -> Option<mtp::Names>,
    /// Narrows a model to what Megatron computes alike, and returns a note that says how.
    pub limit_for_import: fn(&mut Spec) -> Option<String>,
    pub bridge: &'static ModelClass,
    /// Its classes in any release of Bridge, by the part of their names before `Model` or
    /// `Provider`.
    pub classes: &'static [&'static str],
    pub nemo: Option<NemoClass>,
}

impl Family {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.into_iter().find(|it| it.name == name || it.other_names.contains(&name))
    }

    /// The family of a transformers config.
    pub(crate) fn of(config: &Object) -> Result<&'static Self> {
        let model_type = given(config, "model_type").and_then(Value::as_str).unwrap_or_default();
        let family = Self::named(model_type).ok_or_else(|| unknown_architecture(model_type))?;
        let is_published = |class: &str| {
            let module = class.rsplit("--").next().and_then(|it| it.split('.').next());
            module.is_some_and(|it| family.published_code.contains(&it))
        };
        if !own_code::model_classes(config).all(|class| class.as_str().is_some_and(is_published)) {
            return Err(Error::unsupported(format!(
                "`auto_map` names the model's own code, which may differ from `{model_type}` and \
                 is never run"
            ))
            .with_hint("if transformers' own class is right, take `auto_map` out of the config"));
        } else if given(config, "transformers_weights").is_some() {
            return Err(Error::unsupported(
                "`transformers_weights` names a file of its own choice",
            )
            .with_hint("rename that file `model.safetensors`, and take the key out"));
        }
        Ok(family)
    }

    pub(crate) fn read_config(&self, config: &Object) -> Result<Spec> {
        let Some((tower, text_type)) = self.vision else { return self.read_text_config(config) };
        let text = text_config(config);
        if given(config, TEXT_CONFIG).is_some()
            && text.get("model_type") != config.get("model_type")
        {
            require(&text, "model_type", &text_type.into())?;
        }
        setting::<Object>(config, TEXT_CONFIG)?;
        Ok(Spec { vision: Some(tower.read(config)?), ..self.read_text_config(&text)? })
    }

    pub(crate) fn read_text_config(&self, config: &Object) -> Result<Spec> {
        require(config, "per_layer_config", &json!({}))?;
        field::read(self.config, config)
    }

    /// Writes the config with the keys of transformers 4, which version 5 reads too.
    pub(crate) fn write_config(&self, spec: &Spec) -> Object {
        let mut config = Object::new();
        config.insert("architectures".into(), json!([self.class_name(spec)]));
        config.insert("model_type".into(), self.name.into());
        let mut text = field::write(self.config, spec);
        match self.vision {
            None => config.extend(text),
            Some((_, text_type)) => {
                text.insert("model_type".into(), text_type.into());
                config.insert(TIED.into(), spec.share_embeddings_and_output_weights.into());
                config.insert(TEXT_CONFIG.into(), text.into());
                config.extend(spec.vision.iter().flat_map(vision::Tower::write));
            }
        }
        config
    }

    /// Fails unless the family's config can express `spec`. `holder` names the family in the error.
    pub(crate) fn check_holds(&self, holder: &str, spec: &Spec) -> Result<()> {
        spec.check_round_trip(holder, &self.reread(spec)?)
    }

    /// The model that the family's config describes once `spec` is written to it.
    pub(crate) fn reread(&self, spec: &Spec) -> Result<Spec> {
        let mut reread = self.read_config(&self.write_config(spec))?;
        // The output heads are inferred from the tensors, so the config cannot restore them.
        (reread.add_pooler, reread.add_lm_head) = (spec.add_pooler, spec.add_lm_head);
        reread.bert_binary_head = spec.bert_binary_head;
        let named =
            (0..spec.mtp_num_layers).take_while(|index| (self.mtp)(&reread, *index).is_some());
        reread.mtp_num_layers = named.count() as u64;
        Ok(reread)
    }

    /// Whether the family's config table handles this key.
    pub(crate) fn covers_key(&self, key: &str) -> bool {
        self.config.iter().copied().flatten().any(|field| field.covers(key))
    }

    /// Whether an export may write this key in place of the original's, or in another form.
    pub(crate) fn replaces_key(&self, key: &str) -> bool {
        let mut fields = self.config.iter().copied().flatten();
        fields.any(|field| field.covers(key) && !matches!(field, Field::Only(..)))
    }

    fn class_name(&self, spec: &Spec) -> String {
        let task = match (spec.stack, spec.add_lm_head, spec.bert_binary_head) {
            (Stack::Decoder, ..) => "",
            (_, true, true) => "ForPreTraining",
            (_, true, false) => "ForMaskedLM",
            (_, false, true) => "ForNextSentencePrediction",
            (_, false, false) => "Model",
        };
        format!("{}{task}", self.architecture)
    }
}

/// The settings of the language tower: `text_config` if there is one, and else the config itself.
/// The outer config decides whether embeddings are tied.
pub(crate) fn text_config(config: &Object) -> Object {
    let Some(Value::Object(text)) = config.get(TEXT_CONFIG) else { return config.clone() };
    let mut text = text.clone();
    text.extend(given(config, TIED).map(|is_tied| (TIED.into(), is_tied.clone())));
    text
}

pub(crate) fn unknown_architecture(name: &str) -> Error {
    let known = FAMILIES.map(|family| names([family.name]));
    Error::unsupported(format!("the architecture `{}` is not supported", excerpt(name)))
        .with_hint(format!("these are: {}", known.join(", ")))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::rule::Conventions;

    #[test]
    fn every_table_names_real_fields_and_reads_what_it_writes() -> Result<()> {
        for family in FAMILIES {
            let spec = family.read_config(&Object::new())?;
            for field in family.config.iter().copied().flatten() {
                if let Field::Same(_, name, _) | Field::Always(name, _) = field {
                    assert!(spec.fields().contains_key(*name), "{}: {name}", family.name);
                }
            }
            assert_eq!(family.read_config(&family.write_config(&spec))?, spec, "{}", family.name);
        }
        Ok(())
    }

    #[test]
    fn no_two_rules_of_a_family_share_a_tensor() -> Result<()> {
        for family in FAMILIES {
            let (spec, mut seen) = (family.read_config(&Object::new())?, HashSet::new());
            for rule in crate::tower::rules(family, &spec, Conventions::default()) {
                for (name, _) in rule.source_shapes() {
                    assert!(seen.insert(name.to_owned()), "{}: {name}", family.name);
                }
            }
        }
        Ok(())
    }
}
