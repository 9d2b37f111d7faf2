//! Sixty-four bytes of text as bit masks: bit `i` tells of byte `i`.

pub const BLOCK: usize = 64;

#[derive(Clone, Copy)]
pub struct Block<'a>(pub &'a [u8; BLOCK]);

impl Block<'_> {
    #[inline(always)]
    pub fn equal(self, byte: u8) -> u64 {
        self.between(byte, byte)
    }

    #[inline(always)]
    pub fn non_ascii(self) -> u64 {
        self.between(0x80, 0xff)
    }

    #[inline(always)]
    pub fn whitespace(self) -> u64 {
        self.between(b'\t', b'\r') | self.equal(b' ')
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn between(self, first: u8, last: u8) -> u64 {
        use std::arch::x86_64::*;
        let mut mask = 0;
        for (index, &lane) in self.0.as_chunks::<16>().0.iter().enumerate() {
            // SAFETY: SSE2 is part of every x86-64 processor.
            let bits = unsafe {
                let offset = _mm_sub_epi8(bytemuck::cast(lane), _mm_set1_epi8(first as i8));
                let clamped = _mm_min_epu8(offset, _mm_set1_epi8((last - first) as i8));
                _mm_movemask_epi8(_mm_cmpeq_epi8(offset, clamped))
            };
            mask |= u64::from(bits as u16) << (16 * index);
        }
        mask
    }

    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    pub fn between(self, first: u8, last: u8) -> u64 {
        self.between_portably(first, last)
    }

    /// The compiler vectorises the comparison, and a multiplication gathers eight flags at a time.
    #[cfg(any(test, not(target_arch = "x86_64")))]
    #[inline(always)]
    fn between_portably(self, first: u8, last: u8) -> u64 {
        let flags = self.0.map(|byte| u8::from(byte.wrapping_sub(first) <= last - first));
        let gather = |&eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        flags.as_chunks::<8>().0.iter().rev().fold(0, |mask, eight| mask << 8 | gather(eight))
    }
}

/// The positions of the set bits, lowest first.
#[inline(always)]
pub fn positions(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

/// The first bit of each run.
#[inline(always)]
pub fn run_starts(mask: u64) -> u64 {
    mask & !(mask << 1)
}

/// The bits below `position`, which may be 64 or more.
#[inline(always)]
pub fn below(position: usize) -> u64 {
    bit(position).wrapping_sub(1)
}

/// One bit, or none if `position` is beyond the block.
#[inline(always)]
pub fn bit(position: usize) -> u64 {
    1u64.unbounded_shl(position as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn both_forms_mark_the_bytes_in_range(bytes: [u8; BLOCK], a: u8, b: u8) {
            let (first, last) = (a.min(b), a.max(b));
            let inside = (0..BLOCK).filter(|&at| (first..=last).contains(&bytes[at]));
            let expected: u64 = inside.map(bit).sum();
            prop_assert_eq!(Block(&bytes).between(first, last), expected);
            prop_assert_eq!(Block(&bytes).between_portably(first, last), expected);
        }
    }
}
