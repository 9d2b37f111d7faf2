//! Reproduces torch's CPU random generator.

use crate::{Mt19937, double_word};

/// From this length on, torch draws 64 bits and changes its method, since 32 would be biased.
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

/// Every expected value was printed by torch 2.16.
#[cfg(test)]
mod tests {
    use super::*;

    fn ends(len: u32) -> Vec<u32> {
        let order = torch_randperm(len, 5);
        [&order[..3], &order[order.len() - 3..]].concat()
    }

    #[test]
    fn permutations_match() {
        assert_eq!(torch_randperm(10, 0), [4, 1, 7, 5, 3, 9, 0, 8, 6, 2]);
        assert_eq!(torch_randperm(10, (1 << 32) + 1234), [5, 4, 8, 2, 6, 9, 1, 7, 0, 3]);
        assert_eq!(ends(100_000), [53411, 99184, 41565, 82440, 5805, 57622]);
        assert!(torch_randperm(0, 0).is_empty());
    }

    #[test]
    #[ignore = "takes 860 MB and minutes"]
    fn permutations_match_on_both_sides_of_the_change_of_method() {
        let narrow = [94459959, 22248453, 89044632, 72828988, 150459666, 186880338];
        assert_eq!(ends(214_748_363), narrow);
        let wide = [91252029, 200188117, 89143689, 4461331, 91157322, 61735368];
        assert_eq!(ends(214_748_364), wide);
    }
}
