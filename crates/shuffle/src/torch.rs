//! torch's draws on a CPU.

use crate::{Mt19937, double_word};

/// From this length on, torch finds 32 bits too few for an even draw and changes its method.
const MIN_WIDE_LEN: u32 = u32::MAX / 20;

/// `torch.randperm(len, generator=torch.Generator().manual_seed(seed))`.
pub fn torch_randperm(len: u32, seed: u64) -> Vec<u32> {
    // torch ignores the high half of the seed.
    let mut twister = Mt19937::new(seed as u32);
    let mut order: Vec<u32> = (0..len).collect();
    if len < MIN_WIDE_LEN {
        for first in 0..len.saturating_sub(1) {
            order.swap(first as usize, (first + twister.next_u32() % (len - first)) as usize);
        }
    } else {
        for last in 0..u64::from(len) {
            order.swap(last as usize, (double_word(&mut twister) % (last + 1)) as usize);
        }
    }
    order
}
