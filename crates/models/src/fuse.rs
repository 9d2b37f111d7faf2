//! How Megatron orders the rows of projections that Hugging Face keeps apart.
//!
//! Only whole rows are moved, so the same functions work for weights, biases and an adapter's `B`
//! matrix.

use trainio_checkpoint::Tensor;
use trainio_core::Result;

use crate::parts::{Part, Slot};
use crate::spec::Spec;

/// The number of rows of each projection in a slot: query, key and value, or gate and up, or a
/// single projection.
pub(crate) fn projection_rows(slot: &Slot, spec: &Spec) -> Vec<u64> {
    let keys = spec.num_query_groups * spec.kv_channels;
    match slot.part {
        Part::Qkv => vec![spec.num_attention_heads * spec.kv_channels, keys, keys],
        _ if slot.is_gated(spec) => vec![slot.shape[0] / 2; 2],
        _ => vec![slot.shape[0]],
    }
}

/// The number of groups in which projections are interleaved. Fused QKV rows are ordered by query
/// group: with two groups, `q0 k0 v0 q1 k1 v1`. Other projections are simply concatenated.
fn num_groups(slot: &Slot, spec: &Spec) -> u64 {
    if slot.part == Part::Qkv { spec.num_query_groups } else { 1 }
}

pub(crate) fn join(slot: &Slot, spec: &Spec, projections: &[Tensor]) -> Result<Tensor> {
    let (num_groups, mut runs) = (num_groups(slot, spec), Vec::new());
    for group in 0..num_groups {
        for projection in projections {
            let rows = projection.shape()[0] / num_groups;
            runs.push(projection.narrow(0, group * rows, rows)?);
        }
    }
    Tensor::concat(0, runs)
}

pub(crate) fn split(slot: &Slot, spec: &Spec, fused: &Tensor) -> Result<Vec<Tensor>> {
    let (num_groups, mut start) = (num_groups(slot, spec), 0);
    let rows_per_group = slot.shape[0] / num_groups;
    let mut projections = Vec::new();
    for rows in projection_rows(slot, spec).into_iter().map(|rows| rows / num_groups) {
        let runs =
            (0..num_groups).map(|group| fused.narrow(0, group * rows_per_group + start, rows));
        projections.push(Tensor::concat(0, runs.collect::<Result<Vec<_>>>()?)?);
        start += rows;
    }
    Ok(projections)
}

/// Splits a tensor into consecutive blocks with these numbers of rows.
pub(crate) fn cut(whole: &Tensor, rows: &[u64]) -> Result<Vec<Tensor>> {
    let starts = rows.iter().scan(0, |end, rows| Some(std::mem::replace(end, *end + rows)));
    starts.zip(rows).map(|(start, &rows)| whole.narrow(0, start, rows)).collect()
}

/// Reorders each query and key head from interleaved RoPE, which rotates adjacent channels as a
/// pair, to transformers' layout, which pairs channels half a head apart. For example, channels
/// `0 1 2 3` become `0 2 1 3`. Queries and keys get the same order, so their dot products do not
/// change.
pub(crate) fn to_rotary_halves(slot: &Slot, spec: &Spec, fused: &Tensor) -> Result<Tensor> {
    if !matches!(slot.part, Part::Qkv | Part::QueryNorm | Part::KeyNorm) {
        return Ok(fused.clone());
    }
    let width = spec.kv_channels;
    let heads_per_group = spec.num_attention_heads / spec.num_query_groups + 2;
    let mut heads = Vec::new();
    for index in 0..slot.shape[0] / width {
        let head = fused.narrow(0, index * width, width)?;
        let is_value = index % heads_per_group == heads_per_group - 1;
        let channels = (0..width).step_by(2).chain((1..width).step_by(2));
        let moved = || channels.map(|it| head.narrow(0, it, 1)).collect::<Result<Vec<_>>>();
        heads.push(if is_value { head.clone() } else { Tensor::concat(0, moved()?)? });
    }
    Tensor::concat(0, heads)
}
