//! Repeats the same items for many epochs, each epoch in its own order.

use std::sync::Arc;

use crate::NumpyRandom;
use crate::keyed::{Key, Permutation};

/// Which item comes at each position of a run over many epochs.
#[derive(Clone, Debug)]
pub enum EpochOrder {
    /// Every epoch has this many items, in stored order.
    Stored(u64),
    /// Every epoch has this many items, shuffled by the key and the epoch number.
    Keyed(u64, Key),
    /// The items of a whole run, listed in advance.
    Listed(Arc<Vec<u32>>),
}

impl EpochOrder {
    /// NeMo's order for a run of `length`: NumPy's legacy generator shuffles each epoch of
    /// `num_items`, which must not be 0. Returns `None` if there is no memory for the list.
    pub fn numpy(num_items: u32, length: u32, seed: u32) -> Option<Self> {
        let (mut order, mut random) = (Vec::new(), NumpyRandom::new(seed));
        order.try_reserve_exact(length as usize).ok()?;
        while let missing @ 1.. = length as usize - order.len() {
            order.extend(random.permutation(num_items).into_iter().take(missing));
        }
        Some(Self::Listed(order.into()))
    }

    /// The item at `position`.
    #[inline]
    pub fn get(&self, position: u64) -> u64 {
        match *self {
            Self::Stored(len) => position % len,
            Self::Keyed(len, key) => {
                Permutation::new(len, key.with(position / len)).get(position % len)
            }
            Self::Listed(ref order) => order[position as usize].into(),
        }
    }
}
