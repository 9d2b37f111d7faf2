//! The merge loop of BPE, for many words at once.
//!
//! A word's next merge depends on a table lookup for the previous one, and lookups in a large table
//! miss the CPU cache. So each round makes one merge in every word and only notes the new pairs.
//! They are looked up together afterwards, by which time their memory has been fetched.

use bytemuck::Zeroable;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u32x16};

use super::merges::{Merges, NONE, Outcome, Pair};
use super::{Results, Token};
use crate::Losses;

const NUM_NODES: usize = 4096;
/// A word's nodes are a multiple of this many, so that vectors can scan them.
const LANES: usize = 16;
/// A word with more tokens is merged with a binary heap, because scanning takes quadratic time.
const MAX_TOKENS: usize = 255;

/// A token in a word's circular linked list. The list is closed by a sentinel node whose id is
/// [`NONE`], which never merges.
#[derive(Clone, Copy, Zeroable)]
struct Node {
    id: u32,
    end: u32,
    /// The token that results from merging this one with the next.
    merged: u32,
    previous: u16,
    next: u16,
}

/// A word's nodes.
#[derive(Clone, Copy, Zeroable)]
struct Span {
    first: u16,
    len: u16,
}

/// A pair of tokens that is queued for a lookup in the merge table.
#[derive(Clone, Copy, Zeroable)]
struct PendingPair {
    pair: Pair,
    /// The node of the left token. `position` is its index within its word.
    node: u16,
    position: u16,
}

#[derive(Zeroable)]
struct Space {
    nodes: [Node; NUM_NODES],
    /// For each node, `rank << 8 | position` of its merge with the next node, or all ones if there
    /// is none. So the minimum over a word is its leftmost merge of the lowest rank.
    orders: [u32; NUM_NODES],
    pending: [PendingPair; NUM_NODES],
    num_pending: usize,
}

pub(super) struct Merger {
    space: Box<Space>,
    num_nodes: usize,
    /// The number and first node of each word that was added.
    words: Vec<(usize, usize)>,
    /// The unfinished words: first those that fit in one SIMD vector, then the longer ones.
    active: [Vec<Span>; 2],
}

impl Default for Merger {
    fn default() -> Self {
        let space = bytemuck::zeroed_box();
        Self { space, num_nodes: 0, words: Vec::new(), active: Default::default() }
    }
}

impl Merger {
    /// Adds a word of at most `max_len` tokens to `results`. It is complete after [`Self::run`].
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        merges: &Merges,
        max_len: usize,
        tokens: impl Iterator<Item = Token>,
        losses: Losses,
        results: &mut Results,
    ) {
        if max_len > MAX_TOKENS {
            let mut tokens: Vec<_> = tokens.collect();
            let len = merges.merge_by_heap(&mut tokens);
            return results.push(&tokens[..len], losses);
        }
        let len = (max_len + 1).next_multiple_of(LANES);
        if self.num_nodes + len > NUM_NODES {
            self.run(merges, results);
        }
        let (space, first) = (&mut *self.space, self.num_nodes);
        for orders in space.orders[first..first + len].as_chunks_mut::<LANES>().0 {
            *orders = [NONE; LANES];
        }
        let (mut at, mut left) = (first, NONE);
        for Token { id, end } in tokens {
            let previous = at.wrapping_sub(1) as u16;
            *space.node(at as u16) = Node { id, end, merged: NONE, previous, next: at as u16 + 1 };
            if at > first {
                let position = (at - first - 1) as u16;
                match merges.get_dense(left, id) {
                    Some(outcome) => space.set_merge(previous, position, outcome),
                    None => space.enqueue(merges, Pair::new(left, id), previous, position),
                }
            }
            (at, left) = (at + 1, id);
        }
        *space.node(at as u16) = Node { id: NONE, ..Node::zeroed() };
        space.node(first as u16).previous = at as u16;
        self.num_nodes += len;
        self.active[usize::from(len > LANES)].push(Span { first: first as u16, len: len as u16 });
        self.words.push((results.words.len(), first));
        results.words.push((0..0, losses));
    }

    /// Merges the words that were added for as long as any pair can be, and writes their tokens.
    pub(super) fn run(&mut self, merges: &Merges, results: &mut Results) {
        dispatch!(Level::new(), simd => self.merge_all(simd, merges));
        for (number, first) in self.words.drain(..) {
            let start = results.tokens.len();
            let mut node = *self.space.node(first as u16);
            while node.id != NONE {
                results.tokens.push(Token { id: node.id, end: node.end });
                node = *self.space.node(node.next);
            }
            results.words[number].0 = start..results.tokens.len();
        }
        self.num_nodes = 0;
    }

    #[inline(always)]
    fn merge_all<S: Simd>(&mut self, simd: S, merges: &Merges) {
        let (space, [narrow, wide]) = (&mut *self.space, &mut self.active);
        while !narrow.is_empty() || !wide.is_empty() {
            space.look_up_pending(merges);
            space.merge_once::<S, false>(simd, merges, narrow);
            space.merge_once::<S, true>(simd, merges, wide);
        }
    }
}

impl Space {
    #[inline(always)]
    fn node(&mut self, index: u16) -> &mut Node {
        &mut self.nodes[usize::from(index) % NUM_NODES]
    }

    #[inline(always)]
    fn order(&mut self, index: u16) -> &mut u32 {
        &mut self.orders[usize::from(index) % NUM_NODES]
    }

    /// Queues a pair for lookup unless the Bloom filter rules it out, without a branch.
    #[inline(always)]
    fn enqueue(&mut self, merges: &Merges, pair: Pair, node: u16, position: u16) {
        self.pending[self.num_pending % NUM_NODES] = PendingPair { pair, node, position };
        self.num_pending += usize::from(merges.may_have(pair));
    }

    #[inline(always)]
    fn set_merge(&mut self, node: u16, position: u16, Outcome { rank, merged }: Outcome) {
        *self.order(node) = rank << 8 | u32::from(position) | (u32::from(rank == NONE) * 0xff);
        self.node(node).merged = merged;
    }

    #[inline(always)]
    fn look_up_pending(&mut self, merges: &Merges) {
        let count = std::mem::take(&mut self.num_pending);
        for queued in &self.pending[..count] {
            merges.prefetch(queued.pair);
        }
        for index in 0..count {
            let PendingPair { pair, node, position } = self.pending[index];
            self.set_merge(node, position, merges.search(pair));
        }
    }

    /// Makes the best merge of each word, and drops the words that have none.
    #[inline(always)]
    fn merge_once<S: Simd, const IS_WIDE: bool>(
        &mut self,
        simd: S,
        merges: &Merges,
        words: &mut Vec<Span>,
    ) {
        let mut bests = [0; NUM_NODES / LANES];
        let mut num_kept = 0;
        for index in 0..words.len() {
            let span = words[index];
            let len = if IS_WIDE { span.len.into() } else { LANES };
            let mut least = u32x16::splat(simd, NONE);
            for orders in self.orders[span.first.into()..][..len].as_chunks::<LANES>().0 {
                least = least.min(u32x16::from_slice(simd, orders));
            }
            let best = least.reduce_min();
            (words[num_kept], bests[num_kept]) = (span, best as u8);
            num_kept += usize::from(best != NONE);
        }
        words.truncate(num_kept);
        for (&Span { first, .. }, &position) in words.iter().zip(&bests) {
            let at = first + u16::from(position);
            let Node { merged: id, previous, next: right, .. } = *self.node(at);
            let Node { end, next, .. } = *self.node(right);
            let node = self.node(at);
            (node.id, node.end, node.next) = (id, end, next);
            self.node(next).previous = at;
            (*self.order(previous), *self.order(at), *self.order(right)) = (NONE, NONE, NONE);
            let (before, after) = (self.node(previous).id, self.node(next).id);
            self.enqueue(merges, Pair::new(before, id), previous, previous - first);
            self.enqueue(merges, Pair::new(id, after), at, position.into());
        }
    }
}
