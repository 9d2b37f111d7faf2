//! Packs that some best layout is sure to contain, by Martello and Toth's dominance rule.
//!
//! Whatever else shares a sample's pack can swap places with one partner that is at least as long
//! as all of it together. So a sample takes the longest partner that fits, if that fills the pack
//! or if no two others would fit. Where packs are small, this halves the lengths left to search.

use super::layout::Layout;
use super::stock::Stock;

/// Takes such packs from `stock`. The optimum of what is left falls by exactly their number.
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
