//! Blends with random access, and a schedule of them.
//!
//! The sources are the leaves of a Huffman tree over integer weights. A fork (an inner node) splits
//! the samples that reach it: of the first `n`, its lighter side gets `n * lighter / total`,
//! rounded to nearest. Walking down gives a sample's source and its index there, with no table.
//!
//! **The error in any window is below 3.36 samples for every source.** In a window, a fork's count
//! differs from its exact share of what reached it by less than 1. A source of weight `w` under a
//! child of weight `c` inherits `w / c` of that, so its error is below the sum of `w / c` over its
//! own leaf and that leaf's ancestors. In a Huffman tree a node's uncle weighs at least as much as
//! the node, so those weights grow at least like `w` times 1, 1, 2, 3, 5, ..., and the reciprocals
//! of the Fibonacci numbers sum to 3.3599. After as many samples as the weights sum to, nothing
//! has been rounded and every count is exact.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The significant digits kept of the largest weight. `MAX_SOURCES` of them sum to less than 2^63.
const NUM_DIGITS: usize = 14;

/// The smallest integers in the ratio of `weights`, read as decimals, so that `0.3, 0.7` is
/// the same blend as `30, 70`.
pub(crate) fn whole_weights(weights: &[f64]) -> Vec<u64> {
    let decimal = |weight: &f64| {
        let text = format!("{weight:.*e}", NUM_DIGITS - 1).replace('.', "");
        let (digits, exponent) = text.split_once('e').unwrap_or_default();
        (digits.parse::<u64>().unwrap_or(0), exponent.parse::<i32>().unwrap_or(0))
    };
    let decimals: Vec<_> = weights.iter().map(decimal).collect();
    let largest = decimals.iter().map(|&(_, exponent)| exponent).max().unwrap_or(0);
    let scale = |&(digits, exponent): &(u64, i32)| {
        let unit = 10u64.saturating_pow(largest.abs_diff(exponent));
        ((digits + unit / 2) / unit).max(1)
    };
    let whole: Vec<u64> = decimals.iter().map(scale).collect();
    let divisor = whole.iter().copied().fold(0, greatest_common_divisor);
    whole.iter().map(|weight| weight / divisor).collect()
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// One blend of a schedule.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stage {
    pub start: u64,
    /// Indices into the dataset's sources.
    pub sources: Vec<usize>,
    /// The weights are not all zero, and their sum is below 2^63.
    pub weights: Vec<u64>,
}

enum Node {
    Leaf { source: usize },
    Fork { children: [usize; 2], lighter: u64, total: u64 },
}

/// The nodes of a Huffman tree, with the root last.
struct Tree(Vec<Node>);

impl Tree {
    fn new(stage: &Stage) -> Self {
        let mut nodes = Vec::new();
        let mut roots = BinaryHeap::new();
        for (&source, &weight) in stage.sources.iter().zip(&stage.weights) {
            if weight > 0 {
                roots.push(Reverse((weight, nodes.len())));
                nodes.push(Node::Leaf { source });
            }
        }
        while let (Some(Reverse(light)), Some(Reverse(heavy))) = (roots.pop(), roots.pop()) {
            let total = light.0 + heavy.0;
            roots.push(Reverse((total, nodes.len())));
            nodes.push(Node::Fork { children: [light.1, heavy.1], lighter: light.0, total });
        }
        Self(nodes)
    }

    fn locate(&self, mut rank: u64) -> (usize, u64) {
        let mut node = self.0.len() - 1;
        loop {
            match self.0[node] {
                Node::Leaf { source } => return (source, rank),
                Node::Fork { children, lighter, total } => {
                    (node, rank) = match deal(rank, lighter, total) {
                        (num_light, true) => (children[0], num_light),
                        (num_light, false) => (children[1], rank - num_light),
                    };
                }
            }
        }
    }

    fn add_counts(&self, num_samples: u64, counts: &mut [u64]) {
        let mut pending = vec![(self.0.len() - 1, num_samples)];
        while let Some((node, count)) = pending.pop() {
            match self.0[node] {
                Node::Leaf { source } => counts[source] += count,
                Node::Fork { children, lighter, total } => {
                    let (num_light, _) = deal(count, lighter, total);
                    pending.extend([(children[0], num_light), (children[1], count - num_light)]);
                }
            }
        }
    }
}

/// How many of a fork's first `count` samples go to its lighter side, and whether the next does.
#[inline]
fn deal(count: u64, lighter: u64, total: u64) -> (u64, bool) {
    let scaled = u128::from(count) * u128::from(lighter) + u128::from(total / 2);
    let (quotient, remainder) = (scaled / u128::from(total), scaled % u128::from(total));
    (quotient as u64, remainder as u64 + lighter >= total)
}

/// Consecutive stages. Each source continues where the earlier stages left off.
pub(crate) struct Schedule {
    stages: Vec<Stage>,
    /// For each stage, its tree and how many samples each source gave before it.
    trees: Vec<(Tree, Vec<u64>)>,
}

impl Schedule {
    /// The stages must start at 0 and be in ascending order.
    pub(crate) fn new(stages: Vec<Stage>, num_sources: usize) -> Self {
        let mut counts = vec![0; num_sources];
        let mut trees = Vec::new();
        for (number, stage) in stages.iter().enumerate() {
            let (tree, before) = (Tree::new(stage), counts.clone());
            if let Some(next) = stages.get(number + 1) {
                tree.add_counts(next.start - stage.start, &mut counts);
            }
            trees.push((tree, before));
        }
        Self { stages, trees }
    }

    pub(crate) fn stages(&self) -> &[Stage] {
        &self.stages
    }

    pub(crate) fn locate(&self, sample: u64) -> (usize, u64) {
        let (tree, before, offset) = self.stage_of(sample);
        let (source, rank) = tree.locate(offset);
        (source, before[source] + rank)
    }

    pub(crate) fn counts(&self, num_samples: u64) -> Vec<u64> {
        let (tree, before, offset) = self.stage_of(num_samples);
        let mut counts = before.to_vec();
        tree.add_counts(offset, &mut counts);
        counts
    }

    fn stage_of(&self, sample: u64) -> (&Tree, &[u64], u64) {
        let number = self.stages.partition_point(|stage| stage.start <= sample) - 1;
        let (tree, before) = &self.trees[number];
        (tree, before, sample - self.stages[number].start)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn stage(start: u64, weights: &[u64]) -> Stage {
        Stage { start, sources: (0..weights.len()).collect(), weights: weights.to_vec() }
    }

    /// The largest error of any source in any window within `samples`.
    fn worst_window_error(weights: &[u64], samples: std::ops::Range<u64>) -> f64 {
        let schedule = Schedule::new(vec![stage(0, weights)], weights.len());
        let total = weights.iter().sum::<u64>() as f64;
        // The error of a window is the difference of two running errors.
        let mut errors = vec![[0.0f64; 3]; weights.len()];
        for sample in samples {
            errors[schedule.locate(sample).0][0] += 1.0;
            for ([now, least, most], &weight) in errors.iter_mut().zip(weights) {
                *now -= weight as f64 / total;
                (*least, *most) = (least.min(*now), most.max(*now));
            }
        }
        errors.iter().map(|[_, least, most]| most - least).fold(0.0, f64::max)
    }

    fn uneven_weights() -> impl Strategy<Value = Vec<u64>> {
        vec((1..1000u64, 0..8u32).prop_map(|(weight, shift)| weight << shift), 1..40)
    }

    proptest! {
        #[test]
        fn shares_hold_in_every_window(weights in uneven_weights(), start in 0..1u64 << 62) {
            prop_assert!(worst_window_error(&weights, start..start + 3000) < 3.36);
        }

        #[test]
        fn no_stage_repeats_or_skips(blends in vec((1..200u64, vec(0..9u64, 0..5)), 1..5)) {
            let (mut stages, mut end) = (Vec::new(), 0);
            for (length, weights) in blends {
                stages.push(stage(end, &[&weights[..], &[1]].concat()));
                end += length;
            }
            let schedule = Schedule::new(stages, 5);
            let mut counts = vec![0; 5];
            for sample in 0..end {
                prop_assert_eq!(&schedule.counts(sample), &counts);
                let (source, rank) = schedule.locate(sample);
                prop_assert_eq!(rank, counts[source]);
                counts[source] += 1;
            }
        }

        #[test]
        fn counts_are_exact_after_the_sum_of_the_weights(weights in uneven_weights()) {
            let schedule = Schedule::new(vec![stage(0, &weights)], weights.len());
            prop_assert_eq!(schedule.counts(weights.iter().sum()), weights);
        }
    }

    #[test]
    fn the_deepest_tree_keeps_the_bound() {
        let mut weights = vec![1, 1000, 1001];
        (0..8).for_each(|at| weights.push(weights[at + 1] + weights[at + 2] + 7));
        let error = worst_window_error(&weights, 0..weights.iter().sum());
        assert!((2.0..3.36).contains(&error), "{error}");
    }

    #[test]
    fn weights_are_read_as_decimals() {
        assert_eq!(whole_weights(&[0.3, 0.7]), [3, 7]);
        assert_eq!(whole_weights(&[30.0, 70.0, 0.1 + 0.2]), [300, 700, 3]);
        assert_eq!(whole_weights(&[1e100, 1e-100]), [10_000_000_000_000, 1]);
    }
}
