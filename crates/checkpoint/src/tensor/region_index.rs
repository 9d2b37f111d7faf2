//! Finds the regions that overlap a given one, among thousands, without looking at them all.

use super::Region;

const FAN_OUT: usize = 16;

/// A tree of bounding boxes over regions, which are sorted by their offsets.
pub(super) struct RegionIndex {
    /// The numbers of the regions, in sorted order.
    order: Vec<usize>,
    /// Each box bounds `FAN_OUT` boxes of the level before it, or that many regions.
    levels: Vec<Vec<Region>>,
}

impl RegionIndex {
    pub(super) fn new(regions: &[Region]) -> Self {
        let mut order: Vec<usize> = (0..regions.len()).collect();
        order.sort_by_key(|&number| &regions[number].offsets);
        let mut levels: Vec<Vec<Region>> = Vec::new();
        while levels.last().map_or(regions.len(), Vec::len) > FAN_OUT {
            let below: Vec<&Region> = match levels.last() {
                Some(boxes) => boxes.iter().collect(),
                None => order.iter().map(|&number| &regions[number]).collect(),
            };
            levels.push(below.chunks(FAN_OUT).map(bounds).collect());
        }
        Self { order, levels }
    }

    /// The numbers of the regions that overlap `wanted`, in the order of their offsets. It stops
    /// at `limit` of them.
    pub(super) fn find(&self, regions: &[Region], wanted: &Region, limit: usize) -> Vec<usize> {
        let (mut found, mut pending) = (Vec::new(), vec![(self.levels.len(), 0)]);
        while let Some((level, start)) = pending.pop() {
            if let Some(below) = level.checked_sub(1) {
                let boxes = &self.levels[below];
                let group = (start..boxes.len().min(start + FAN_OUT)).rev();
                let hits = group.filter(|&at| boxes[at].overlaps(wanted));
                pending.extend(hits.map(|at| (below, at * FAN_OUT)));
                continue;
            }
            let group = self.order[start..].iter().take(FAN_OUT);
            found.extend(group.filter(|&&number| regions[number].overlaps(wanted)));
            if found.len() >= limit {
                found.truncate(limit);
                break;
            }
        }
        found
    }
}

fn bounds(regions: &[&Region]) -> Region {
    let mut bounds = regions[0].clone();
    for region in &regions[1..] {
        for axis in 0..bounds.sizes.len() {
            let end = bounds.end(axis).max(region.end(axis));
            bounds.offsets[axis] = bounds.offsets[axis].min(region.offsets[axis]);
            bounds.sizes[axis] = end - bounds.offsets[axis];
        }
    }
    bounds
}
