//! NeMo 2's `context` folder, which describes the model beside its weights.

pub(crate) mod adapter;
mod graph;

use serde_json::{Value, json};
use trainio_checkpoint::{Node, Tensor};
use trainio_core::{Error, Result};
use trainio_store::Location;

use crate::family::{FAMILIES, unknown_architecture};
use crate::files::{SmallFiles, if_exists, read_object};
use crate::megatron::config;
use crate::megatron::python_names::{short_name, target};
use crate::model::{FrameworkFiles, Model};
use crate::parts::head_bias;
use crate::report::{Remarks, main_dtype};
use crate::spec::{Object, RopeScaling, Stack, object};

const PACKAGE: &str = "nemo.collections.llm";
const TOKENIZER_FOLDER: &str = "nemo_tokenizer";
const TOKENIZER: &str =
    "nemo.collections.common.tokenizers.huggingface.auto_tokenizer.AutoTokenizer";

pub(crate) fn framework_files(model: &mut Model, remarks: &mut Remarks) -> Result<FrameworkFiles> {
    let Model { family, spec, weights, assets, .. } = model;
    if spec.moe_layers.is_some() {
        return Err(Error::unsupported(
            "NeMo builds all layers alike, and this model has dense ones among the sparse",
        )
        .with_hint("import it with `--to bridge` or `--to megatron`"));
    }
    let ([module, model_class, mut config_class], dtype) = (family.nemo, main_dtype(weights));
    let mut fields = config::write(spec, dtype, "nemo.collections.llm.fn.activation.openai_gelu");
    fields["vocab_size"] = spec.padded_vocab_size().into();
    match spec.rope_scaling {
        Some(RopeScaling::Llama3 {
            factor,
            low_freq_factor,
            high_freq_factor,
            original_max_position_embeddings,
        }) if config_class == "LlamaConfig" => {
            config_class = "Llama31Config";
            fields.extend(object(json!({
                "scale_factor": factor,
                "low_freq_factor": low_freq_factor,
                "high_freq_factor": high_freq_factor,
                "old_context_len": original_max_position_embeddings,
            })));
        }
        _ => {}
    }
    if config_class.starts_with("Mixtral") || config_class.starts_with("Qwen3") {
        fields.insert("max_position_embeddings".into(), spec.seq_length.into());
    }
    if spec.stack != Stack::Decoder {
        // NeMo's BERT takes its vocabulary from the tokenizer alone.
        fields.shift_remove("vocab_size");
        let size = assets.tokenizer(remarks).map_or(0, |tokenizer| tokenizer.vocab_size().into());
        if u64::next_multiple_of(size, spec.vocab_multiple()) < spec.vocab_size {
            return Err(Error::unsupported(format!(
                "NeMo sizes BERT's embedding by the tokenizer, whose {size} tokens would cut its {} rows",
                spec.vocab_size
            ))
            .with_hint("pass the model's own tokenizer with `--tokenizer`"));
        }
        fields.extend(object(json!({
            "bert_type": if spec.stack == Stack::PostNormEncoder { "huggingface" } else { "megatron" },
            "num_tokentypes": spec.num_tokentypes,
            "add_pooler": spec.add_pooler,
            "add_lm_head": spec.add_lm_head,
            "bert_binary_head": spec.bert_binary_head,
        })));
        match spec.add_lm_head {
            true => remarks
                .note("NeMo's BERT loads the prediction bias, and does not add it to its logits"),
            // NeMo expects this bias even if the model has no prediction head.
            false => weights.push((head_bias(spec), Tensor::zeros(dtype, &[spec.vocab_size])?)),
        }
    }
    config::check_written(&format!("NeMo's `{config_class}`"), &fields, spec)?;

    let mut config = object(json!({"_target_": format!("{PACKAGE}.{module}.{config_class}")}));
    config.extend(fields);
    let tokenizer = json!({"_target_": TOKENIZER, "pretrained_model_name": TOKENIZER_FOLDER});
    let described = json!({
        "_target_": format!("{PACKAGE}.{module}.{model_class}"),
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

    /// The family whose config class this is.
    pub(crate) fn family_name(&self) -> Option<&'static str> {
        let class = self.config.get("_target_")?.as_str()?;
        let mut families = FAMILIES.into_iter().filter(|it| class.contains(it.nemo[0]));
        families.next().map(|family| family.name)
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
    let module =
        class.strip_prefix(PACKAGE).and_then(|it| it.rsplit_once('.')).unwrap_or_default().0;
    let is_known = FAMILIES.iter().any(|family| module.strip_prefix('.') == Some(family.nemo[0]));
    match is_known && !["Llama4", "MLPerf"].iter().any(|it| class.contains(it)) {
        true => Ok(()),
        false => Err(unknown_architecture(short_name(class))),
    }
}
