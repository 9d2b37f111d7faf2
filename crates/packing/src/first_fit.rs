//! NeMo's two first-fit algorithms, which draw the same random numbers in the same order as NeMo.
//!
//! Each length goes into the first pack with room for it. NeMo finds that pack by summing every
//! pack again. Here a tree of the packs' free space finds the same pack in logarithmic time.

use std::iter;

use trainio_core::{Progress, Result};
use trainio_shuffle::NumpyRandom;

use crate::PackPlan;
use crate::bound::{quick_bound, total_length};
use crate::histogram::{Histogram, SAMPLES_PER_CHECK, counts_to_starts};

pub(crate) fn shuffled(
    histogram: &Histogram,
    pack_size: u32,
    seed: u64,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    let mut random = NumpyRandom::new(seed as u32);
    let mut classes = ascending_classes(histogram);
    random.shuffle(&mut classes);
    plan(histogram, classes, pack_size, random, progress)
}

pub(crate) fn decreasing(
    histogram: &Histogram,
    pack_size: u32,
    seed: u64,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    let mut classes = ascending_classes(histogram);
    classes.reverse();
    plan(histogram, classes, pack_size, NumpyRandom::new(seed as u32), progress)
}

fn ascending_classes(histogram: &Histogram) -> Vec<u32> {
    let mut classes = Vec::with_capacity(histogram.num_samples());
    for (class, &count) in histogram.counts.iter().enumerate() {
        classes.extend(iter::repeat_n(class as u32, count as usize));
    }
    classes
}

fn plan(
    histogram: &Histogram,
    classes: Vec<u32>,
    pack_size: u32,
    mut random: NumpyRandom,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    let Histogram { sizes, counts, .. } = histogram;
    // First fit leaves at most one pack half empty.
    let max_packs = 2 * total_length(sizes, counts).div_ceil(pack_size.into()) + 1;
    let mut rooms = FreeSpaceTree::new(max_packs.min(classes.len() as u64) as usize, pack_size);
    let mut packs = Vec::with_capacity(classes.len());
    for classes in classes.chunks(SAMPLES_PER_CHECK) {
        progress.advance(0)?;
        packs.extend(classes.iter().map(|&class| rooms.place(sizes[class as usize]) as u32));
    }
    drop(rooms);
    let (mut indices, offsets) = group_by_pack(classes, packs);
    histogram
        .sample_pools(|pool| random.shuffle(pool), progress)?
        .assign(&mut indices, progress)?;
    Ok(PackPlan { indices, offsets, lower_bound: quick_bound(sizes, counts, pack_size) })
}

/// Sorts `classes` by their `packs`, keeping their order within a pack, and gives the offsets.
fn group_by_pack(classes: Vec<u32>, packs: Vec<u32>) -> (Vec<u32>, Vec<u32>) {
    let num_packs = packs.iter().max().map_or(0, |&last| last as usize + 1);
    let mut offsets = vec![0; num_packs + 1];
    let cursors = &mut offsets[1..];
    for &pack in &packs {
        cursors[pack as usize] += 1;
    }
    counts_to_starts(cursors);
    let mut grouped = vec![0; classes.len()];
    for (class, pack) in classes.into_iter().zip(packs) {
        grouped[cursors[pack as usize] as usize] = class;
        cursors[pack as usize] += 1;
    }
    (grouped, offsets)
}

const FANOUT: usize = 8;

/// A max-tree of free space. The leaves hold the free space of each pack, and each entry above
/// holds the maximum of its `FANOUT` children.
struct FreeSpaceTree {
    levels: Vec<Vec<[u32; FANOUT]>>,
}

impl FreeSpaceTree {
    fn new(max_packs: usize, pack_size: u32) -> Self {
        let parents = |&width: &usize| (width > 1).then(|| width.div_ceil(FANOUT));
        let widths = iter::successors(Some(max_packs.div_ceil(FANOUT)), parents);
        Self { levels: widths.map(|width| vec![[pack_size; FANOUT]; width]).collect() }
    }

    /// Takes `size` from the first pack that has as much room, and gives that pack's number.
    #[inline]
    fn place(&mut self, size: u32) -> usize {
        let pack = self.levels.iter().rev().fold(0, |node, level| {
            // A bit mask finds the first child with room without a branch that could be
            // mispredicted.
            let rooms = level[node].iter().enumerate();
            let fits =
                rooms.fold(0, |mask, (child, &room)| mask | u32::from(room >= size) << child);
            node * FANOUT + fits.trailing_zeros() as usize
        });
        let (mut entry, mut room) = (pack, self.levels[0][pack / FANOUT][pack % FANOUT] - size);
        for level in &mut self.levels {
            let node = &mut level[entry / FANOUT];
            if std::mem::replace(&mut node[entry % FANOUT], room) == room {
                break;
            }
            (entry, room) = (entry / FANOUT, node.iter().copied().fold(0, u32::max));
        }
        pack
    }
}
