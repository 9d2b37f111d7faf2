//! Writes the `run_config.yaml` and train state that Megatron-Bridge expects beside the weights.

use serde_json::json;
use trainio_checkpoint::{Dtype, Node, Tensor};
use trainio_core::Result;

use crate::Framework;
use crate::family::Family;
use crate::files::SmallFiles;
use crate::megatron::run_config::{FAMILY_KEY, RUN_CONFIG, RunConfig};
use crate::megatron::{LATEST_STATE, TRACKER, config, torch_dist};
use crate::model::{FrameworkFiles, Model};
use crate::report::{Remarks, main_dtype};
use crate::rule::{Role, Rule, Weights};
use crate::settings::{Object, object};
use crate::spec::Spec;

const FOLDER: &str = "iter_0000000";

/// The `model` section of the run's config. Fails if Bridge cannot hold the model.
pub(crate) fn describe(
    family: &Family,
    spec: &Spec,
    dtype: Dtype,
    hub_id: Option<&str>,
) -> Result<Object> {
    config::check_core_model("Megatron-Bridge", spec)?;
    let conventions = Framework::Bridge.conventions(family);
    let own = config::write(spec, conventions, dtype, "megatron.core.activations.fast_gelu")?;
    let mut fields = object(json!({
        "should_pad_vocab": true,
        "pipeline_dtype": own["params_dtype"],
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }));
    fields.extend(own);
    config::write_newer_fields(spec, &mut fields)?;
    fields.extend(object(match family.bridge.builder {
        Some(_) => {
            json!({"extra_checkpoint_metadata": {"hf_model_id": hub_id, FAMILY_KEY: family.name}})
        }
        None => json!({"hf_model_id": hub_id}),
    }));
    (family.bridge.write)(spec, &mut fields)?;
    let described = family.bridge.describe(fields);
    let written = RunConfig::new(&object(json!({"model": described})))?.model_config()?;
    written.iter().try_for_each(|it| it.check_holds("Megatron-Bridge", spec))?;
    Ok(described)
}

/// A tensor that holds a 1, under the name `buffer` in each layer of the language tower.
fn unit_buffers(weights: &Weights, buffer: &str) -> Result<Weights> {
    let one = Tensor::from_values(main_dtype(weights), &[1], &[1.0])?;
    let root = weights.first().map(|(embedding, _)| embedding.place.root);
    let rules = weights.iter().map(|(rule, _)| rule);
    let mut layers: Vec<_> =
        rules.filter(|it| Some(it.place.root) == root && it.place.levels.len() == 1).collect();
    layers.dedup_by_key(|rule| &rule.place);
    let in_layer = |beside: &Rule| Rule {
        stems: vec![buffer.into()],
        leaf: "",
        role: Role::Other,
        ..beside.clone()
    };
    Ok(layers.into_iter().map(|rule| (in_layer(rule), one.clone())).collect())
}

pub(crate) fn framework_files(model: &Model, remarks: &mut Remarks) -> Result<FrameworkFiles> {
    let Model { family, spec, weights, .. } = model;
    (family.bridge.advice)(spec).into_iter().for_each(|note| remarks.note(note));
    let described = describe(family, spec, main_dtype(weights), model.hub_id.as_deref())?;
    // The buffer is that of a layer which the config spells out.
    let has_own_layer =
        described.get("transformer_layer_spec").is_some_and(|it| it["module"].is_object());
    let buffer = family.bridge.unit_buffer.filter(|_| has_own_layer);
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
        constants: buffer.map_or(Ok(Vec::new()), |it| unit_buffers(weights, it))?,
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
