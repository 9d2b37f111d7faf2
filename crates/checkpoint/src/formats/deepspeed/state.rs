//! What one file of a DeepSpeed save says about the weights.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use trainio_core::{Error, Result};

use super::files::{EXPERTS, PIPELINE, TENSOR_PARALLEL, refuse};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::formats::ranks::read_padding;
use crate::formats::weights_file::open_weights;
use crate::tree::Named;
use crate::{Node, Tensor};

pub(super) type Shapes = Named<Vec<u64>>;

/// A `model_states.pt`.
pub(super) struct ModelState {
    pub file: Arc<str>,
    /// The model's state dict. In stage 3 its parameters are empty.
    pub module: Named<Node>,
    /// The parameters of each optimizer group, in the order of its flat vector.
    pub groups: Vec<Shapes>,
    pub buffers: HashSet<String>,
    /// For each further name of a tied parameter, its first name.
    pub aliases: HashMap<String, String>,
    pub frozen_shapes: Shapes,
    /// This rank's part of each frozen parameter.
    pub frozen: HashMap<String, Tensor>,
    /// Whether the save lists its frozen parameters, which stage 1 never does.
    pub lists_frozen: bool,
    /// A hash of the names and shapes, which all ranks of a save share.
    pub layout: u64,
    pub step: Option<u64>,
    pub num_ranks: u64,
}

impl ModelState {
    pub(super) fn read(folder: &Folder, file: &Blob) -> Result<Self> {
        let root = open_weights(file)?.root;
        let degrees = root.get("checkpoint_parallel_dimensions");
        let degree = |name| degrees.and_then(|it| count(it.get(name)));
        let entries = |key| root.get(key).map(Node::children).unwrap_or_default();
        if !entries("ds_autoep_layers").is_empty() {
            return Err(refuse(folder, EXPERTS));
        } else if degree("pp_degree") > Some(1) || matches!(root.get("module"), Some(Node::None)) {
            return Err(refuse(folder, PIPELINE));
        } else if degree("tp_degree").or(count(root.get("mp_world_size"))) > Some(1) {
            return Err(refuse(folder, TENSOR_PARALLEL));
        }
        let Some(module @ Node::Dict(_)) = root.get("module") else {
            return Err(lacks(file, "module"));
        };
        let shapes = |key, node: &Node| -> Result<Shapes> {
            let shape = |(name, size)| Some((name, shape(size)?));
            let all = node.children().into_iter().map(shape).collect::<Option<_>>();
            all.ok_or_else(|| lacks(file, key))
        };
        let groups = match root.get("param_shapes") {
            Some(only @ Node::Dict(_)) => vec![only],
            _ => entries("param_shapes").into_iter().map(|it| it.1).collect(),
        };
        let groups = groups.into_iter().map(|group| shapes("param_shapes", group));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let frozen_shapes = root.get("frozen_param_shapes").unwrap_or(&Node::None);
        let lists_frozen = matches!(frozen_shapes, Node::Dict(_));
        let frozen_shapes = shapes("frozen_param_shapes", frozen_shapes)?;
        let mut layout = DefaultHasher::new();
        (&groups, &frozen_shapes).hash(&mut layout);
        let fragments = entries("frozen_param_fragments").into_iter();
        Ok(Self {
            file: file.name.clone(),
            module: module.children().into_iter().map(|(name, it)| (name, it.clone())).collect(),
            groups,
            buffers: entries("buffer_names").iter().map(|it| it.1.as_key()).collect(),
            aliases: entries("shared_params").into_iter().map(|it| (it.0, it.1.as_key())).collect(),
            frozen_shapes,
            frozen: fragments.filter_map(|(name, it)| Some((name, tensor(it)?))).collect(),
            lists_frozen,
            layout: layout.finish(),
            step: count(root.get("global_steps")),
            num_ranks: count(root.get("dp_world_size")).unwrap_or(1),
        })
    }

    /// Drops what is the same on all ranks, so that hundreds of them take little memory.
    pub(super) fn without_common_parts(self) -> Self {
        let (module, groups, buffers, aliases, frozen_shapes) = Default::default();
        Self { module, groups, buffers, aliases, frozen_shapes, ..self }
    }
}

/// An `optim_states.pt`.
pub(super) struct OptimizerState {
    pub file: Arc<str>,
    pub is_stage_3: bool,
    /// This rank's partition of the master weights: a vector for each group.
    pub partitions: Vec<Tensor>,
    /// For each group, the number of elements that follow each parameter to align the next.
    pub paddings: Vec<Vec<u64>>,
    pub num_ranks: u64,
    /// The number of updates, if the optimizer counts them.
    pub step: Option<u64>,
}

impl OptimizerState {
    pub(super) fn read(folder: &Folder, file: &Blob) -> Result<Self> {
        const KEYS: [&str; 2] = ["single_partition_of_fp32_groups", "fp32_flat_groups"];
        let root = open_weights(file)?.root;
        let state = root.get("optimizer_state_dict");
        let state = state.ok_or_else(|| lacks(file, "optimizer_state_dict"))?;
        let counts = match state.get("partition_count") {
            Some(list @ Node::List(_)) => counts(list),
            one => count(one).map(|it| vec![it]),
        };
        let Some([num_ranks, others @ ..]) = counts.as_deref() else {
            return Err(lacks(file, "partition_count"));
        };
        let has_expert_groups = state.get("ds_zero_partition_groups").is_some();
        if has_expert_groups || others.iter().any(|it| it != num_ranks) {
            return Err(refuse(folder, EXPERTS));
        }
        let is_stage_3 = state.get(KEYS[1]).is_some();
        let key = KEYS[usize::from(is_stage_3)];
        let Some(Node::List(vectors)) = state.get(key) else { return Err(lacks(file, key)) };
        let vector = |node| tensor(node).filter(|it| it.shape().len() == 1);
        let partitions = vectors.iter().map(vector).collect::<Option<Vec<_>>>();
        let partitions = partitions.ok_or_else(|| lacks(file, key))?;
        partitions.iter().try_for_each(read_padding)?;
        let paddings = state.get("param_alignment_paddings").map(Node::children);
        let paddings =
            paddings.iter().flatten().map(|it| self::counts(it.1)).collect::<Option<_>>();
        Ok(Self {
            file: file.name.clone(),
            is_stage_3,
            partitions,
            paddings: paddings.ok_or_else(|| lacks(file, "param_alignment_paddings"))?,
            num_ranks: *num_ranks,
            step: num_updates(state)?,
        })
    }
}

/// Torch's optimizers count updates for each parameter, and Apex's for each group.
fn num_updates(state: &Node) -> Result<Option<u64>> {
    let inner = state.get("base_optimizer_state").or(state.get("optimizer_state_dict"));
    let in_first = |key| inner?.get(key)?.children().first()?.1.get("step");
    match in_first("state").or(in_first("param_groups")).or(state.get("base_optimizer_state_step"))
    {
        Some(Node::Tensor(step)) if step.region().volume() == 1 => {
            Ok(Some(step.values()?[0] as u64))
        }
        other => Ok(count(other)),
    }
}

fn lacks(file: &Blob, key: &str) -> Error {
    Error::unsupported(format!("`{}` has no `{key}` in the form that DeepSpeed writes", file.name))
        .with_hint("convert it with the `zero_to_fp32.py` that was saved beside it")
}

fn tensor(node: &Node) -> Option<Tensor> {
    if let Node::Tensor(tensor) = node { Some(tensor.clone()) } else { None }
}

fn count(node: Option<&Node>) -> Option<u64> {
    if let Node::Int(number) = node? { u64::try_from(*number).ok() } else { None }
}

fn counts(node: &Node) -> Option<Vec<u64>> {
    let (Node::List(items) | Node::Tuple(items)) = node else { return None };
    items.iter().map(|item| count(Some(item))).collect()
}

/// The lengths in a `torch.Size` or a tuple.
fn shape(node: &Node) -> Option<Vec<u64>> {
    match node {
        Node::Record(_, arguments) => counts(arguments.children().first()?.1),
        _ => counts(node),
    }
}
