//! megatron-core's order, index for index. The draws are its own; the tables are smaller.

mod blend;
mod rows;
mod windows;

use trainio_core::display::grouped;
use trainio_core::{Error, Progress, Result};

pub use self::blend::{Blend, normalize};
pub use self::rows::Rows;
pub use self::windows::Windows;

pub const VERSION: u32 = 1;

/// Draws made ahead of their swaps, so that the swaps' cache misses overlap.
const DRAWS_PER_BLOCK: usize = 2048;

/// Fisher and Yates' shuffle from the last item down. `draw` gets the place of the next item, and
/// fills in the partners of that one and those before it.
fn shuffle<T>(
    items: &mut [T],
    progress: &dyn Progress,
    mut draw: impl FnMut(usize, &mut [usize]),
) -> Result<()> {
    let mut partners = [0; DRAWS_PER_BLOCK];
    let mut last = items.len().saturating_sub(1);
    while last > 0 {
        let partners = &mut partners[..last.min(DRAWS_PER_BLOCK)];
        draw(last, partners);
        for &partner in &*partners {
            items.swap(last, partner);
            last -= 1;
        }
        progress.advance(0)?;
    }
    Ok(())
}

/// Room for a table with `count` entries, which this order holds in memory to shuffle them.
fn table_for<T>(count: u64, noun: &str) -> Result<Vec<T>> {
    let mut table = Vec::new();
    table.try_reserve_exact(count as usize).map_err(|_| too_many(count, noun))?;
    Ok(table)
}

fn too_many(count: u64, noun: &str) -> Error {
    Error::unsupported(format!("Megatron's order cannot index {} {noun}", grouped(count)))
        .with_hint("use the stable order, whose index does not grow with the run")
}
