//! The length limit for preference pairs. Both sides are always held to the same limit.

use trainio_core::Sample;

use super::filter;

/// Whether a row's samples are the sides of a pair, and those agree in their first `limit` tokens.
/// For KTO, each side is a labelled sample of its own.
pub(super) fn has_equal_sides(samples: &[Sample], limit: usize) -> bool {
    let (chosen, rejected) = match samples {
        [pair] if pair.num_pairs() == 1 => pair.ids.split_at(pair.ends[0]),
        [chosen, rejected] if chosen.desirable().is_some() => (&chosen.ids[..], &rejected.ids[..]),
        _ => return false,
    };
    chosen.iter().take(limit).eq(rejected.iter().take(limit))
}

/// The targets of the chosen side, and those of the rejected side.
pub(super) fn count_targets(pair: &Sample) -> [u64; 2] {
    let (chosen, rejected) = pair.trained.split_at(pair.ends[0]);
    [chosen, rejected].map(filter::count_targets)
}

/// If the pair is too long, the most tokens that each side can keep.
pub(super) fn side_limit(pair: &Sample, longest_side: u32, pack_size: u32) -> Option<usize> {
    let (chosen, rejected) = (pair.ends[0], pair.ids.len() - pair.ends[0]);
    let (shorter, pack_size) = (chosen.min(rejected), pack_size as usize);
    let limit = (pack_size - shorter.min(pack_size.div_ceil(2))).min(longest_side as usize);
    (chosen.max(rejected) > limit).then_some(limit)
}

/// Cuts the end off each side that has more than `limit` tokens.
pub(super) fn truncate(pair: &mut Sample, limit: usize) {
    let (middle, end) = (pair.ends[0], pair.ids.len());
    for cut in [end.min(middle + limit)..end, middle.min(limit)..middle] {
        pair.ids.drain(cut.clone());
        pair.trained.drain(cut);
    }
    pair.ends = vec![middle.min(limit), pair.ids.len()];
}
