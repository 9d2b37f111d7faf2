//! What Megatron, NeMo and Bridge have in common: megatron-core's config and its tensors.

pub(crate) mod args;
pub(crate) mod class;
pub(crate) mod config;
pub(crate) mod flags;
pub(crate) mod layer_spec;
mod legacy;
pub(crate) mod namespace;
pub(crate) mod python_names;
pub(crate) mod reader;
pub(crate) mod run_config;
pub(crate) mod stored;
pub(crate) mod torch_dist;

/// The file in a run's folder that names its latest step.
pub(crate) const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// The train state of a run's latest step. Loaders prefer it to the tracker file.
pub(crate) const LATEST_STATE: &str = "latest_train_state.pt";
/// The folder of a checkpoint that has no step, and the word for it in the tracker file.
pub(crate) const RELEASE: &str = "release";
