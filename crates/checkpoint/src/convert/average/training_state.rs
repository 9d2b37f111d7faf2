//! Takes the state of a training run, such as an optimizer's moments, out of a tree.

use std::collections::BTreeSet;

use crate::Node;
use crate::tree::{join, split_leaves};

/// How the keys start under which trainers keep an optimizer, at any depth.
const OPTIMIZERS: [&str; 3] = ["optimizer", "optim_", "chained_"];
/// The keys of other state. A model's module could have such a name, so they count only at the top.
const AT_THE_TOP: [&str; 14] = [
    "callbacks",
    "dataloader",
    "grad_scaler",
    "loader",
    "loops",
    "lr_scheduler",
    "lr_schedulers",
    "opt_param_scheduler",
    "random_states",
    "rerun_state_machine",
    "rerun_state_machine_state",
    "rng",
    "rng_state",
    "train_state",
];
/// These name a model's modules too, such as the scaler of its inputs or the noise scheduler of a
/// diffusion model. They are training state only if they hold no float tensor.
const AMBIGUOUS: [&str; 2] = ["scaler", "scheduler"];

/// The start of a dotted name that marks it as training state, if any.
pub(super) fn prefix_of(name: &str) -> Option<&str> {
    let mut end = 0;
    name.split(['.', '/']).enumerate().find_map(|(depth, part)| {
        end += part.len() + usize::from(depth > 0);
        let is_optimizer = part == "optim" || OPTIMIZERS.iter().any(|it| part.starts_with(it));
        let is_other = AT_THE_TOP.contains(&part) || part.starts_with("trainio_rank_");
        (is_optimizer || depth == 0 && is_other).then(|| &name[..end])
    })
}

/// Removes the training state below `node`, whose name is `path`, and adds its names to `removed`.
pub(super) fn remove(node: &mut Node, path: &str, removed: &mut BTreeSet<String>) {
    let Node::Dict(dict) = node else { return };
    dict.entries.retain_mut(|(key, value)| {
        let name = join(path, &key.as_key());
        let is_state = is_optimizer(value) || AMBIGUOUS.contains(&&*name) && !has_floats(value);
        let prefix = prefix_of(&name).or(is_state.then_some(&name));
        match prefix {
            Some(prefix) => _ = removed.insert(prefix.into()),
            None if value.has_tensors() => remove(value, &name, removed),
            None => {}
        }
        prefix.is_none()
    });
}

fn has_floats(node: &Node) -> bool {
    split_leaves(node).0.iter().any(|(_, tensor)| tensor.dtype().is_wide_float())
}

/// Whether this is the state dict of one of torch's optimizers, or a list of them.
fn is_optimizer(node: &Node) -> bool {
    match node {
        Node::List(items) | Node::Tuple(items) => items.first().is_some_and(is_optimizer),
        _ => node.get("param_groups").is_some() && node.get("state").is_some(),
    }
}
