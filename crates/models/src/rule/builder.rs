//! Collects the rules that towers and blocks yield.
//!
//! A block names its tensors as most of transformers' models do, such as `self_attn.q_proj`. A
//! family's [`Naming`] says where it differs.

use super::{Interleave, Level, Place, Role, Rule, Split, Step};
use crate::block::Block;
use crate::spec::{Normalization, Spec};

/// Replacements in a tensor's name, which are made in order. A pattern that starts with `^` matches
/// only at the start of the name.
pub(crate) type Renames = &'static [(&'static str, &'static str)];

pub(crate) fn renamed<'a>(
    name: String,
    renames: impl IntoIterator<Item = &'a (&'a str, &'a str)>,
) -> String {
    renames.into_iter().fold(name, |name, (old, new)| match old.strip_prefix('^') {
        Some(start) => name.strip_prefix(start).map(|rest| [new, rest].concat()).unwrap_or(name),
        None if name.contains(old) => name.replace(old, new),
        None => name,
    })
}

/// How a family stores its tensors on the Hugging Face side.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    /// From the usual names to the family's. Projections that get one name are stored joined.
    pub renames: &'static [Renames],
    /// Whether each block has a layer number of its own, as opposed to each pair of blocks.
    pub numbers_blocks: bool,
    /// Whether norms store their gain minus 1.
    pub zero_centered_gamma: bool,
    /// Whether linear weights have the shape `[in, out]`.
    pub is_transposed: bool,
    /// Whether a delta net's projections are stored in two tensors, ordered by key head.
    pub groups_delta_net: bool,
    pub experts: ExpertLayout,
}

impl Naming {
    pub(crate) const USUAL: Self = Self {
        renames: &[],
        numbers_blocks: false,
        zero_centered_gamma: false,
        is_transposed: false,
        groups_delta_net: false,
        experts: ExpertLayout::Separate,
    };

    /// The family's name for the tensor with this usual name.
    pub(crate) fn name_of(&self, usual: impl Into<String>) -> String {
        renamed(usual.into(), self.renames.iter().copied().flatten())
    }
}

/// How a family's published models store their experts. A stack of `[experts, out, in]`, which is
/// how transformers holds them in memory, is read for the first two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpertLayout {
    /// A tensor for each expert and projection.
    Separate,
    /// A stack of `[experts, in, out]`.
    Transposed,
    /// A stack of `[experts, in, out]`, in which gate and up columns alternate.
    Alternating,
}

/// How a Megatron checkpoint numbers its layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Numbering {
    /// `GPTModel`'s: a layer is a pair of blocks, and layers are stacked if they are all alike.
    #[default]
    Layers,
    /// The same with `moe_layer_freq` as a list, which keeps layers with experts from being stacked.
    ListedLayers,
    /// `HybridModel`'s: each block is a layer.
    Blocks,
}

impl Numbering {
    /// For each of Megatron's layers, whether it has a block of this kind.
    pub(crate) fn layers_with(self, spec: &Spec, block: &Block) -> impl Iterator<Item = bool> {
        let layers = spec.blocks.as_bytes().chunks(if self == Self::Blocks { 1 } else { 2 });
        layers.map(|layer| layer.contains(&(block.symbol as u8)))
    }
}

/// How a Megatron checkpoint stores its tensors. These change the weights' names, values or order,
/// but not what the model computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Conventions {
    pub rotary_interleaved: bool,
    /// A norm multiplies by one plus its weight.
    pub zero_centered_gamma: bool,
    #[serde(skip)]
    pub numbering: Numbering,
}

/// Adds rules at one place in a model.
pub(crate) struct Rules<'a> {
    pub spec: &'a Spec,
    pub naming: Naming,
    pub conventions: Conventions,
    pub place: Place,
    /// The start of the usual Hugging Face names here, such as `model.layers.3.`.
    pub module: String,
    pub all: &'a mut Vec<Rule>,
}

impl<'a> Rules<'a> {
    /// The builder for the top of a tower that has the usual names and conventions.
    pub(crate) fn new(spec: &'a Spec, all: &'a mut Vec<Rule>) -> Self {
        let (conventions, place, module) = Default::default();
        Self { spec, naming: Naming::USUAL, conventions, place, module, all }
    }

    /// The builder for a layer or an expert, whose Hugging Face names go on with `module`.
    pub(crate) fn within(&mut self, level: Level, module: &str) -> Rules<'_> {
        let mut place = self.place.clone();
        place.levels.push(level);
        let Self { spec, naming, conventions, .. } = *self;
        let module = [&self.module, module].concat();
        Rules { spec, naming, conventions, place, module, all: self.all }
    }

    /// A tensor with these whole names, such as `self_attn.sinks`.
    pub(crate) fn tensor(&mut self, source: &str, key: &str, shape: &[u64]) -> Added<'_> {
        let start = self.all.len();
        self.push(&[(source, shape[0])], &[key], "", &shape[1..]);
        Added(&mut self.all[start..])
    }

    /// A module whose weight joins the rows of `sources`, and has `axes` after its rows.
    pub(crate) fn module(
        &mut self,
        sources: &[(&str, u64)],
        stems: &[&str],
        axes: &[u64],
        has_bias: bool,
    ) -> Added<'_> {
        let start = self.all.len();
        self.push(sources, stems, "weight", axes);
        if has_bias {
            self.push(sources, stems, "bias", &[]);
        }
        Added(&mut self.all[start..])
    }

    /// A linear layer of a block, with `num_inputs` columns.
    pub(crate) fn linear(
        &mut self,
        sources: &[(&str, u64)],
        stem: &str,
        num_inputs: u64,
        has_bias: bool,
    ) -> Added<'_> {
        let is_transposed = self.naming.is_transposed;
        let added = self.module(sources, &[stem], &[num_inputs], has_bias).role(Role::Linear);
        if is_transposed { added.transposed() } else { added }
    }

    pub(crate) fn norm(&mut self, source: &str, stems: &[&str], width: u64) -> Added<'_> {
        self.norm_stored_as(source, stems, width, self.naming.zero_centered_gamma)
    }

    /// A norm that the Hugging Face side stores zero-centred or not, whatever its others are.
    pub(crate) fn norm_stored_as(
        &mut self,
        source: &str,
        stems: &[&str],
        width: u64,
        is_zero_centered: bool,
    ) -> Added<'_> {
        let offset = i8::from(is_zero_centered) - i8::from(self.conventions.zero_centered_gamma);
        let has_bias = self.spec.normalization == Normalization::LayerNorm;
        let added = self.module(&[(source, width)], stems, &[], has_bias).role(Role::Norm);
        added.0[0].steps.extend((offset != 0).then_some(Step::Add(offset)));
        added
    }

    fn push(&mut self, sources: &[(&str, u64)], stems: &[&str], leaf: &'static str, axes: &[u64]) {
        let dot = if leaf.is_empty() { "" } else { "." };
        let name = |source: &str| self.naming.name_of([&self.module, source, dot, leaf].concat());
        self.all.push(Rule {
            sources: sources.iter().map(|(source, rows)| (name(source), *rows)).collect(),
            stacked_source: None,
            steps: Vec::new(),
            shape: [&[sources.iter().map(|it| it.1).sum()], axes].concat(),
            place: self.place.clone(),
            stems: stems.iter().map(|it| (*it).into()).collect(),
            leaf,
            parts: Vec::new(),
            stateful_stems: &[],
            role: Role::Other,
            split: Split::None,
        });
    }
}

/// The rules of the module that was just added: its weight's, and then its bias's if it has one.
pub(crate) struct Added<'a>(&'a mut [Rule]);

impl Added<'_> {
    fn each(self, edit: impl FnMut(&mut Rule)) -> Self {
        self.0.iter_mut().for_each(edit);
        self
    }

    pub(crate) fn role(self, role: Role) -> Self {
        self.each(|rule| rule.role = role)
    }

    /// A bias has no columns, so it is not split with them.
    pub(crate) fn split(self, split: Split) -> Self {
        self.each(|rule| {
            if split != Split::Columns || rule.shape.len() > 1 {
                rule.split = split;
            }
        })
    }

    pub(crate) fn transposed(self) -> Self {
        self.0[0].steps.push(Step::Transpose);
        self
    }

    pub(crate) fn reordered(self, order: impl IntoIterator<Item = Interleave>) -> Self {
        let order: Vec<_> = order.into_iter().collect();
        self.each(|rule| {
            rule.steps.extend((!order.is_empty()).then(|| Step::Reorder(order.clone())))
        })
    }

    pub(crate) fn cut(self, parts: &[(&'static str, u64)]) -> Self {
        self.each(|rule| rule.parts = parts.into())
    }

    /// Names the tensor that holds this module for all experts. That of the biases ends in `_bias`.
    pub(crate) fn stacked_as(self, name: &str) -> Self {
        self.each(|rule| {
            let suffix = if rule.leaf == "bias" { "_bias" } else { "" };
            rule.stacked_source = Some([name, suffix].concat());
        })
    }

    pub(crate) fn beside_stateful(self, stems: &'static [&'static str]) -> Self {
        self.each(|rule| rule.stateful_stems = stems)
    }
}
