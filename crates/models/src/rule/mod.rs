//! Tensor rules. A rule has a tensor's names on both sides, and the invertible steps between them.
//!
//! An import joins the rows of a rule's Hugging Face tensors, runs its steps, and cuts the result
//! into Megatron's keys. An export does the opposite, so the two cannot disagree.

mod builder;
mod place;
mod step;

pub(crate) use builder::{Conventions, ExpertLayout, Naming, Numbering, Renames, Rules, renamed};
pub(crate) use place::{Address, Level, Place};
pub(crate) use step::{Interleave, Step, Steps};
use trainio_checkpoint::Tensor;
use trainio_core::{Error, Result};

/// Every tensor of a model, in Megatron's layout and not yet cut into parts.
pub(crate) type Weights = Vec<(Rule, Tensor)>;

/// What kind of module a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It has a row for each token, and Megatron pads those.
    Vocabulary,
    /// A linear layer that Transformer Engine provides.
    Linear,
    Norm,
    Other,
}

/// How tensor parallelism splits a tensor between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    None,
    Rows,
    /// Each rank has some gate rows, then as many up rows.
    GatedRows,
    Columns,
}

/// One tensor that the model must have.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    /// The projections that are joined, each with the name of its Hugging Face tensor and its
    /// number of rows. Neighbours with the same name are parts of one tensor.
    pub sources: Vec<(String, u64)>,
    /// For an expert, the Hugging Face tensor that may hold it with all other experts of its layer.
    pub stacked_source: Option<String>,
    pub steps: Vec<Step>,
    /// The shape in Megatron's layout, without vocabulary padding.
    pub shape: Vec<u64>,
    pub place: Place,
    /// The part of Megatron's key between the place and the leaf. In
    /// `decoder.layers.0.mlp.linear_fc1.weight`, it is `mlp.linear_fc1.`. There are several if
    /// Transformer Engine's layer and the local one save the tensor under different keys.
    pub stems: Vec<String>,
    /// `weight`, `bias`, or nothing if the stem is the whole name.
    pub leaf: &'static str,
    /// The suffixes and numbers of rows of the keys that Megatron cuts the tensor into, if it does.
    pub parts: Vec<(&'static str, u64)>,
    /// The stems of modules nearby that have extra state and no weights.
    pub stateful_stems: &'static [&'static str],
    pub role: Role,
    pub split: Split,
}

impl Rule {
    /// The names and shapes of its Hugging Face tensors.
    pub(crate) fn source_shapes(&self) -> Vec<(&str, Vec<u64>)> {
        let tensors = self.sources.chunk_by(|a, b| a.0 == b.0);
        let rows = |group: &[(String, u64)]| group.iter().map(|it| it.1).sum();
        tensors.map(|group| (group[0].0.as_str(), self.source_shape(rows(group)))).collect()
    }

    /// The shape that this many rows have on the Hugging Face side.
    pub(crate) fn source_shape(&self, num_rows: u64) -> Vec<u64> {
        let mut shape = [&[num_rows], &self.shape[1..]].concat();
        if self.is_transposed() {
            shape.reverse();
        }
        shape
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.steps.contains(&Step::Transpose)
    }

    /// The index of its expert, and the number of experts, if it belongs to one.
    pub(crate) fn expert(&self) -> Option<(u64, u64)> {
        let level = self.stacked_source.as_ref().and(self.place.levels.last())?;
        Some((level.index, level.count))
    }

    /// Cuts a tensor that has the joined rows of all sources into one for each name.
    pub(crate) fn cut_by_source(&self, joined: &Tensor) -> Result<Vec<(String, Tensor)>> {
        match &self.source_shapes()[..] {
            [(name, _)] => Ok(vec![((*name).into(), joined.clone())]),
            shapes => {
                let pieces = cut(joined, shapes.iter().map(|(_, shape)| shape[0]))?;
                Ok(shapes.iter().map(|(name, _)| (*name).into()).zip(pieces).collect())
            }
        }
    }
}

/// Cuts a tensor into consecutive pieces with these numbers of rows.
pub(crate) fn cut(whole: &Tensor, rows: impl Iterator<Item = u64>) -> Result<Vec<Tensor>> {
    let ranges = rows.scan(0, |end, rows| Some((std::mem::replace(end, *end + rows), rows)));
    ranges.map(|(start, rows)| whole.narrow(0, start, rows)).collect()
}

/// Fails unless `tensor`, which is called `name`, is unquantised and has `shape`.
pub(crate) fn check_tensor(name: &str, tensor: &Tensor, shape: &[u64]) -> Result<()> {
    if !tensor.dtype().is_wide_float() {
        return Err(quantised(&format!("`{name}` is {}", tensor.dtype())));
    } else if tensor.shape() != shape {
        return Err(Error::bad_input(format!(
            "the config disagrees with the weights: it makes `{name}` {shape:?}, which is {:?}",
            tensor.shape()
        ))
        .with_hint("check that the config is this model's own"));
    }
    Ok(())
}

pub(crate) fn quantised(evidence: &str) -> Error {
    Error::unsupported(format!("the model is quantised, and no config says how: {evidence}"))
        .with_hint("convert the model that it was made from, or dequantise it first")
}
