//! Megatron-Bridge's `run_config.yaml` and train state.

use serde_json::{Value, json};
use trainio_checkpoint::{Dtype, Node, Tensor};
use trainio_core::{Error, Result};

use crate::files::SmallFiles;
use crate::import::{Model, Wrapping, megatron_common};
use crate::megatron::TRACKER;
use crate::megatron::config::{self, short_name};
use crate::report::main_dtype;
use crate::spec::{Object, Stack, given, object, setting};

pub(crate) const RUN_CONFIG: &str = "run_config.yaml";
pub(crate) const LATEST_STATE: &str = "latest_train_state.pt";
const FOLDER: &str = "iter_0000000";

/// The providers that build megatron-core's plain models, by the start of their names. Earlier
/// releases have one for each size of each family.
const PROVIDERS: [&str; 9] = [
    "GPTModel",
    "GPTProvider",
    "BertModel",
    "Llama",
    "CodeLlama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen3",
];
/// Those among them that build something else.
const OTHER_PROVIDERS: [&str; 6] = ["Llama4", "Nemotron", "VL", "Next", "Omni", "Qwen35"];

pub(crate) fn wrap(model: &Model) -> Result<Wrapping> {
    let (spec, dtype) = (&model.spec, main_dtype(&model.weights));
    config::check_core_model("Megatron-Bridge", spec)?;
    let mut fields = config::write(spec, dtype, "megatron.core.activations.fast_gelu");
    fields.extend(config::write_recent(spec));
    let provider = if spec.stack == Stack::Decoder {
        fields.insert("hf_model_id".into(), model.hub_id.clone().into());
        "megatron.bridge.models.gpt_provider.GPTModelProvider"
    } else {
        fields.retain(|key, _| !["seq_length", "rotary_base"].contains(&key.as_str()));
        fields.extend(object(json!({
            "max_position_embeddings": spec.seq_length,
            "num_tokentypes": spec.num_tokentypes,
            "add_binary_head": spec.bert_binary_head,
        })));
        "megatron.bridge.models.bert.bert_provider.BertModelProvider"
    };
    config::check_written("Megatron-Bridge", &fields, spec)?;
    let mut described = object(json!({
        "_target_": provider,
        "should_pad_vocab": true,
        "pipeline_dtype": fields["params_dtype"],
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }));
    described.extend(fields);
    let mut run = json!({
        "model": described,
        "checkpoint": {
            "ckpt_format": "torch_dist",
            "save_optim": false,
            "save_rng": false,
            "fully_parallel_save": false,
        },
    });
    if model.assets.has_tokenizer {
        // Bridge takes no path relative to the checkpoint, and any other would not survive a move.
        run["tokenizer"] = json!({
            "_target_": "megatron.bridge.training.tokenizers.config.TokenizerConfig",
            "tokenizer_type": "HuggingFaceTokenizer",
            "tokenizer_model": model.hub_id,
        });
    }

    let mut files = SmallFiles::default();
    files.add(TRACKER, "0");
    files.add_yaml(&format!("{FOLDER}/{RUN_CONFIG}"), &run)?;
    files.add_folder(&format!("{FOLDER}/tokenizer"), &model.assets.files);
    let state = fresh_train_state()?;
    let states =
        vec![(format!("{FOLDER}/train_state.pt"), state.clone()), (LATEST_STATE.into(), state)];
    Ok(Wrapping { folder: FOLDER, key_prefix: "", common: megatron_common([]), files, states })
}

fn fresh_train_state() -> Result<Node> {
    let fields = [
        ("step", "int64"),
        ("consumed_train_samples", "int64"),
        ("skipped_train_samples", "int64"),
        ("consumed_valid_samples", "int64"),
        ("floating_point_operations_so_far", "float64"),
        ("do_train", "bool"),
        ("do_valid", "bool"),
        ("do_test", "bool"),
    ];
    let zero = |(name, dtype): (&'static str, &str)| {
        Ok((name, Node::Tensor(Tensor::zeros(dtype.parse::<Dtype>()?, &[])?)))
    };
    Ok(Node::dict(fields.into_iter().map(zero).collect::<Result<Vec<_>>>()?))
}

/// The model's fields in a run config, if it describes one.
pub(crate) fn model_config(run: &Object) -> Result<Option<Object>> {
    let Some(mut model) = setting::<Object>(run, "model")? else { return Ok(None) };
    if given(run, "peft").is_some() {
        return Err(Error::unsupported("it is a Bridge adapter checkpoint (`peft` is set)")
            .with_hint("merge it with Bridge first; NeMo's adapters are read directly"));
    }
    let class = short_name(given(&model, "_target_").and_then(Value::as_str).unwrap_or("GPTModel"));
    if !PROVIDERS.iter().any(|it| class.starts_with(it))
        || OTHER_PROVIDERS.iter().any(|it| class.contains(it))
    {
        return Err(crate::family::unknown_architecture(class));
    }
    // A builder's config keeps the transformer's fields one level down.
    let mut fields = setting::<Object>(&model, "transformer")?.unwrap_or_default();
    model.retain(|key, value| !(value.is_null() && fields.contains_key(key)));
    fields.extend(model);
    Ok(Some(fields))
}

/// The Hub model or folder that a run's tokenizer came from.
pub(crate) fn tokenizer_name(run: &Object) -> Option<String> {
    let run = Value::from(run.clone());
    let places = [
        "/tokenizer/tokenizer_model",
        "/model/extra_checkpoint_metadata/hf_model_id",
        "/model/hf_model_id",
    ];
    places.iter().find_map(|place| run.pointer(place)?.as_str()).map(Into::into)
}
