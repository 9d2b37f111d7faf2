//! Model families. Each is one table, which is used for both import and export.
//!
//! A new family is a file with a [`Family`], a line in [`FAMILIES`], and a line in the tests.

mod bert;
mod gpt2;
mod llama;
mod mistral;
mod qwen;
mod settings;

use serde_json::{Value, json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::parts::{Part, Slot, quantised};
use crate::spec::{Object, Spec, given, literal, require};

/// All families. If several can express a model, the first is chosen.
pub(crate) const FAMILIES: [&Family; 9] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &mistral::MIXTRAL,
    &qwen::QWEN3_MOE,
    &gpt2::GPT2,
    &bert::BERT,
    &bert::MEGATRON_BERT,
];

/// The Hugging Face modules that make up each part, with `{L}` for the layer and `{E}` for the
/// expert. If a fused part has only one module, such as GPT-2's `c_attn`, that module holds the
/// projections concatenated.
pub(crate) type Names = &'static [(Part, &'static [&'static str])];

pub(crate) struct Family {
    /// transformers' `model_type`.
    pub name: &'static str,
    /// The prefix of its class names in transformers, such as `Llama` in `LlamaForCausalLM`.
    pub class: &'static str,
    pub config: &'static [&'static [Field]],
    /// The tables of module names. If a part is listed twice, the first entry is used.
    pub tensors: &'static [Names],
    /// The prefix, such as `model.`, that tensor names lack if the model was saved without a head.
    pub base_prefix: &'static str,
    /// Whether linear weights have the shape `[in, out]`, as in GPT-2's `Conv1D`.
    pub is_transposed: bool,
    /// NeMo's module, model class and config class.
    pub nemo: [&'static str; 3],
}

/// A line of the config table. Values are JSON, or else a bare string.
pub(crate) enum Field {
    /// A key of transformers, its field in [`Spec`], and transformers' default.
    Same(&'static str, &'static str, &'static str),
    /// A field that has one value in the whole family.
    Always(&'static str, &'static str),
    /// A transformers key and the only value that is supported for it.
    Only(&'static str, &'static str),
    /// Keys that are read and written by functions.
    Custom(Custom),
}

pub(crate) struct Custom {
    pub keys: &'static [&'static str],
    pub read: fn(&Object, &mut Spec) -> Result<()>,
    pub write: fn(&Spec) -> Value,
}

impl Family {
    /// The family of a transformers config.
    pub(crate) fn of(config: &Object) -> Result<&'static Self> {
        let model_type = given(config, "model_type").and_then(Value::as_str).unwrap_or_default();
        let family = FAMILIES.into_iter().find(|family| family.name == model_type);
        let family = family.ok_or_else(|| unknown_architecture(model_type))?;
        let code = given(config, "auto_map").and_then(Value::as_object);
        if given(config, "quantization_config").is_some() {
            return Err(quantised("its config has a `quantization_config`"));
        } else if code.is_some_and(|it| it.keys().any(|key| key.starts_with("AutoModel"))) {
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
        require(config, "per_layer_config", &json!({}))?;
        Ok(family)
    }

    /// The family that can express `spec`, with `preferred` tried first.
    pub(crate) fn for_spec(spec: &Spec, preferred: Option<&'static Self>) -> Result<&'static Self> {
        let tried = preferred.into_iter().chain(FAMILIES).filter_map(|family| {
            let mut reread = family.read_config(&family.write_config(spec)).ok()?;
            // The output heads are inferred from the tensors, so the config cannot restore them.
            (reread.add_pooler, reread.add_lm_head) = (spec.add_pooler, spec.add_lm_head);
            reread.bert_binary_head = spec.bert_binary_head;
            Some((family, reread))
        });
        let nearest = tried.min_by_key(|(_, reread)| spec.differences(reread).len());
        let (family, reread) =
            nearest.ok_or_else(|| Error::unsupported("no known family is like this model"))?;
        spec.check_round_trip(&format!("the nearest family, `{}`,", family.name), &reread)?;
        Ok(family)
    }

    fn fields(&self) -> impl Iterator<Item = &'static Field> + use<> {
        self.config.iter().copied().flatten()
    }

    pub(crate) fn read_config(&self, config: &Object) -> Result<Spec> {
        let mut values = Vec::new();
        for field in self.fields() {
            match *field {
                Field::Same(key, name, default) => {
                    values.push((key, name, config.get(key).cloned().unwrap_or(literal(default))));
                }
                Field::Always(name, value) => values.push((name, name, literal(value))),
                Field::Only(key, value) => require(config, key, &literal(value))?,
                Field::Custom(_) => {}
            }
        }
        let mut spec = Spec::from_fields(values.iter().map(|(key, name, it)| (*key, *name, it)))?;
        for field in self.fields() {
            if let Field::Custom(custom) = field {
                (custom.read)(config, &mut spec)?;
            }
        }
        let (chosen, all) = (spec.moe_router_topk, spec.num_moe_experts);
        if all > 0 && !(1..=all).contains(&chosen) {
            return Err(Error::bad_input(format!(
                "`num_experts_per_tok` is {chosen}, and there are {all} experts"
            )));
        }
        spec.normalized()
    }

    /// Writes the config with the keys of transformers 4, which version 5 reads too.
    pub(crate) fn write_config(&self, spec: &Spec) -> Object {
        let (values, mut config) = (spec.fields(), Object::new());
        config.insert("architectures".into(), json!([self.architecture(spec)]));
        config.insert("model_type".into(), self.name.into());
        for field in self.fields() {
            match field {
                Field::Same(key, name, _) => {
                    drop(config.insert((*key).into(), values[*name].clone()))
                }
                Field::Custom(custom) => config.extend(crate::spec::object((custom.write)(spec))),
                Field::Always(..) | Field::Only(..) => {}
            }
        }
        config
    }

    /// Whether the family's config table handles this key.
    pub(crate) fn covers_key(&self, key: &str) -> bool {
        self.fields().any(|field| match field {
            Field::Same(own, ..) | Field::Only(own, _) => *own == key,
            Field::Custom(custom) => custom.keys.contains(&key),
            Field::Always(..) => false,
        })
    }

    pub(crate) fn architecture(&self, spec: &Spec) -> String {
        let task = match (spec.stack, spec.add_lm_head, spec.bert_binary_head) {
            _ if self.is_transposed => "LMHeadModel",
            (crate::spec::Stack::Decoder, ..) => "ForCausalLM",
            (_, true, true) => "ForPreTraining",
            (_, true, false) => "ForMaskedLM",
            (_, false, true) => "ForNextSentencePrediction",
            (_, false, false) => "Model",
        };
        format!("{}{task}", self.class)
    }

    /// The patterns of a part's modules.
    pub(crate) fn patterns(&self, part: Part) -> &'static [&'static str] {
        let entry = self.tensors.iter().copied().flatten().find(|entry| entry.0 == part);
        entry.map_or(&[], |entry| entry.1)
    }

    /// The names of a slot's modules.
    pub(crate) fn modules(&self, slot: &Slot) -> Vec<String> {
        let [layer, expert] = [slot.layer, slot.expert].map(|it| it.unwrap_or(0).to_string());
        let name = |pattern: &&str| pattern.replace("{L}", &layer).replace("{E}", &expert);
        self.patterns(slot.part).iter().map(name).collect()
    }
}

pub(crate) fn unknown_architecture(name: &str) -> Error {
    Error::unsupported(format!("the architecture `{}` is not supported", excerpt(name)))
        .with_hint(format!("these are: {}", names(FAMILIES.map(|family| family.name))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parts::slots;

    #[test]
    fn every_table_names_real_fields_and_every_slot_and_reads_what_it_writes() -> Result<()> {
        for family in FAMILIES {
            let spec = family.read_config(&Object::new())?;
            for field in family.fields() {
                if let Field::Same(_, name, _) | Field::Always(name, _) = field {
                    assert!(spec.fields().contains_key(*name), "{}: {name}", family.name);
                }
            }
            assert_eq!(family.read_config(&family.write_config(&spec))?, spec, "{}", family.name);
            assert!(slots(&spec).iter().all(|slot| !family.modules(slot).is_empty()));
        }
        Ok(())
    }
}
