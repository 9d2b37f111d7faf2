//! The multi-token prediction (MTP) head, whose layers each predict one token further ahead.
//!
//! transformers does not run the head, but Megatron trains it and serving engines draft with it.

use crate::block;
use crate::family::Family;
use crate::rule::{Level, Numbering, Rules};
use crate::spec::Spec;

/// The start of the head's keys in Megatron.
pub(crate) const KEYS: &str = "mtp.layers.";

/// The Hugging Face names of one layer of the head.
pub(crate) struct Names {
    pub embedding_norm: String,
    pub hidden_norm: String,
    /// The projection that joins the outputs of those two norms.
    pub projection: String,
    pub final_norm: String,
    /// The start of each block's names, such as `mtp.layers.0.`.
    pub blocks: Vec<String>,
    /// The copies of the embedding and of the output layer that the layer may have. Megatron shares
    /// both with the language tower.
    pub copies: Option<[String; 2]>,
}

impl Names {
    /// Whether a tensor, or a scale of one, belongs to this layer.
    pub(crate) fn has(&self, name: &str) -> bool {
        let modules = [&self.embedding_norm, &self.hidden_norm, &self.projection, &self.final_norm];
        let is_in =
            |module: &String| name.strip_prefix(module).is_some_and(|it| it.starts_with('.'));
        modules.into_iter().any(is_in) || self.blocks.iter().any(|start| name.starts_with(start))
    }
}

/// The names of the layers that the head has in a folder for which `has_tensor` answers.
pub(crate) fn layers_in(
    family: &Family,
    spec: &Spec,
    has_tensor: impl Fn(&str) -> bool,
) -> Vec<Names> {
    let all = (0..).map_while(|index| (family.mtp)(spec, index));
    all.take_while(|names| has_tensor(&format!("{}.weight", names.projection))).collect()
}

pub(super) fn add(rules: &mut Rules<'_>, family: &Family) {
    let (spec, hidden) = (rules.spec, rules.spec.hidden_size);
    let is_hybrid = rules.conventions.numbering == Numbering::Blocks;
    for index in 0..spec.mtp_num_layers {
        let Some(names) = (family.mtp)(spec, index) else { return };
        let level = Level { name: KEYS, index, count: spec.mtp_num_layers, is_stacked: false };
        let mut layer = rules.within(level, "");
        layer.norm(&names.embedding_norm, &["enorm."], hidden);
        layer.norm(&names.hidden_norm, &["hnorm."], hidden);
        layer.linear(&[(&names.projection, hidden)], "eh_proj.", 2 * hidden, false);
        layer.norm(&names.final_norm, &["final_layernorm."], hidden);
        let count = names.blocks.len() as u64;
        for ((index, block), module) in (0..).zip(block::all(&spec.mtp_blocks)).zip(names.blocks) {
            if is_hybrid {
                let name = "mtp_model_layer.layers.";
                (block.rules)(
                    &mut layer.within(Level { name, index, count, is_stacked: false }, &module),
                );
            } else {
                (layer.place.inner, layer.module) = ("transformer_layer.", module);
                (block.rules)(&mut layer);
            }
        }
    }
}
