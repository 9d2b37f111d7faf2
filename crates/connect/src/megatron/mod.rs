//! What Megatron, NeMo and Bridge have in common: megatron-core's config and its tensors.

pub(crate) mod args;
pub(crate) mod config;
mod legacy;
pub(crate) mod stored;
pub(crate) mod torch_dist;

/// The file in a run's folder that names its latest step.
pub(crate) const TRACKER: &str = "latest_checkpointed_iteration.txt";
