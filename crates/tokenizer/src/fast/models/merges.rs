//! The merges of a BPE model, and the merge loop for a very long word.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytemuck::Zeroable;

use super::Token;
use super::filter::{Filter, scramble};
use crate::definition::Merge;
use crate::fast::pages::Pages;

/// Stands for a missing token or a missing rank.
pub(super) const NONE: u32 = u32::MAX;
const NUM_DENSE: usize = 256;

/// What a pair of tokens becomes.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Outcome {
    pub rank: u32,
    pub merged: u32,
}

impl Outcome {
    pub(super) const NONE: Self = Self { rank: NONE, merged: NONE };
}

/// The ids of two neighbouring tokens.
#[derive(Clone, Copy, Default, PartialEq, Eq, Zeroable)]
pub(super) struct Pair(u64);

impl Pair {
    const FREE: Self = Self(u64::MAX);

    #[inline(always)]
    pub(super) fn new(left: u32, right: u32) -> Self {
        Self(u64::from(left) << 32 | u64::from(right))
    }
}

#[derive(Clone, Copy, Zeroable)]
struct Slot {
    pair: Pair,
    outcome: Outcome,
}

pub(super) struct Merges {
    slots: Pages<Slot>,
    shift: u32,
    /// Most pairs have no merge. This filter shows that, and is small enough to stay in a faster
    /// CPU cache than the slots.
    filter: Filter,
    /// A direct table for all pairs of the 256 ids from `first_dense` on, which are the byte
    /// tokens. A word starts as bytes, and the pairs that occur in real text share a few cache
    /// lines here.
    dense: Vec<Outcome>,
    first_dense: u32,
}

impl Merges {
    pub(super) fn new(merges: &[Merge], first_dense: u32) -> Self {
        let size = (merges.len() * 3 / 2 + 2).next_power_of_two();
        let mut table = Self {
            slots: Pages::new(size),
            shift: 64 - size.ilog2(),
            filter: Filter::new(merges.len(), 6),
            dense: vec![Outcome::NONE; NUM_DENSE * NUM_DENSE],
            first_dense,
        };
        table.slots.fill(Slot { pair: Pair::FREE, outcome: Outcome::NONE });
        for (number, &Merge { left, right, merged, rank }) in merges.iter().enumerate() {
            if let Some(later) = merges.get(number + 16) {
                table.prefetch(Pair::new(later.left, later.right));
            }
            let (pair, outcome) = (Pair::new(left, right), Outcome { rank, merged });
            if let Some(index) = table.dense_index(left, right) {
                table.dense[index] = outcome;
            }
            table.filter.insert(pair.0);
            let index = table.find(pair);
            table.slots[index] = Slot { pair, outcome };
        }
        table
    }

    #[inline(always)]
    fn dense_index(&self, left: u32, right: u32) -> Option<usize> {
        let [left, right] = [left, right].map(|id| id.wrapping_sub(self.first_dense) as usize);
        (left | right < NUM_DENSE).then(|| left * NUM_DENSE + right)
    }

    /// The result for a pair that is in the dense table.
    #[inline(always)]
    pub(super) fn get_dense(&self, left: u32, right: u32) -> Option<Outcome> {
        self.dense_index(left, right).map(|index| self.dense[index])
    }

    #[inline(always)]
    pub(super) fn may_have(&self, pair: Pair) -> bool {
        self.filter.may_contain(pair.0)
    }

    #[inline(always)]
    fn home(&self, pair: Pair) -> usize {
        (scramble(pair.0) >> self.shift) as usize
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, pair: Pair) {
        trainio_cpu::prefetch(self.slots.as_ptr().wrapping_add(self.home(pair)));
    }

    /// The slot that holds `pair`, or the free one where it belongs.
    #[inline(always)]
    fn find(&self, pair: Pair) -> usize {
        let (slots, mut index) = (&*self.slots, self.home(pair));
        while slots[index].pair != pair && slots[index].pair != Pair::FREE {
            index = (index + 1) & (slots.len() - 1);
        }
        index
    }

    /// Looks a pair up in the hash table, without checking the filter first.
    #[inline(always)]
    pub(super) fn search(&self, pair: Pair) -> Outcome {
        self.slots[self.find(pair)].outcome
    }

    fn get(&self, left: u32, right: u32) -> Outcome {
        let pair = Pair::new(left, right);
        if self.may_have(pair) { self.search(pair) } else { Outcome::NONE }
    }

    /// Merges a word of any length in time `n log n`. Moves the merged tokens to the front, and
    /// returns their number.
    #[cold]
    pub(super) fn merge_by_heap(&self, word: &mut [Token]) -> usize {
        let len = word.len() as u32;
        let mut links: Vec<_> = (0..len).map(|at| (at.wrapping_sub(1), at + 1)).collect();
        let outcome = |word: &[Token], left: u32, right: u32| {
            let pair = word.get(left as usize).zip(word.get(right as usize));
            pair.map_or(Outcome::NONE, |(left, right)| self.get(left.id, right.id))
        };
        let entry = |rank: u32, at: u32| {
            (rank != NONE).then_some(Reverse(u64::from(rank) << 32 | u64::from(at)))
        };
        let mut heap: BinaryHeap<_> =
            (0..len).filter_map(|at| entry(outcome(word, at, at + 1).rank, at)).collect();
        while let Some(Reverse(best)) = heap.pop() {
            let at = best as u32;
            let (left, right) = links[at as usize];
            let Outcome { rank, merged } = outcome(word, at, right);
            if rank != (best >> 32) as u32 {
                continue;
            }
            word[at as usize] = Token { id: merged, end: word[right as usize].end };
            word[right as usize].id = NONE;
            let next = std::mem::replace(&mut links[right as usize].1, NONE);
            links[at as usize].1 = next;
            if let Some(link) = links.get_mut(next as usize) {
                link.0 = at;
            }
            heap.extend(entry(outcome(word, left, at).rank, left));
            heap.extend(entry(outcome(word, at, next).rank, at));
        }
        let mut len = 0;
        for at in 0..word.len() {
            word[len] = word[at];
            len += usize::from(word[at].id != NONE);
        }
        len
    }
}
