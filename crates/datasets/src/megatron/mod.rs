//! megatron-core's sample order, index for index, with the same random draws but smaller tables.

mod blend;
mod rows;
mod targets;
mod windows;

use trainio_core::display::grouped;
use trainio_core::{Error, Progress, Result};

pub(crate) use self::blend::{Blend, normalize};
pub(crate) use self::rows::Rows;
pub(crate) use self::windows::Windows;
use crate::corpus::STEPS_PER_CHECK;

pub(crate) const VERSION: u32 = 1;

/// Swap partners are drawn and prefetched one block ahead, so that drawing hides memory latency. A
/// processor has at most about this many fetches in flight.
const DRAWS_PER_BLOCK: usize = 16;

/// A Fisher-Yates shuffle from the last item down. `draw` gets the position of the next item, and
/// fills in the swap partners of that item and those before it.
fn shuffle<T>(
    items: &mut [T],
    progress: &dyn Progress,
    mut draw: impl FnMut(usize, &mut [usize]),
) -> Result<()> {
    let (mut blocks, mut num_drawn) = ([[0; DRAWS_PER_BLOCK]; 2], 0);
    let [mut drawn, mut next] = blocks.each_mut();
    let mut last = items.len().saturating_sub(1);
    while last > 0 {
        let num_next = (last - num_drawn).min(DRAWS_PER_BLOCK);
        draw(last - num_drawn, &mut next[..num_next]);
        next.iter()
            .for_each(|&partner| trainio_cpu::prefetch(items.as_ptr().wrapping_add(partner)));
        for &partner in &drawn[..num_drawn] {
            items.swap(last, partner);
            last -= 1;
        }
        (drawn, next, num_drawn) = (next, drawn, num_next);
        if last % (STEPS_PER_CHECK as usize) < DRAWS_PER_BLOCK {
            progress.advance(0)?;
        }
    }
    Ok(())
}

/// Allocates a table for `count` entries, which this order must hold in memory to shuffle.
fn table_for<T>(count: u64, noun: &str) -> Result<Vec<T>> {
    let mut table = Vec::new();
    table.try_reserve_exact(count as usize).map_err(|_| too_many(count, noun))?;
    Ok(table)
}

fn too_many(count: u64, noun: &str) -> Error {
    Error::unsupported(format!("Megatron's order cannot index {} {noun}", grouped(count)))
        .with_hint("use the stable order, whose index does not grow with the run")
}
