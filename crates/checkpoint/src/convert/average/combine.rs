//! Decides what becomes of each tensor: floats are averaged, and all else is copied.

use std::collections::HashMap;
use std::sync::Arc;

use trainio_core::{Error, Result, Silent};

use super::input::Input;
use crate::tensor::MeanCounts;
use crate::{Dtype, Tensor, same_elements};

pub(super) struct Combiner<'a> {
    inputs: &'a [Input],
    pub counts: Arc<MeanCounts>,
    pub num_averaged: usize,
    /// The counters and extra states that differ between the inputs.
    pub from_last: Vec<String>,
    /// For each tensor of the last input by identity, the terms of its mean, and that mean.
    means: HashMap<usize, (Vec<Tensor>, Tensor)>,
}

impl<'a> Combiner<'a> {
    pub(super) fn new(inputs: &'a [Input]) -> Self {
        let (counts, from_last, means) = Default::default();
        Self { inputs, counts, num_averaged: 0, from_last, means }
    }

    /// `terms` has the tensor `name` of each input, and `like` is what converting the last input
    /// would write.
    pub(super) fn combine(
        &mut self,
        name: &str,
        terms: Vec<Tensor>,
        like: &Tensor,
    ) -> Result<Tensor> {
        let is_float = |it: &Tensor| it.dtype().is_wide_float();
        if name.contains("_extra_state") || !terms.iter().all(is_float) {
            return self.copy(name, &terms).map(|()| like.clone());
        }
        self.num_averaged += 1;
        // Another input may store a tie as two copies.
        if let Some((earlier, mean)) = self.means.get(&like.identity())
            && first_different(earlier.iter().zip(&terms))?.is_none()
        {
            return Ok(mean.clone());
        }
        let weighted = terms.iter().cloned().zip(self.inputs.iter().map(|input| input.weight));
        let weighted = weighted.filter(|(_, weight)| *weight > 0.0).collect();
        let mean = Tensor::mean(weighted, like.dtype(), &self.counts)?;
        self.means.entry(like.identity()).or_insert((terms, mean.clone()));
        Ok(mean)
    }

    fn copy(&mut self, name: &str, terms: &[Tensor]) -> Result<()> {
        let last = terms.len() - 1;
        let Some(at) = first_different(terms.iter().map(|it| (it, &terms[last])))? else {
            return Ok(());
        };
        let is_counter = |it: &Tensor| it.region().volume() == 1 && is_integer(it.dtype());
        if name.contains("_extra_state") || terms.iter().all(is_counter) {
            self.from_last.push(name.into());
            return Ok(());
        }
        let (one, other) = (terms[at].dtype(), terms[last].dtype());
        let fault = match one == other {
            true => format!("`{name}` differs, and as {one} it cannot be averaged"),
            false => format!("`{name}` has the types {one} and {other}"),
        };
        let error = Error::bad_input(fault).with_hint("leave it out with `--exclude`");
        Err(self.inputs[at].against(&self.inputs[last], error))
    }
}

fn is_integer(dtype: Dtype) -> bool {
    dtype.name().contains("int")
}

/// The number of the first pair of tensors that are not the same bit for bit.
fn first_different<'a>(
    pairs: impl Iterator<Item = (&'a Tensor, &'a Tensor)>,
) -> Result<Option<usize>> {
    for (at, (one, other)) in pairs.enumerate() {
        if one.identity() != other.identity() && !same_elements(one, other, &Silent)? {
            return Ok(Some(at));
        }
    }
    Ok(None)
}
