//! Megatron's `torch_dist` steps, whose average is written as another such step for `export`.

use serde_json::{Map, Value, json};
use trainio_core::{Error, Result, Silent};
use trainio_store::Location;

use crate::blob::Blob;
use crate::convert::Job;
use crate::examine::describe;
use crate::folder::Folder;
use crate::formats::hugging_face::Companion;
use crate::formats::torch;
use crate::{Checkpoint, Dict, Format, Node, json, run};

const BACKENDS: &str = "metadata.json";
/// The files and folders of a step that `export` reads beside the weights.
const BESIDE: [&str; 3] = ["run_config.yaml", "context", "tokenizer"];
const CONFIGS: [&str; 2] = ["run_config.yaml", "context/model.yaml"];
/// The settings that change what a model computes, and need not show in its tensors' shapes. The
/// others, such as the parallel layout and the learning rate, may change in the course of a run.
const MODEL_SETTINGS: [&str; 26] = [
    "apply_layernorm_1p",
    "gated_linear_unit",
    "kv_channels",
    "layernorm_epsilon",
    "layernorm_zero_centered_gamma",
    "moe_router_group_topk",
    "moe_router_num_groups",
    "moe_router_pre_softmax",
    "moe_router_score_function",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "norm_epsilon",
    "normalization",
    "num_attention_heads",
    "num_query_groups",
    "position_embedding_type",
    "rope_scaling_factor",
    "rope_type",
    "rotary_base",
    "rotary_interleaved",
    "rotary_percent",
    "rotary_scaling_factor",
    "squared_relu",
    "swiglu",
    "use_rope_scaling",
    "window_size",
];

/// The folder that holds the tensors, if `step` is a finished `torch_dist` save.
pub(super) fn weights_in(step: &Location) -> Result<Option<Location>> {
    if !step.try_is_folder()?
        || step.parent().join(format!("{}-unfinished", step.file_name())).try_exists()?
    {
        return Ok(None);
    }
    for weights in [step.clone(), step.join("weights")] {
        let folder = Folder::Disk(weights.clone());
        if weights.try_is_folder()? && folder.try_has_file(".metadata")? && is_torch_dist(&folder)?
        {
            return Ok(Some(weights));
        }
    }
    Ok(None)
}

fn is_torch_dist(folder: &Folder) -> Result<bool> {
    // In a step of a `Run`, a file of this name is the user's own.
    Ok(!folder.try_has_file(run::MANIFEST)?
        && folder.try_has_file(BACKENDS)?
        && folder.json(BACKENDS)?["sharded_backend"] == "torch_dist")
}

/// The folders of a `torch_dist` step.
pub(super) struct Step {
    folder: Location,
    weights: Location,
}

impl Step {
    pub(super) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let refuse = |what: &str| {
            Err(Error::unsupported(format!("it is {what}"))
                .with_hint("run `trainio export` on each step, and average the exports"))
        };
        if checkpoint.format == Format::MegatronLegacy {
            return refuse("in Megatron's legacy format, whose ranks are not joined");
        }
        let backends = checkpoint.files.iter().find(|file| file.file_name() == BACKENDS);
        let Some(weights) = backends.map(Location::parent) else { return Ok(None) };
        if !is_torch_dist(&Folder::Disk(weights.clone()))? {
            return Ok(None);
        } else if weights.join("modelopt_state").try_exists()? {
            return Err(Error::unsupported("it has ModelOpt state, which an average would lose")
                .with_hint("export each step with ModelOpt, and average the exports"));
        } else if weights.join("adapter_metadata.json").try_exists()? {
            return refuse("an adapter of NeMo's");
        }
        let is_inner = weights.file_name() == "weights";
        Ok(Some(Self {
            folder: if is_inner { weights.parent() } else { weights.clone() },
            weights,
        }))
    }

    /// The model's settings, from the step's `args` and from its YAML configs.
    pub(super) fn settings(&self, root: &Node) -> Result<Map<String, Value>> {
        let mut settings = Map::new();
        for key in MODEL_SETTINGS {
            let value = root.get("args").and_then(|args| args.get(key));
            settings.extend(value.map(|it| (format!("args.{key}"), describe(it).into())));
        }
        for name in CONFIGS {
            let file = self.folder.join(name);
            let text = if file.try_exists()? { file.read_text()? } else { String::new() };
            for (key, value) in text.lines().filter_map(|line| line.trim().split_once(": ")) {
                if MODEL_SETTINGS.contains(&key) {
                    settings.entry(format!("{name}: {key}")).or_insert(value.into());
                }
            }
        }
        Ok(settings)
    }

    /// Makes the output of `job`, a distributed checkpoint, a step like this one.
    pub(super) fn imitate(&self, job: &mut Job) -> Result<()> {
        let Node::Dict(root) = &mut job.root else { return Ok(()) };
        // The key of a sharded object ends as `/shard_0_4` does.
        let is_sharded = |(key, it): &(Node, Node)| it.has_tensors() || key.as_key().contains('/');
        let (sharded, entries) = root.entries.drain(..).partition(is_sharded);
        root.entries = sharded;
        let (common, mut bytes) = (Node::Dict(Dict { entries, attributes: None }), Vec::new());
        torch::write_with_namespaces(&common, &mut bytes, &Silent)?;
        let mut backends = Folder::Disk(self.weights.clone()).json(BACKENDS)?;
        backends["common_backend"] = json!("torch");
        job.companions = vec![
            ("common.pt".into(), Blob::memory(bytes.into())),
            (BACKENDS.into(), json::to_blob(&backends)),
        ];
        BESIDE.iter().try_for_each(|name| self.gather(name, 4, &mut job.companions))
    }

    fn gather(&self, name: &str, depth: usize, files: &mut Vec<Companion>) -> Result<()> {
        let place = self.folder.join(name);
        if !place.try_is_folder()? {
            if place.try_exists()? && !place.is_stream() {
                files.push((name.into(), Blob::open_unheld(&place)?));
            }
            return Ok(());
        }
        let mut listed = if depth > 0 { place.list()? } else { Vec::new() };
        listed.retain(|file| !file.file_name().starts_with('.'));
        let below = |file: &Location| format!("{name}/{}", file.file_name());
        listed.iter().try_for_each(|file| self.gather(&below(file), depth - 1, files))
    }
}
