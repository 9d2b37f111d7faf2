//! Finds packs that some optimal layout must contain, by Martello and Toth's dominance rule.
//!
//! The other samples in a sample's pack can be swapped for a single partner that is at least as
//! long as their sum. So it is optimal to pair a sample with the longest partner that fits, if that
//! fills the pack exactly or if no two other samples would fit. Where packs hold few samples, this
//! halves the number of lengths left to search.

use super::layout::Layout;
use super::stock::Stock;

/// Takes such packs from `stock`. The optimal number of packs for `stock` falls by exactly the
/// number taken.
pub(super) fn take_forced(stock: &mut Stock, pack_size: u32) -> Layout {
    let mut layout = Layout::default();
    for class in (0..stock.sizes().len() as u32).rev() {
        let room = pack_size - stock.size(class);
        while stock.count(class) > 0 {
            let partner = stock.partner(class, room);
            let has_room_for_two = stock.shortest().is_some_and(|c| stock.size(c) <= room / 2);
            if has_room_for_two && partner.is_some_and(|partner| stock.size(partner) < room) {
                break;
            }
            let pattern: Vec<u32> = [class].into_iter().chain(partner).collect();
            pattern.iter().for_each(|&class| stock.take(class, 1));
            let repeats = stock.repeat(&pattern, u32::MAX);
            layout.push(pattern, repeats);
        }
    }
    layout
}
