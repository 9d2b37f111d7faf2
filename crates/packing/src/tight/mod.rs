//! The default algorithm: the best of several packings of the histogram, and a proven bound.
//!
//! The search ignores the user's seed, so the number of packs never depends on it. The seed only
//! shuffles the packs and decides which sample of a length goes where.

mod best_fit;
mod exact_fill;
mod forced;
mod layout;
mod lp;
mod stock;

use std::iter;

use trainio_core::{Progress, Result};
use trainio_shuffle::StableRandom;

use self::best_fit::best_fit;
use self::exact_fill::exact_fill;
use self::forced::take_forced;
use self::layout::Layout;
use self::lp::Relaxation;
use self::stock::Stock;
use crate::PackPlan;
use crate::bound::quick_bound;
use crate::histogram::Histogram;

/// The total work budget of the linear programs. One unit takes roughly a nanosecond.
const MAX_WORK: usize = 600_000_000;
/// The remaining work budget once the gap to the lower bound is negligible.
const MAX_POLISHING_WORK: usize = 5_000_000;
/// The gap to the lower bound is negligible if it is at most one pack, or at most
/// `bound / PACKS_PER_NEGLIGIBLE_GAP` packs.
const PACKS_PER_NEGLIGIBLE_GAP: u64 = 2000;

pub(crate) fn plan(
    histogram: &Histogram,
    pack_size: u32,
    seed: u64,
    progress: &dyn Progress,
) -> Result<PackPlan> {
    // Samples of length 0 fit anywhere, so they are left out of the search.
    let mut counts = histogram.counts.clone();
    let num_empty = if histogram.sizes[0] == 0 { std::mem::take(&mut counts[0]) } else { 0 };
    // Divide all lengths by their greatest common divisor. If they are all multiples of 8, for
    // example, a pack of 100 can hold only 96 tokens.
    let unit = histogram.sizes.iter().copied().fold(0, gcd).max(1);
    let sizes: Vec<u32> = histogram.sizes.iter().map(|size| size / unit).collect();
    let (mut layout, lower_bound) = search(&sizes, &counts, pack_size / unit, progress)?;
    if layout.num_packs() == 0 {
        layout.push([], 1);
    }

    let mut random = StableRandom::new(seed);
    let (mut indices, offsets) = arrange(layout, num_empty, histogram.num_samples(), &mut random);
    histogram
        .sample_pools(|pool| random.shuffle(pool), progress)?
        .assign(&mut indices, progress)?;
    Ok(PackPlan { indices, offsets, lower_bound: lower_bound.max(1) })
}

/// Returns the best layout found, and a lower bound on the number of packs.
fn search(
    sizes: &[u32],
    counts: &[u32],
    pack_size: u32,
    progress: &dyn Progress,
) -> Result<(Layout, u64)> {
    let mut stock = Stock::new(sizes, counts);
    let mut bound = quick_bound(sizes, counts, pack_size);
    let mut best = greedy(&stock, pack_size, bound, progress)?;
    if best.num_packs() == bound {
        return Ok((best, bound));
    }

    // Each round fixes more packs by rounding a linear program, and packs the rest greedily.
    let mut settled = take_forced(&mut stock, pack_size);
    let mut work_left = MAX_WORK;
    for round in 0.. {
        let mut reachable = settled.num_packs() + quick_bound(sizes, stock.counts(), pack_size);
        let rest = greedy(&stock, pack_size, bound.saturating_sub(settled.num_packs()), progress)?;
        if settled.num_packs() + rest.num_packs() < best.num_packs() {
            best = settled.clone();
            best.append(&rest);
        }
        drop(rest);
        // Only the first round gives a bound for all layouts. Later bounds hold only for layouts
        // that contain the packs that rounding has fixed.
        if round == 0 {
            bound = bound.max(reachable);
        }
        if best.num_packs() - bound <= (bound / PACKS_PER_NEGLIGIBLE_GAP).max(1) {
            work_left = work_left.min(MAX_POLISHING_WORK);
        }
        if best.num_packs() <= reachable.max(bound) || work_left == 0 {
            break;
        }
        let relaxation = Relaxation::solve(&stock, pack_size, work_left / 4 * 3, progress)?;
        reachable = reachable.max(settled.num_packs() + relaxation.bound());
        if round == 0 {
            bound = bound.max(reachable);
        }
        if best.num_packs() <= reachable {
            break;
        }
        work_left = work_left.saturating_sub(relaxation.work() + 100 * sizes.len());
        relaxation.round(&mut stock, &mut settled);
    }
    Ok((best, bound))
}

/// The better of exact fill and best fit. A tie goes to exact fill, whose packs are better mixed.
fn greedy(stock: &Stock, pack_size: u32, bound: u64, progress: &dyn Progress) -> Result<Layout> {
    let filled = exact_fill(stock.clone(), pack_size, &mut StableRandom::new(0), progress)?;
    if filled.num_packs() <= bound {
        return Ok(filled);
    }
    let fitted = best_fit(stock.sizes(), stock.counts(), pack_size, progress)?;
    Ok(if fitted.num_packs() < filled.num_packs() { fitted } else { filled })
}

/// Shuffles the packs, and returns their concatenated classes and their offsets. The `num_empty`
/// samples of length 0, which are class 0, are spread evenly over the packs.
fn arrange(
    layout: Layout,
    num_empty: u32,
    num_samples: usize,
    random: &mut StableRandom,
) -> (Vec<u32>, Vec<u32>) {
    let num_packs = layout.num_packs() as u32;
    // To save memory, each pack's entry holds its pattern's number until its end is known.
    let mut offsets = Vec::with_capacity(num_packs as usize + 1);
    offsets.push(0);
    offsets.extend(layout.packs());
    random.shuffle(&mut offsets[1..]);
    let mut classes = Vec::with_capacity(num_samples);
    let (share, remainder) = (num_empty / num_packs, num_empty % num_packs);
    for (pack, entry) in (0..num_packs).zip(&mut offsets[1..]) {
        classes.extend_from_slice(layout.pattern(*entry as usize));
        classes.extend(iter::repeat_n(0, share as usize + usize::from(pack < remainder)));
        *entry = classes.len() as u32;
    }
    (classes, offsets)
}

fn gcd(a: u32, b: u32) -> u32 {
    if a == 0 { b } else { gcd(b % a, a) }
}
