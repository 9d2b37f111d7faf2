//! A model in the middle of an import, and the files that the target framework adds to it.

use trainio_checkpoint::Node;

use crate::assets::Assets;
use crate::family::Family;
use crate::files::SmallFiles;
use crate::rule::Weights;
use crate::spec::Spec;

/// A model whose weights are in Megatron's layout, ready to be written for any framework.
pub(crate) struct Model {
    pub family: &'static Family,
    pub spec: Spec,
    pub weights: Weights,
    pub assets: Assets,
    pub hub_id: Option<String>,
    /// The Hub model that the tokenizer comes from, or `None` if `--tokenizer` replaced it.
    pub tokenizer_id: Option<String>,
}

/// The framework-specific parts of a checkpoint: everything except the model's tensors.
pub(crate) struct FrameworkFiles {
    /// The `torch_dist` folder within the result.
    pub folder: &'static str,
    /// The prefix of every tensor's key.
    pub key_prefix: &'static str,
    pub common: Node,
    pub files: SmallFiles,
    /// Small files to write in torch's format, such as Bridge's train state.
    pub states: Vec<(String, Node)>,
    /// Tensors that the framework's modules expect, and that are no part of the model.
    pub constants: Weights,
}
