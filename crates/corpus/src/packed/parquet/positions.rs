//! The `position_ids` column, encoded straight from the lengths of the samples.
//!
//! Positions rise by one, except where a sample starts. So every block of deltas declares 1 as
//! its least, and a miniblock without a start takes no bytes. One with a start takes 32 bits a
//! value, in which the step back wraps around. Those are zeros but for the start, and Snappy
//! removes them. The work and the size grow with the samples, hardly with the tokens.

use super::page::{BLOCK, MINIBLOCK, put_delta_header, put_signed};

/// Appends `0..length` for each of `lengths`, as `DELTA_BINARY_PACKED`.
pub fn put_positions(to: &mut Vec<u8>, lengths: &[i32]) {
    let num_values: usize = lengths.iter().map(|&length| length as usize).sum();
    put_delta_header(to, num_values, 0);
    // For each sample but the last: the number of the delta that follows it, and that delta less 1.
    let steps_back = lengths[..lengths.len() - 1].iter().scan(0, |end, &length| {
        *end += length as usize;
        Some((*end - 1, length.wrapping_neg()))
    });
    let mut steps_back = steps_back.peekable();
    for block_start in (0..num_values - 1).step_by(BLOCK) {
        put_signed(to, 1);
        let widths_start = to.len();
        to.extend([0; BLOCK / MINIBLOCK]);
        while let Some((at, offset)) = steps_back.next_if(|(at, _)| *at < block_start + BLOCK) {
            let width = &mut to[widths_start + (at - block_start) / MINIBLOCK];
            if std::mem::replace(width, 32) == 0 {
                to.extend([0; 4 * MINIBLOCK]);
            }
            let place = to.len() - 4 * (MINIBLOCK - at % MINIBLOCK);
            to[place..place + 4].copy_from_slice(&offset.to_le_bytes());
        }
    }
}
