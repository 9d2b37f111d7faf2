//! A model is towers of layers of blocks: the language tower, its MTP head, and a vision tower.

pub(crate) mod language;
pub(crate) mod mtp;
pub(crate) mod vision;

use crate::block::{self, delta_net, experts, mlp};
use crate::family::Family;
use crate::rule::{Conventions, Level, Numbering, Rule, Rules};
use crate::spec::Spec;

/// The rules for all tensors of a model. The first is the embedding's.
pub(crate) fn rules(family: &Family, spec: &Spec, conventions: Conventions) -> Vec<Rule> {
    let mut all = Vec::new();
    let root = if spec.vision.is_some() { language::ROOT } else { "" };
    let mut rules = Rules { naming: family.tensors, conventions, ..Rules::new(spec, &mut all) };
    rules.place.root = root;
    language::add(&mut rules);
    mtp::add(&mut rules, family);
    if let Some(((tower, _), settings)) = family.vision.zip(spec.vision.as_ref()) {
        tower.add(settings, spec, &mut all);
    }
    all
}

/// The rules that `add` yields at the top of the language tower.
pub(crate) fn some_rules(family: &Family, spec: &Spec, add: fn(&mut Rules<'_>)) -> Vec<Rule> {
    let mut all = Vec::new();
    add(&mut Rules { naming: family.tensors, ..Rules::new(spec, &mut all) });
    all
}

/// Adds the rules of all layers. Their names start with `name` in Megatron, and with `module` on
/// the Hugging Face side.
pub(crate) fn add_layers(rules: &mut Rules<'_>, name: &'static str, module: &str) {
    let (spec, numbering) = (rules.spec, rules.conventions.numbering);
    let is_listed = numbering == Numbering::ListedLayers || spec.has(&mlp::BLOCK);
    // megatron-core stacks the layers only if its config says that they are all alike.
    let is_stacked = numbering != Numbering::Blocks
        && !spec.has(&delta_net::BLOCK)
        && !(spec.has(&experts::BLOCK) && is_listed);
    let per_layer = |numbers_blocks: bool| if numbers_blocks { 1 } else { 2 };
    let (ours, theirs) =
        (per_layer(numbering == Numbering::Blocks), per_layer(rules.naming.numbers_blocks));
    for (at, block) in (0..).zip(block::all(&spec.blocks)) {
        let level =
            Level { name, index: at / ours, count: spec.blocks.len() as u64 / ours, is_stacked };
        (block.rules)(&mut rules.within(level, &format!("{module}{}.", at / theirs)));
    }
}
