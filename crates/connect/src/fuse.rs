//! How Megatron orders the rows of projections that Hugging Face keeps apart.
//!
//! Rows alone move, so the same functions serve weights, biases and the halves of an adapter.

use trainio_checkpoint::Tensor;
use trainio_core::Result;

use crate::parts::{Part, Slot};
use crate::spec::Spec;

/// The rows of each projection in a slot: query, key and value, or gate and up, or the only one.
pub(crate) fn projection_rows(slot: &Slot, spec: &Spec) -> Vec<u64> {
    let keys = spec.num_query_groups * spec.kv_channels;
    match slot.part {
        Part::Qkv => vec![spec.num_attention_heads * spec.kv_channels, keys, keys],
        _ if slot.is_gated(spec) => vec![slot.shape[0] / 2; 2],
        _ => vec![slot.shape[0]],
    }
}

/// Projections take turns this many times: each group's queries are followed by its key and value.
fn num_turns(slot: &Slot, spec: &Spec) -> u64 {
    if slot.part == Part::Qkv { spec.num_query_groups } else { 1 }
}

pub(crate) fn join(slot: &Slot, spec: &Spec, projections: &[Tensor]) -> Result<Tensor> {
    let (num_turns, mut runs) = (num_turns(slot, spec), Vec::new());
    for turn in 0..num_turns {
        for projection in projections {
            let rows = projection.shape()[0] / num_turns;
            runs.push(projection.narrow(0, turn * rows, rows)?);
        }
    }
    Tensor::concat(0, runs)
}

pub(crate) fn split(slot: &Slot, spec: &Spec, fused: &Tensor) -> Result<Vec<Tensor>> {
    let (num_turns, mut start) = (num_turns(slot, spec), 0);
    let rows_per_turn = slot.shape[0] / num_turns;
    let mut projections = Vec::new();
    for rows in projection_rows(slot, spec).into_iter().map(|rows| rows / num_turns) {
        let runs = (0..num_turns).map(|turn| fused.narrow(0, turn * rows_per_turn + start, rows));
        projections.push(Tensor::concat(0, runs.collect::<Result<Vec<_>>>()?)?);
        start += rows;
    }
    Ok(projections)
}

/// Cuts rows that lie end to end.
pub(crate) fn cut(whole: &Tensor, rows: &[u64]) -> Result<Vec<Tensor>> {
    let starts = rows.iter().scan(0, |end, rows| Some(std::mem::replace(end, *end + rows)));
    starts.zip(rows).map(|(start, &rows)| whole.narrow(0, start, rows)).collect()
}

/// Interleaved rotary turns neighbouring channels of a head together, and transformers turns those
/// that are half a head apart. Moving queries and keys alike leaves their products as they were.
pub(crate) fn to_rotary_halves(slot: &Slot, spec: &Spec, fused: &Tensor) -> Result<Tensor> {
    if !matches!(slot.part, Part::Qkv | Part::QueryNorm | Part::KeyNorm) {
        return Ok(fused.clone());
    }
    let width = spec.kv_channels;
    let heads_per_turn = spec.num_attention_heads / spec.num_query_groups + 2;
    let mut heads = Vec::new();
    for index in 0..slot.shape[0] / width {
        let head = fused.narrow(0, index * width, width)?;
        let is_value = index % heads_per_turn == heads_per_turn - 1;
        let channels = (0..width).step_by(2).chain((1..width).step_by(2));
        let moved = || channels.map(|it| head.narrow(0, it, 1)).collect::<Result<Vec<_>>>();
        heads.push(if is_value { head.clone() } else { Tensor::concat(0, moved()?)? });
    }
    Tensor::concat(0, heads)
}
