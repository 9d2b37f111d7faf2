//! Names the patterns that a text may hold, from the short pieces that they share with it.

use std::collections::HashSet;
use std::ops::Range;

use super::pattern::Pattern;

const PIECE_BYTES: usize = 12;
/// Every piece of a pattern is in the index, so only every fourth piece of a text is looked up.
const STRIDE: usize = 4;
/// A piece that more patterns have, such as `HOWMANYTIMES`, says too little to be worth a look.
const MAX_PATTERNS_PER_PIECE: usize = 16;
/// A pattern is compared if a text has one in so many of the pieces that an exact copy would give.
const HITS_DIVISOR: usize = 8;

pub(super) struct Index {
    /// Sorted. Each has the hash of a piece in its high half, and a pattern in its low half.
    entries: Vec<u64>,
    /// For each value of a hash's high bits: two bits of a Bloom filter for each such piece.
    filter: Vec<u64>,
    /// For each value of those bits, its first entry.
    starts: Vec<u32>,
    shift: u32,
    /// For each pattern, how many of its pieces a text must have.
    num_needed: Vec<u32>,
}

fn hash(piece: &[u8]) -> u32 {
    let (Some(head), Some(tail)) = (piece.first_chunk(), piece.last_chunk()) else { return 0 };
    let mixed = u64::from_le_bytes(*head).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    ((mixed ^ u64::from_le_bytes(*tail)).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32
}

fn filter_bits(hash: u32) -> u64 {
    1 << (hash & 63) | 1 << (hash >> 6 & 63)
}

impl Index {
    pub(super) fn new(patterns: &[Pattern]) -> Self {
        let pieces = |number: usize| {
            let pattern = &patterns[number];
            let letters = if pattern.is_short() { "" } else { &pattern.letters };
            letters.as_bytes().windows(PIECE_BYTES).map(hash)
        };
        let of_pattern = |at| pieces(at).map(move |piece| u64::from(piece) << 32 | at as u64);
        let mut entries: Vec<u64> = (0..patterns.len()).flat_map(of_pattern).collect();
        entries.sort_unstable();
        entries.dedup();
        let groups = entries.chunk_by(|a, b| a >> 32 == b >> 32);
        let common = groups.filter(|group| group.len() > MAX_PATTERNS_PER_PIECE);
        let common: HashSet<u32, foldhash::fast::RandomState> =
            common.map(|group| (group[0] >> 32) as u32).collect();

        // The rare pieces of each pattern that an exact copy is sure to have looked up.
        let num_sure = |number| {
            let count = |(sure, run): (usize, usize), piece| match common.contains(&piece) {
                true => (sure, 0),
                false => (sure + usize::from((run + 1) % STRIDE == 0), run + 1),
            };
            pieces(number).fold((0, 0), count).0
        };
        let num_sure: Vec<usize> = (0..patterns.len()).map(num_sure).collect();
        // A pattern without those is found by its common pieces.
        entries.retain(|&it| {
            num_sure[it as u32 as usize] == 0 || !common.contains(&((it >> 32) as u32))
        });
        let needed = |(number, &sure): (usize, &usize)| match sure {
            0 => (pieces(number).count() / STRIDE / 2).max(1) as u32,
            sure => (sure / HITS_DIVISOR).max(1) as u32,
        };
        let num_needed = num_sure.iter().enumerate().map(needed).collect();

        let num_buckets = (entries.len() / 4).clamp(2, 1 << 30).next_power_of_two();
        let shift = u32::BITS - num_buckets.ilog2();
        let (mut filter, mut starts) = (vec![0; num_buckets], vec![0; num_buckets + 1]);
        for piece in entries.iter().map(|entry| (entry >> 32) as u32) {
            filter[(piece >> shift) as usize] |= filter_bits(piece);
            starts[(piece >> shift) as usize + 1] += 1;
        }
        (0..num_buckets).for_each(|bucket| starts[bucket + 1] += starts[bucket]);
        Self { entries, filter, starts, shift, num_needed }
    }

    /// Calls `compare` with each pattern that `letters` may hold, and the window in which it would
    /// lie. Once that returns true, the pattern is not given again. `hits` is room to work in.
    pub(super) fn candidates(
        &self,
        letters: &[u8],
        patterns: &[Pattern],
        hits: &mut Vec<(u32, u32)>,
        mut compare: impl FnMut(&Pattern, Range<usize>) -> bool,
    ) {
        hits.clear();
        for (at, piece) in (0..).zip(letters.windows(PIECE_BYTES).step_by(STRIDE).map(hash)) {
            let (bucket, bits) = ((piece >> self.shift) as usize, filter_bits(piece));
            if self.filter[bucket] & bits == bits {
                let entries = self.starts[bucket] as usize..self.starts[bucket + 1] as usize;
                let found = self.entries[entries].iter().filter(|&&it| (it >> 32) as u32 == piece);
                hits.extend(found.map(|&entry| (entry as u32, at)));
            }
        }
        hits.sort_unstable();
        for hits in hits.chunk_by(|a, b| a.0 == b.0) {
            let pattern = &patterns[hits[0].0 as usize];
            let (reach, mut done) = (pattern.letters.len() + pattern.max_edits, 0);
            for group in hits.windows(self.num_needed[hits[0].0 as usize] as usize) {
                let [first, last] =
                    [group[0], group[group.len() - 1]].map(|it| it.1 as usize * STRIDE);
                if first < done || last - first > reach {
                    continue;
                }
                // The window holds every match that has a piece from `first` to `done`.
                done = first + reach;
                if compare(pattern, first.saturating_sub(reach)..letters.len().min(done + reach)) {
                    break;
                }
            }
        }
    }
}
