//! NeMo 2's `context` folder, which describes the model beside its weights.

pub(crate) mod adapter;
mod graph;

use serde_json::{Value, json};
use trainio_checkpoint::{Dtype, Node, Tensor};
use trainio_core::{Error, Result};
use trainio_store::Location;

use crate::family::{FAMILIES, Family, unknown_architecture};
use crate::files::{SmallFiles, if_exists, read_object};
use crate::megatron::config::{self, Config};
use crate::megatron::python_names::{short_name, target};
use crate::model::{FrameworkFiles, Model};
use crate::report::{Remarks, main_dtype};
use crate::rule::Conventions;
use crate::settings::{Object, object};
use crate::spec::{Spec, Stack};
use crate::tower::{self, language};

const PACKAGE: &str = "nemo.collections.llm";
const TOKENIZER_FOLDER: &str = "nemo_tokenizer";
const TOKENIZER: &str =
    "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer";

/// A family's classes in NeMo.
#[derive(Clone, Copy)]
pub(crate) struct NemoClass {
    /// Their module, after `nemo.collections.llm.`.
    pub module: &'static str,
    pub model: &'static str,
    pub config: &'static str,
    /// The starts of the names of other architectures in the same module.
    pub others: &'static [&'static str],
    /// Adds the config's own fields, and returns another config class if the model needs one.
    pub write: fn(&Spec, &mut Object) -> Option<&'static str>,
}

impl NemoClass {
    pub(crate) const fn new(
        module: &'static str,
        model: &'static str,
        config: &'static str,
    ) -> Self {
        Self { module, model, config, others: &[], write: |_, _| None }
    }

    /// The same, for a config that has `max_position_embeddings` beside `seq_length`.
    pub(crate) const fn with_max_positions(self) -> Self {
        let write = |spec: &Spec, fields: &mut Object| {
            fields.insert("max_position_embeddings".into(), spec.seq_length.into());
            None
        };
        Self { write, ..self }
    }
}

/// The dotted name of the model's class, and its config. Fails if NeMo cannot hold the model.
pub(crate) fn describe(family: &Family, spec: &Spec, dtype: Dtype) -> Result<(String, Object)> {
    let class = family.nemo.as_ref().ok_or_else(|| {
        Error::unsupported(format!("a `{}` model cannot be imported for NeMo", family.name))
    })?;
    if spec.blocks != spec.blocks[..2].repeat(spec.num_layers as usize) {
        return Err(Error::unsupported(
            "NeMo builds all layers alike, and this model has dense ones among the sparse",
        ));
    }
    let tanh_gelu = "nemo.collections.llm.fn.activation.openai_gelu";
    let mut fields = config::write(spec, Conventions::default(), dtype, tanh_gelu)?;
    fields["vocab_size"] = spec.padded_vocab_size().into();
    let config_class = (class.write)(spec, &mut fields).unwrap_or(class.config);
    if spec.stack != Stack::Decoder {
        // NeMo's BERT takes its vocabulary from the tokenizer alone.
        fields.shift_remove("vocab_size");
        fields.extend(object(json!({
            "bert_type": if spec.stack == Stack::PostNormEncoder { "huggingface" } else { "megatron" },
            "num_tokentypes": spec.num_tokentypes,
            "add_pooler": spec.add_pooler,
            "add_lm_head": spec.add_lm_head,
            "bert_binary_head": spec.bert_binary_head,
        })));
    }
    Config::plain(fields.clone()).check_holds(&format!("NeMo's `{config_class}`"), spec)?;
    let dotted = |name: &str| format!("{PACKAGE}.{}.{name}", class.module);
    let mut config = object(json!({"_target_": dotted(config_class)}));
    config.extend(fields);
    Ok((dotted(class.model), config))
}

pub(crate) fn framework_files(model: &mut Model, remarks: &mut Remarks) -> Result<FrameworkFiles> {
    let Model { family, spec, weights, assets, .. } = model;
    let dtype = main_dtype(weights);
    let (model_class, config) = describe(family, spec, dtype)?;
    if spec.stack != Stack::Decoder {
        let size = assets.tokenizer(remarks).map_or(0, |tokenizer| tokenizer.vocab_size().into());
        if u64::next_multiple_of(size, spec.vocab_multiple()) < spec.vocab_size {
            return Err(Error::unsupported(format!(
                "NeMo sizes BERT's embedding by the tokenizer, whose {size} tokens would cut its {} rows",
                spec.vocab_size
            ))
            .with_hint("pass the model's own tokenizer with `--tokenizer`"));
        }
        if spec.add_lm_head {
            remarks
                .note("NeMo's BERT loads the prediction bias, and does not add it to its logits");
        } else {
            // NeMo expects this bias even if the model has no prediction head.
            for rule in tower::some_rules(family, spec, language::add_head_bias) {
                weights.push((rule, Tensor::zeros(dtype, &[spec.vocab_size])?));
            }
        }
    }

    let tokenizer = json!({"_target_": TOKENIZER, "pretrained_model_name": TOKENIZER_FOLDER});
    let described = json!({
        "_target_": model_class,
        "config": config,
        "tokenizer": assets.has_tokenizer.then_some(tokenizer),
    });
    let context = json!({"_target_": "nemo.lightning.io.pl.TrainerContext", "model": described, "trainer": null});
    let mut files = SmallFiles::default();
    files.add_json("context/io.json", graph::encode(&context));
    files.add_yaml("context/model.yaml", &described)?;
    assets.inline_named_templates();
    files.add_folder(&format!("context/{TOKENIZER_FOLDER}"), &assets.files);
    let common = Node::Dict(Default::default());
    Ok(FrameworkFiles {
        folder: "weights",
        key_prefix: "module.",
        common,
        files,
        states: Vec::new(),
        constants: Vec::new(),
    })
}

/// The model that a context describes.
pub(crate) struct Context {
    pub config: Object,
    /// Whether `config` includes its class's default values. `model.yaml` has them, and `io.json`
    /// does not.
    pub has_defaults: bool,
    /// The LoRA or DoRA that was applied.
    pub transform: Option<Object>,
    /// The tokenizer's arguments.
    pub tokenizer: Object,
}

impl Context {
    /// Reads a `context` folder. As in NeMo, values in `io.json` take precedence. `model.yaml` adds
    /// the defaults.
    pub(crate) fn read(folder: &Location) -> Result<Option<Self>> {
        let yaml = if_exists(folder.join("model.yaml"))?;
        let json = if_exists(folder.join("io.json"))?;
        let defaults = yaml.as_ref().map(read_object).transpose()?.map(Value::from);
        let decode = |file: &Location| {
            graph::decode_model(&read_object(file)?).map_err(|it| it.at(format!("`{file}`")))
        };
        let explicit = json.as_ref().map(decode).transpose()?;
        let Some(model) = explicit.as_ref().or(defaults.as_ref()) else { return Ok(None) };
        let section = |name: &str| -> Object {
            let parts = [&defaults, &explicit].into_iter().flatten();
            parts.flat_map(|model| object(model[name].clone())).collect()
        };
        let config = section("config");
        for class in [target(model), config.get("_target_").and_then(Value::as_str)] {
            check_class(class.unwrap_or_default())?;
        }
        let transform = Some(section("model_transform")).filter(|it| !it.is_empty());
        Ok(Some(Self {
            config,
            has_defaults: yaml.is_some(),
            transform,
            tokenizer: section("tokenizer"),
        }))
    }

    /// The families whose module has the config's class.
    pub(crate) fn families(&self) -> Vec<&'static Family> {
        families_of(self.config.get("_target_").and_then(Value::as_str).unwrap_or_default())
    }

    /// The tokenizer's folder within `context`, or its name on the Hub.
    pub(crate) fn tokenizer_name(&self) -> Option<&str> {
        let name = self.tokenizer.get("pretrained_model_name")?;
        name.get("attr").unwrap_or(name).as_str()
    }
}

/// Refuses a class that is not in the NeMo module of a known family, because its code may change
/// the model in ways that the config does not show.
fn check_class(class: &str) -> Result<()> {
    match families_of(class).is_empty() {
        true => Err(unknown_architecture(short_name(class))),
        false => Ok(()),
    }
}

fn families_of(class: &str) -> Vec<&'static Family> {
    let (module, name) =
        class.strip_prefix(PACKAGE).and_then(|it| it.rsplit_once('.')).unwrap_or_default();
    let has_it = |own: &NemoClass| {
        module.strip_prefix('.') == Some(own.module)
            && !own.others.iter().any(|it| name.starts_with(it))
    };
    FAMILIES.into_iter().filter(|family| family.nemo.as_ref().is_some_and(has_it)).collect()
}
