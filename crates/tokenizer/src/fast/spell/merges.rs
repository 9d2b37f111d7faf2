//! The merge loop of BPE: a scan for short words, and a heap for long ones.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Token;
use crate::definition::Merge;

const NONE: u32 = u32::MAX;
/// The most tokens that are merged by scanning, which takes quadratic time.
const MAX_SCANNED: usize = 64;
/// Bytes have ids below this in most vocabularies.
const NUM_DENSE: u32 = 384;

/// What a pair of tokens becomes.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub rank: u32,
    merged: u32,
}

impl Outcome {
    pub const NONE: Self = Self { rank: NONE, merged: NONE };
}

#[derive(Clone, Copy)]
struct Slot {
    pair: u64,
    outcome: Outcome,
}

pub struct Merges {
    slots: Vec<Slot>,
    /// Eight bits per slot, set by hash. Most pairs have no merge, and this says so from a nearer
    /// cache than the slots can.
    filter: Vec<u8>,
    shift: u32,
    /// Every pair of low ids. Half of all lookups are of neighbouring letters, and here those share
    /// a few cache lines and need no branch.
    dense: Vec<Outcome>,
}

impl Merges {
    const FREE: u64 = u64::MAX;

    pub fn new(merges: &[Merge]) -> Self {
        let size = (merges.len() * 3 / 2 + 2).next_power_of_two();
        let slots = vec![Slot { pair: Self::FREE, outcome: Outcome::NONE }; size];
        let dense = vec![Outcome::NONE; NUM_DENSE.pow(2) as usize];
        let mut table = Self { slots, filter: vec![0; size], shift: 61 - size.ilog2(), dense };
        for &Merge { left, right, merged, rank } in merges {
            if left.max(right) < NUM_DENSE {
                table.dense[(left * NUM_DENSE + right) as usize] = Outcome { rank, merged };
            }
            let (pair, mut index, bit) = table.locate(left, right);
            table.filter[index] |= bit;
            while ![Self::FREE, pair].contains(&table.slots[index].pair) {
                index = (index + 1) & (size - 1);
            }
            table.slots[index] = Slot { pair, outcome: Outcome { rank, merged } };
        }
        table
    }

    #[inline(always)]
    fn locate(&self, left: u32, right: u32) -> (u64, usize, u8) {
        let pair = u64::from(left) << 32 | u64::from(right);
        let hash = pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        (pair, (hash >> 3) as usize, 1 << (hash & 7))
    }

    #[inline(always)]
    pub fn get(&self, left: u32, right: u32) -> Outcome {
        let (pair, mut index, bit) = self.locate(left, right);
        if self.filter[index] & bit == 0 {
            return Outcome::NONE;
        }
        loop {
            let slot = self.slots[index];
            if slot.pair == pair || slot.pair == Self::FREE {
                return slot.outcome;
            }
            index = (index + 1) & (self.slots.len() - 1);
        }
    }

    /// Merges `tokens[first..]` for as long as any pair can be.
    pub fn apply(&self, tokens: &mut Vec<Token>, first: usize) {
        let word = &mut tokens[first..];
        let len = match word.len() {
            0..=1 => return,
            2..=8 => self.scan::<8>(word),
            9..=16 => self.scan::<16>(word),
            17..=MAX_SCANNED => self.scan::<MAX_SCANNED>(word),
            _ => self.queue(word),
        };
        tokens.truncate(first + len);
    }

    /// Moves the merged tokens to the front, and returns their number.
    fn scan<const N: usize>(&self, word: &mut [Token]) -> usize {
        // A rank above a position, so that the least is the leftmost of the best.
        let candidate = |outcome: Outcome, at: usize| (outcome.rank << 6 | at as u32) as i32;
        let order = |candidate: i32| candidate & i32::MAX;
        const DONE: i32 = i32::MAX - 63;
        let (mut candidates, mut merged) = ([i32::MAX; N], [0; N]);
        for (at, pair) in word.windows(2).enumerate() {
            let (left, right) = (pair[0].id, pair[1].id);
            let outcome = match left.max(right) < NUM_DENSE {
                true => self.dense[(left * NUM_DENSE + right) as usize],
                false => self.get(left, right),
            };
            (candidates[at], merged[at]) = (order(candidate(outcome, at)), outcome.merged);
        }
        let mut alive = u64::MAX >> (64 - word.len());
        loop {
            let best = candidates.iter().fold(i32::MAX, |best, &it| best.min(it));
            if best >= DONE {
                break;
            }
            let at = best as usize % N;
            let after = alive & !1 << at;
            let right = after.trailing_zeros() as usize % N;
            let id = merged[at];
            word[at] = Token { id, end: word[right].end };
            alive ^= 1 << right;
            candidates[right] = i32::MAX;
            let next = word.get((after ^ 1 << right).trailing_zeros() as usize);
            let outcome = next.map_or(Outcome::NONE, |next| self.get(id, next.id));
            (candidates[at], merged[at]) = (order(candidate(outcome, at)), outcome.merged);
            if let Some(left) = (alive & !(u64::MAX << at)).checked_ilog2() {
                let left = left as usize % N;
                let outcome = self.get(word[left].id, id);
                (candidates[left], merged[left]) =
                    (order(candidate(outcome, left)), outcome.merged);
            }
        }
        let mut len = 0;
        while alive != 0 {
            word[len] = word[alive.trailing_zeros() as usize];
            alive &= alive - 1;
            len += 1;
        }
        len
    }

    /// The same in time `n log n`.
    #[cold]
    fn queue(&self, word: &mut [Token]) -> usize {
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
