//! Sixty-four bytes of text as bit masks: bit `i` describes byte `i`.

use fearless_simd::prelude::*;
use fearless_simd::u8x64;

pub(super) const BLOCK: usize = 64;
/// The length of a block plus the remaining bytes of a character that starts in its last byte.
pub(super) const WINDOW: usize = BLOCK + 3;

#[derive(Clone, Copy)]
pub(super) struct Block<S: Simd>(u8x64<S>);

impl<S: Simd> Block<S> {
    /// The first [`BLOCK`] of `bytes`.
    #[inline(always)]
    pub(super) fn new(simd: S, bytes: &[u8]) -> Self {
        Self(u8x64::from_slice(simd, &bytes[..BLOCK]))
    }

    #[inline(always)]
    pub(super) fn simd(self) -> S {
        self.0.simd
    }

    #[inline(always)]
    pub(super) fn equal(self, byte: u8) -> u64 {
        self.0.simd_eq(byte).to_bitmask()
    }

    #[inline(always)]
    pub(super) fn between(self, first: u8, last: u8) -> u64 {
        (self.0 - first).simd_le(last - first).to_bitmask()
    }

    #[inline(always)]
    pub(super) fn non_ascii(self) -> u64 {
        self.0.simd_ge(0x80).to_bitmask()
    }

    /// The bytes of a character other than its first.
    #[inline(always)]
    pub(super) fn continuations(self) -> u64 {
        self.between(0x80, 0xbf)
    }

    #[inline(always)]
    pub(super) fn whitespace(self) -> u64 {
        self.between(b'\t', b'\r') | self.equal(b' ')
    }

    /// The ASCII characters that are visible, and neither letters nor digits.
    #[inline(always)]
    pub(super) fn punctuation(self) -> u64 {
        self.between(b'!', b'/')
            | self.between(b':', b'@')
            | self.between(b'[', b'`')
            | self.between(b'{', b'~')
    }
}

/// The first [`WINDOW`] bytes of `text`. A text that is too short is copied to `spare`, and padded
/// with a byte that UTF-8 never has.
#[inline(always)]
pub(super) fn window<'a>(text: &'a [u8], spare: &'a mut [u8; WINDOW]) -> &'a [u8; WINDOW] {
    if let Some(window) = text.first_chunk() {
        return window;
    }
    spare.fill(0xff);
    spare[..text.len()].copy_from_slice(text);
    spare
}

/// The positions of the set bits, lowest first.
#[inline(always)]
pub(super) fn positions(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

/// The first bit of each run.
#[inline(always)]
pub(super) fn run_starts(mask: u64) -> u64 {
    mask & !(mask << 1)
}

/// The bits below `position`, which may be 64 or more.
#[inline(always)]
pub(super) fn below(position: usize) -> u64 {
    bit(position).wrapping_sub(1)
}

/// One bit, or none if `position` is beyond the block.
#[inline(always)]
pub(super) fn bit(position: usize) -> u64 {
    1u64.unbounded_shl(position as u32)
}

/// Extends each bit of `seeds` upwards to the end of its run of ones in `runs`. `seeds` must be a
/// subset of `runs`.
#[inline(always)]
pub(super) fn spread_up(seeds: u64, runs: u64) -> u64 {
    seeds | runs & !runs.wrapping_add(seeds)
}

/// Extends each bit of `seeds` downwards through the adjacent ones in `runs`.
#[inline(always)]
pub(super) fn spread_down(mut seeds: u64, mut runs: u64) -> u64 {
    for distance in [1, 2, 4, 8, 16, 32] {
        seeds |= runs & seeds >> distance;
        runs &= runs >> distance;
    }
    seeds
}

/// The first bit of each run, the fourth, and so on.
#[inline(always)]
pub(super) fn every_third(runs: u64) -> u64 {
    let (mut all, mut latest) = (0, run_starts(runs));
    while latest != 0 {
        all |= latest;
        latest = latest << 3 & runs & runs << 1 & runs << 2;
    }
    all
}
