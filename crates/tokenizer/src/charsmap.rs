//! SentencePiece's compiled normalization rules: a Darts double array over replacement strings.

use trainio_core::Result;

use crate::files::damaged;

const IS_VALUE: u32 = 1 << 31;
const HAS_VALUE: u32 = 1 << 8;

pub(crate) struct Charsmap {
    units: Vec<u32>,
    /// The replacement strings, each terminated by a NUL.
    replacements: String,
}

impl Charsmap {
    /// Checks every link, so that neither our lookups nor the reference's can go out of bounds.
    pub(crate) fn new(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (&size, rest) = bytes.split_first_chunk()?;
            let (units, replacements) = rest.split_at_checked(u32::from_le_bytes(size) as usize)?;
            let (units, []) = units.as_chunks() else { return None };
            let units = units.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
            Some(Self { units, replacements: str::from_utf8(replacements).ok()?.to_owned() })
        };
        read().filter(Self::is_sound).ok_or_else(|| damaged("its normalization rules are damaged"))
    }

    fn is_sound(&self) -> bool {
        let is_sound = |(at, &unit): (usize, &u32)| {
            if unit & IS_VALUE != 0 {
                return at > 0 && self.replacements.is_char_boundary((unit ^ IS_VALUE) as usize);
            }
            let children = children(at, unit);
            children | 0xff < self.units.len()
                && (unit & HAS_VALUE == 0 || self.units[children] & IS_VALUE != 0)
        };
        !self.units.is_empty() && self.units.iter().enumerate().all(is_sound)
    }

    /// The length of the longest prefix of `text` that has a rule, and its replacement.
    #[inline]
    pub(crate) fn longest(&self, text: &str) -> Option<(usize, &str)> {
        let (mut at, mut found) = (children(0, self.units[0]), None);
        for (index, byte) in text.bytes().enumerate() {
            at ^= byte as usize;
            let unit = self.units[at];
            if unit & (IS_VALUE | 0xff) != u32::from(byte) {
                break;
            }
            at = children(at, unit);
            if unit & HAS_VALUE != 0 && text.is_char_boundary(index + 1) {
                found = Some((index + 1, self.units[at] ^ IS_VALUE));
            }
        }
        let (len, start) = found?;
        Some((len, self.replacements[start as usize..].split('\0').next()?))
    }
}

fn children(at: usize, unit: u32) -> usize {
    at ^ ((unit as usize >> 10) << ((unit & 1 << 9) >> 6))
}
