//! The counters and settings in the state of a training run. In bfloat16 a step counter stops
//! counting at 256, and in float16 a loss scale of 65,536 is infinite.

use std::collections::HashSet;

use super::module_and_leaf;
use crate::Tensor;

/// Words that mark a one-element tensor as a counter or a setting, in any module.
const WORDS: [&str; 20] = [
    "step",
    "steps",
    "iter",
    "iters",
    "iteration",
    "iterations",
    "epoch",
    "epochs",
    "updates",
    "count",
    "counter",
    "averaged",
    "tracked",
    "seen",
    "consumed",
    "lr",
    "lrs",
    "decay",
    "loss",
    "best",
];
/// Names that must match in full, because a model's tensors could contain their single words.
const NAMES: [&str; 4] = ["learning_rate", "cur_scale", "growth_tracker", "_growth_tracker"];
/// Substrings of the keys under which trainers store their state other than the model.
const TRAINER_STATE_KEYS: [&str; 7] =
    ["optim", "sched", "scaler", "callbacks", "loops", "rng", "metrics"];
/// Optimizer state with one value per element of a parameter. Torch casts it with the parameter.
const MOMENTS: [&str; 4] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"];

/// For each tensor, whether it is a counter or a setting.
pub(super) fn find(tensors: &[(String, Tensor)]) -> Vec<bool> {
    let is_single = |tensor: &Tensor| tensor.region().volume() == 1;
    // An optimizer's state may be under any key, but it has a `step` beside its other scalars, such
    // as NAdam's `mu_product`.
    let steps = tensors.iter().filter(|(_, tensor)| is_single(tensor));
    let with_step: HashSet<_> = steps.filter_map(|(name, _)| name.strip_suffix(".step")).collect();
    let is_found = |(name, tensor): &(String, Tensor)| {
        let (module, leaf) = module_and_leaf(name);
        let has_part = |part| name.split('.').any(|it| it == part);
        let is_held = TRAINER_STATE_KEYS.iter().any(|it| module.to_lowercase().contains(it));
        // The learning rates of a scheduler are a list, so the last part of their names is a
        // number.
        let own_name = name.rsplit('.').find(|it| it.parse::<u64>().is_err()).unwrap_or(leaf);
        // A gradient scaler that was saved by itself has `scale` at the top.
        let is_known = name == "scale"
            || NAMES.contains(&own_name)
            || own_name.split('_').any(|word| WORDS.contains(&word));
        let is_state = (is_held || with_step.contains(module)) && !MOMENTS.contains(&leaf);
        is_single(tensor) && (is_known || is_state)
            || has_part("param_groups")
            || is_held && has_part("step")
    };
    tensors.iter().map(is_found).collect()
}
