//! Cuts whole parameters from the ranks' partitions.

use std::collections::HashMap;
use std::sync::Arc;

use trainio_core::{Error, Result};

use super::state::{ModelState, OptimizerState};
use crate::formats::ranks::{check_same, other_save};
use crate::tree::Named;
use crate::{Dtype, Node, Region, Tensor};

/// Stages 1 and 2: a group's parameters lie end to end in one vector, which the ranks divide.
pub(super) fn of_stage_2(model: &ModelState, ranks: &[OptimizerState]) -> Result<Named<Tensor>> {
    let Some(first) = ranks.first() else { return Ok(Vec::new()) };
    if let Some(odd) = ranks.iter().find(|it| it.partitions.len() != model.groups.len()) {
        let (found, wanted) = (odd.partitions.len(), model.groups.len());
        let cause = format!("they have {found} and {wanted} parameter groups");
        return Err(other_save(&odd.file, &model.file, cause));
    }
    let module: HashMap<_, _> = model.module.iter().map(|(name, it)| (name, it)).collect();
    let (mut masters, mut samples) = (Vec::new(), vec![None; ranks.len()]);
    for (index, group) in model.groups.iter().enumerate() {
        let padding = |at: usize| first.paddings.get(index)?.get(at).copied();
        let lengths = group.iter().enumerate().map(|(at, (_, shape))| {
            Region::whole(shape).volume().saturating_add(padding(at).unwrap_or(0))
        });
        let starts =
            starts_of_ranks(model, ranks, index, lengths.clone().fold(0, u64::saturating_add))?;
        let vector = Tensor::concat(0, ranks.iter().map(|it| it.partitions[index].clone()))?;
        let mut start = 0;
        for ((name, shape), len) in group.iter().zip(lengths) {
            let master = vector.narrow(0, start, len)?.unflattened(shape)?;
            if let Some(Node::Tensor(working)) = module.get(name) {
                let end = start + master.region().volume();
                let overlapping =
                    starts.partition_point(|&it| it <= start).saturating_sub(1)..ranks.len();
                for rank in overlapping.take_while(|&rank| starts[rank] < end) {
                    let own = starts[rank].max(start) - start..starts[rank + 1].min(end) - start;
                    let sample = Sample { name, master: master.clone(), working, own };
                    if samples[rank].as_ref().is_none_or(|it: &Sample| it.len() < sample.len()) {
                        samples[rank] = Some(sample);
                    }
                }
            }
            masters.push((name.clone(), master));
            start += len;
        }
    }
    for (rank, sample) in ranks.iter().zip(samples) {
        if let Some(sample) = sample
            && !sample.agrees()?
        {
            let cause = format!("they have different values for `{}`", sample.name);
            return Err(other_save(&rank.file, &model.file, cause).with_hint(
                "for the weights in the training dtype, give the second file with `--select module`",
            ));
        }
    }
    Ok(masters)
}

/// Where each rank's partition of a group starts, and where the last ends. The group has `len`
/// elements, and is padded so that each rank gets an even number. Most optimizers save no padding.
fn starts_of_ranks(
    model: &ModelState,
    ranks: &[OptimizerState],
    group: usize,
    len: u64,
) -> Result<Vec<u64>> {
    let (share, mut starts) = (len.div_ceil(2 * ranks.len() as u64).saturating_mul(2), vec![0_u64]);
    for (index, rank) in ranks.iter().enumerate() {
        let (start, found) = (starts[index], rank.partitions[group].shape()[0]);
        let wanted = share.min(len.saturating_sub(start));
        if !(wanted..=share).contains(&found) {
            let cause = format!("a partition has {found} elements, and the model needs {wanted}");
            return Err(other_save(&rank.file, &model.file, cause));
        }
        starts.push(start.saturating_add(found));
    }
    Ok(starts)
}

/// The elements of one parameter that one rank holds. The model's file has them too, rounded to the
/// training dtype, which shows whether the two files belong together.
#[derive(Clone)]
struct Sample<'a> {
    name: &'a str,
    master: Tensor,
    working: &'a Tensor,
    own: std::ops::Range<u64>,
}

impl Sample<'_> {
    const MAX_ELEMENTS: u64 = 256;

    fn len(&self) -> u64 {
        self.own.end.saturating_sub(self.own.start)
    }

    /// Whether most of a short run are equal but for rounding. Not all need be, because some
    /// training loops clamp a few weights after each update.
    fn agrees(&self) -> Result<bool> {
        let shape = self.master.shape();
        let precision = match self.working.dtype() {
            _ if self.working.shape() != shape => return Ok(false),
            _ if self.len() < 16 => return Ok(true),
            Dtype::BF16 => 0.5_f64.powi(7),
            Dtype::F16 => 0.5_f64.powi(10),
            Dtype::F32 => 0.5_f64.powi(23),
            _ => return Ok(true),
        };
        let (start, mut region) = (self.own.start + self.len() / 2, self.master.region());
        for (axis, stride) in crate::tensor::dense_strides(shape).into_iter().enumerate() {
            region.offsets[axis] = start / stride % shape[axis];
            let rest = (shape[axis] - region.offsets[axis]).min(self.own.end - start);
            region.sizes[axis] = if stride == 1 { rest.min(Self::MAX_ELEMENTS) } else { 1 };
        }
        let (master, working) = (self.master.slice(&region)?, self.working.slice(&region)?);
        let (master, working) = (master.values()?, working.values()?);
        // The constant allows for float16's subnormal numbers.
        let differs = |(a, b): &(&f64, &f64)| (*a - *b).abs() > a.abs() * precision + 1e-7;
        Ok(master.len() < 4
            || 2 * master.iter().zip(&working).filter(differs).count() <= master.len())
    }
}

/// Stage 3: each parameter is padded and divided by itself, and a rank's parts lie end to end.
pub(super) fn of_stage_3(model: &ModelState, ranks: &[OptimizerState]) -> Result<Named<Tensor>> {
    let parameters = model.groups.iter().flatten();
    if ranks.is_empty() || parameters.clone().next().is_none() {
        return Ok(Vec::new());
    }
    let share = |shape: &[u64]| Region::whole(shape).volume().div_ceil(ranks.len() as u64);
    let wanted = parameters.clone().map(|it| share(&it.1)).fold(0, u64::saturating_add);
    let vector = |rank: &OptimizerState| {
        let found = rank.partitions.iter().map(|it| it.shape()[0]).fold(0, u64::saturating_add);
        if found != wanted {
            let cause = format!("a partition has {found} elements, and the model needs {wanted}");
            return Err(other_save(&rank.file, &model.file, cause));
        }
        Tensor::concat(0, rank.partitions.clone()).map_err(|it| it.at(format!("`{}`", rank.file)))
    };
    let vectors: Arc<[_]> = ranks.iter().map(vector).collect::<Result<_>>()?;
    check_same(
        "the dtype",
        ranks.iter().zip(&*vectors).map(|(rank, it)| (&*rank.file, it.dtype())),
    )?;
    let (mut masters, mut start) = (Vec::new(), 0);
    for (name, shape) in parameters {
        let padded = Tensor::striped(&vectors, start, share(shape))?;
        masters.push((name.clone(), padded.unflattened(shape)?));
        start += share(shape);
    }
    Ok(masters)
}

/// Stage 3 divides frozen parameters in the same way, and keeps them in the model's files.
pub(super) fn frozen(ranks: &[ModelState]) -> Result<Named<Tensor>> {
    let Some(first) = ranks.first() else { return Ok(Vec::new()) };
    let join = |(name, shape): &(String, Vec<u64>)| {
        let share = Region::whole(shape).volume().div_ceil(ranks.len() as u64);
        let part = |rank: &ModelState| match rank.frozen.get(name) {
            Some(part) if part.shape() == [share] => Ok(part.clone()),
            _ => Err(Error::bad_input(format!(
                "`{}` does not have its {share} elements of the frozen `{name}`",
                rank.file
            ))),
        };
        let parts = ranks.iter().map(part).collect::<Result<Arc<[_]>>>()?;
        Ok((name.clone(), Tensor::striped(&parts, 0, share)?.unflattened(shape)?))
    };
    first.frozen_shapes.iter().map(join).collect()
}
