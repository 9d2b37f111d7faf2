//! Reads Megatron's legacy format, which has one torch file for each rank, and renames its tensors
//! to the keys that `torch_dist` uses.

use std::collections::BTreeMap;

use trainio_checkpoint::{Checkpoint, Node, Tensor};
use trainio_core::{Error, Result};

use super::stored::{Stored, has_content, note_training_state, strip_wrappers};
use crate::report::Remarks;
use crate::settings::setting;

/// Maps in-memory module names, and names from before megatron-core, to `torch_dist` names. The
/// replacements are applied in order.
const RENAMES: [(&str, &str); 17] = [
    ("word_embeddings_for_head.", "output_layer."),
    ("lm_head.bias", "output_layer.bias"),
    ("lm_head.layernorm.", "lm_head.layer_norm."),
    ("lm_head.norm.", "lm_head.layer_norm."),
    (".final_norm.", ".final_layernorm."),
    (".input_norm.", ".input_layernorm."),
    (".post_attention_norm.", ".pre_mlp_layernorm."),
    (".post_attention_layernorm.", ".pre_mlp_layernorm."),
    (".input_layernorm.", ".self_attention.linear_qkv.layer_norm_"),
    (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"),
    (".attention.", ".self_attention."),
    (".query_key_value.", ".linear_qkv."),
    (".self_attention.dense.", ".self_attention.linear_proj."),
    (".dense_h_to_4h.", ".linear_fc1."),
    (".dense_4h_to_h.", ".linear_fc2."),
    (".local_experts.", ".experts."),
    ("transformer.", "encoder."),
];
const EXPERTS: &str = "mlp.experts.experts.";

/// A rank's pipeline-parallel, expert-parallel and tensor-parallel indices.
type Rank = (u64, u64, u64);

pub(super) fn read(opened: &Checkpoint, remarks: &mut Remarks) -> Result<Stored> {
    let files = opened.root.children();
    let first = files.first().map_or(&Node::None, |file| file.1);
    let mut stored = Stored::with_common(first);
    (stored.step, stored.is_legacy) = (opened.step(), true);
    match first.get("checkpoint_version") {
        Some(Node::Float(2.0..) | Node::Int(2..)) => {}
        _ => {
            return Err(Error::unsupported(
                "its `checkpoint_version` is missing or below 2.0, where attention rows have \
                 another order",
            )
            .with_hint("load and save it once with Megatron-LM"));
        }
    }
    let ranks = parse_ranks(&files, &stored)?;
    let is_bert = files.iter().any(|(_, file)| has_key(file, "lm_head."));

    // Layers are ordered by virtual stage first and pipeline rank second, so that is the key.
    let mut stages: BTreeMap<(u64, u64), Vec<(u64, Vec<_>)>> = BTreeMap::new();
    let (mut training, mut fp8) = (Vec::new(), Vec::new());
    for (&(pipeline, expert, _), file) in &ranks {
        for (key, node) in file.children() {
            let stage = key.strip_prefix("model").map(|it| if it.is_empty() { "0" } else { it });
            let Some(stage) = stage.and_then(|it| it.parse().ok()) else {
                training.extend(node.has_tensors().then_some(key));
                continue;
            };
            let mut tensors = Vec::new();
            node.check_readable()?;
            for (name, leaf) in node.leaves() {
                match leaf {
                    _ if name.contains("_extra_state") => {
                        fp8.extend(has_content(leaf).then_some(name))
                    }
                    Node::Tensor(tensor) => {
                        tensors.push((torch_dist_key(&name, is_bert), tensor.clone()))
                    }
                    _ => {}
                }
            }
            stages.entry((stage, pipeline)).or_default().push((expert, tensors));
        }
    }
    for names in [&mut training, &mut fp8] {
        names.sort();
        names.dedup();
    }
    note_training_state(remarks, training, fp8);

    let (mut shards, mut first_layer) = (BTreeMap::<String, Vec<Tensor>>::new(), 0);
    for stage in stages.into_values() {
        let mut num_layers = 0;
        for (expert_rank, tensors) in stage {
            let count = |marker| {
                let numbers = tensors.iter().filter_map(|(name, _)| number_after(name, marker));
                numbers.map(|(_, number, _)| number + 1).max().unwrap_or(0)
            };
            let first_expert = expert_rank * count(EXPERTS);
            num_layers = num_layers.max(count("layers."));
            // Tensors outside the experts are replicated across expert-parallel ranks, so only rank
            // 0's are kept.
            for (name, tensor) in
                tensors.iter().filter(|it| expert_rank == 0 || it.0.contains(EXPERTS))
            {
                let name = shift(&shift(name, "layers.", first_layer), EXPERTS, first_expert);
                shards.entry(name).or_default().push(tensor.clone());
            }
        }
        first_layer += num_layers;
    }
    for (key, shards) in shards {
        stored.add(&key, shards)?;
    }
    Ok(stored)
}

fn has_key(file: &Node, text: &str) -> bool {
    file.leaves().iter().any(|(name, _)| name.starts_with("model") && name.contains(text))
}

/// Reads `mp_rank_TP[_PP][_EP]`, and checks that no rank is missing.
fn parse_ranks<'a>(
    files: &[(String, &'a Node)],
    stored: &Stored,
) -> Result<BTreeMap<Rank, &'a Node>> {
    let numbers = |name: &str| -> Option<Vec<u64>> {
        name.strip_prefix("mp_rank_")?
            .split('_')
            .map(|it| it.parse::<u16>().ok().map(u64::from))
            .collect()
    };
    let args = stored.args.clone().unwrap_or_default();
    let size = |kind: &str| setting::<u64>(&args, &format!("{kind}_parallel_size"));
    let (tensor, experts) = (size("tensor_model")?, size("expert_model")?);
    if size("expert_tensor")?.is_some_and(|it| Some(it) != tensor)
        && has_key(files[0].1, ".experts.")
    {
        return Err(Error::unsupported(
            "`expert_tensor_parallel_size` differs from the tensor-parallel size",
        )
        .with_hint("have Megatron save it with --ckpt-format torch_dist"));
    }
    // In a name with two numbers, the second is the expert-parallel rank if every rank has the
    // embedding. Otherwise it is the pipeline rank.
    let is_unpiped = files.iter().all(|(_, file)| has_key(file, "embedding.word_embeddings."));
    let mut ranks = BTreeMap::new();
    for (name, file) in files {
        let rank = match numbers(name).as_deref() {
            Some(&[tensor]) => (0, 0, tensor),
            Some(&[tensor, expert]) if is_unpiped => (0, expert, tensor),
            Some(&[tensor, pipeline]) => (pipeline, 0, tensor),
            Some(&[tensor, pipeline, expert]) => (pipeline, expert, tensor),
            _ => return Err(Error::unsupported(format!("`{name}` is no rank of Megatron-LM"))),
        };
        ranks.insert(rank, *file);
    }
    let extent = |axis: fn(&Rank) -> u64, stated: Option<u64>| {
        ranks.keys().map(|rank| axis(rank) + 1).chain(stated).max().unwrap_or(1)
    };
    let sizes = [
        extent(|it| it.2, tensor),
        extent(|it| it.0, size("pipeline_model")?),
        extent(|it| it.1, experts),
    ];
    if sizes.iter().try_fold(1_u64, |all, size| all.checked_mul(*size)) != Some(files.len() as u64)
    {
        let [tensor, pipeline, expert] = sizes;
        return Err(Error::bad_input(format!(
            "it is an unfinished save: {} `mp_rank_*` folders are not all of TP {tensor}, PP \
             {pipeline} and EP {expert}",
            files.len()
        ))
        .with_hint("wait for the save to end, or choose an earlier one with `--step`"));
    }
    Ok(ranks)
}

fn torch_dist_key(name: &str, is_bert: bool) -> String {
    let rename = |name: String, (old, new): &(&str, &str)| name.replace(old, new);
    let mut name = RENAMES.iter().fold(strip_wrappers(name).to_owned(), rename);
    // Before megatron-core, a GPT's layers were called an encoder too.
    if !is_bert && let Some(rest) = name.strip_prefix("encoder.") {
        name = format!("decoder.{rest}");
    }
    // Grouped experts have their number last: `mlp.experts.linear_fc1.weight3`.
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
    match stem.split_once("mlp.experts.").filter(|it| it.1.starts_with("linear_fc")) {
        Some((layer, rest)) if stem.len() < name.len() => {
            format!("{layer}{EXPERTS}{}.{rest}", &name[stem.len()..])
        }
        _ => name,
    }
}

fn number_after<'a>(name: &'a str, marker: &str) -> Option<(&'a str, u64, &'a str)> {
    let (before, rest) = name.split_once(marker)?;
    let (number, after) = rest.split_once('.')?;
    Some((before, number.parse::<u32>().ok()?.into(), after))
}

/// Turns a rank-local layer or expert number into a global one, by adding `by` to the number after
/// `marker`.
fn shift(name: &str, marker: &str, by: u64) -> String {
    match number_after(name, marker) {
        Some((before, number, after)) => format!("{before}{marker}{}.{after}", number + by),
        None => name.to_owned(),
    }
}
