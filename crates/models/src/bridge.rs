//! Writes the `run_config.yaml` and train state that Megatron-Bridge expects beside the weights.

use serde_json::json;
use trainio_checkpoint::{Dtype, Node, Tensor};
use trainio_core::Result;

use crate::files::SmallFiles;
use crate::megatron::run_config::RUN_CONFIG;
use crate::megatron::{LATEST_STATE, TRACKER, config, torch_dist};
use crate::model::{FrameworkFiles, Model};
use crate::report::main_dtype;
use crate::spec::{Stack, object};

const FOLDER: &str = "iter_0000000";

pub(crate) fn framework_files(model: &Model) -> Result<FrameworkFiles> {
    let (spec, dtype) = (&model.spec, main_dtype(&model.weights));
    config::check_core_model("Megatron-Bridge", spec)?;
    let mut fields = config::write(spec, dtype, "megatron.core.activations.fast_gelu");
    fields.extend(config::write_newer_fields(spec));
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
        // The tokenizer is named by its Hub id. Bridge does not accept a path relative to the
        // checkpoint, and an absolute path would break when the checkpoint is moved.
        run["tokenizer"] = json!({
            "_target_": "megatron.bridge.training.tokenizers.config.TokenizerConfig",
            "tokenizer_type": "HuggingFaceTokenizer",
            "tokenizer_model": model.tokenizer_id,
        });
    }

    let mut files = SmallFiles::default();
    files.add(TRACKER, "0");
    files.add_yaml(&format!("{FOLDER}/{RUN_CONFIG}"), &run)?;
    files.add_folder(&format!("{FOLDER}/tokenizer"), &model.assets.files);
    let state = fresh_train_state()?;
    let states =
        vec![(format!("{FOLDER}/train_state.pt"), state.clone()), (LATEST_STATE.into(), state)];
    Ok(FrameworkFiles {
        folder: FOLDER,
        key_prefix: "",
        common: torch_dist::common_state([]),
        files,
        states,
    })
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
