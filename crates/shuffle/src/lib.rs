//! Seeded random generators and shuffles.
//!
//! [`NumpyRandom`], [`torch_randperm`] and the two Mersenne Twisters repeat other programs' draws
//! bit for bit, for output that must equal theirs. [`StableRandom`] is for trainio's own orders,
//! and [`keyed`] gives the item at any position of such an order without computing the rest.

mod epochs;
pub mod keyed;
mod numpy;
mod stable;
mod torch;

pub use epochs::EpochOrder;
pub use numpy::NumpyRandom;
/// C++'s `std::mt19937`: `new(seed)`, then `next_u32()`.
pub use rand_mt::Mt as Mt19937;
/// C++'s `std::mt19937_64`: `new(seed)`, then `next_u64()`.
pub use rand_mt::Mt64 as Mt19937_64;
pub use stable::StableRandom;
pub use torch::torch_randperm;

/// Two words as one number, the first in the high half, as both NumPy and torch join them.
fn double_word(twister: &mut Mt19937) -> u64 {
    let high = twister.next_u32();
    u64::from(high) << 32 | u64::from(twister.next_u32())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_twisters_give_the_10000th_values_that_the_cpp_standard_requires() {
        let (mut narrow, mut wide) = (Mt19937::new(5489), Mt19937_64::new(5489));
        let mut draws = std::iter::repeat_with(|| (narrow.next_u32(), wide.next_u64()));
        assert_eq!(draws.nth(9999), Some((4123659995, 9981545732273789042)));
    }
}
