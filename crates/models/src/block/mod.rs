//! The blocks that layers are made of. Each owns its fields of the [`Spec`], their form in
//! Megatron's config, and its tensor rules.
//!
//! A new block is a file with a [`Block`], a line in [`BLOCKS`], and a field of the spec.

pub(crate) mod attention;
pub(crate) mod delta_net;
pub(crate) mod experts;
pub(crate) mod latent_attention;
pub(crate) mod mamba;
pub(crate) mod mlp;

use trainio_core::Result;

use crate::rule::{Numbering, Rules};
use crate::settings::Object;
use crate::spec::Spec;

pub(crate) const BLOCKS: [&Block; 6] = [
    &attention::BLOCK,
    &latent_attention::BLOCK,
    &delta_net::BLOCK,
    &mamba::BLOCK,
    &mlp::BLOCK,
    &experts::BLOCK,
];

/// A norm and a module whose output is added to the residual stream.
pub(crate) struct Block {
    /// Its letter in Megatron's `hybrid_layer_pattern`.
    pub symbol: char,
    /// Whether it mixes tokens, like attention, as opposed to working on each alone, like an MLP.
    pub is_mixer: bool,
    /// Validates its fields and fills in derived ones. If the model has no such block, it resets
    /// them.
    pub normalize: fn(&mut Spec) -> Result<()>,
    /// Reads its fields from Megatron's config. Unless a hybrid pattern has placed the blocks, it
    /// also takes the layers that the config gives it.
    pub read: fn(&Object, &mut Spec, Numbering) -> Result<()>,
    /// Adds its fields to Megatron's config. It is called only if the model has such a block.
    pub write: fn(&Spec, Numbering, &mut Object) -> Result<()>,
    /// Those of the written fields that Megatron-LM sets by a flag of the same name.
    pub flags: &'static [&'static str],
    /// Whether its tensors are read from Megatron's legacy format too.
    pub has_legacy_format: bool,
    pub rules: fn(&mut Rules<'_>),
}

pub(crate) fn find(symbol: char) -> Option<&'static Block> {
    BLOCKS.into_iter().find(|block| block.symbol == symbol)
}

/// The blocks with these symbols.
pub(crate) fn all(symbols: &str) -> impl Iterator<Item = &'static Block> {
    symbols.chars().filter_map(find)
}
