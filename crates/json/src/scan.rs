//! Scans and unescapes the contents of JSON strings with SIMD.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, u8x16, u8x64};

/// The first quote, backslash or control code at or after `at`, or else the end of `bytes`.
#[inline]
pub fn next_special(bytes: &[u8], mut at: usize) -> usize {
    // Most strings are short, so it would not pay to ask for wider vectors.
    while let Some(block) = bytes[at..].first_chunk::<16>() {
        let mask = dispatch!(Level::baseline(), simd => {
            let bytes = u8x16::from_slice(simd, block);
            (bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.simd_le(0x1f)).to_bitmask()
        });
        if mask != 0 {
            return at + mask.trailing_zeros() as usize;
        }
        at += block.len();
    }
    at + bytes[at..].iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}

/// Appends the text from `at` on, with the common escapes such as `\n` replaced, and returns the
/// offset at which it stopped. It stops at any other special byte, and up to 64 bytes before the
/// end of `text`.
pub(crate) fn unescape_short(level: Level, text: &str, at: usize, unescaped: &mut String) -> usize {
    assert!(text.is_char_boundary(at));
    // SAFETY: the bytes of `text` are appended in order from the start of a character, and only
    // ASCII is left out or put in. The bytes of an incomplete last character are removed again.
    let bytes = unsafe { unescaped.as_mut_vec() };
    let end = dispatch!(level, simd => copy_blocks(simd, text.as_bytes(), at, bytes));
    let whole = text.floor_char_boundary(end);
    bytes.truncate(bytes.len() - (end - whole));
    whole
}

#[inline(always)]
fn copy_blocks<S: Simd>(simd: S, text: &[u8], mut at: usize, to: &mut Vec<u8>) -> usize {
    while let Some(block) = text[at..].first_chunk::<64>() {
        let bytes = u8x64::from_slice(simd, block);
        let (backslashes, quotes) =
            (bytes.simd_eq(b'\\').to_bitmask(), bytes.simd_eq(b'"').to_bitmask());
        let escapes = escape_starts(backslashes);
        let (mut known, mut replaced) =
            (backslashes | quotes | bytes.simd_eq(b'/').to_bitmask(), bytes);
        for (letter, byte) in [(b'n', b'\n'), (b't', b'\t'), (b'r', b'\r')] {
            let is_letter = bytes.simd_eq(letter);
            known |= is_letter.to_bitmask();
            replaced = is_letter.select(u8x64::splat(simd, byte), replaced);
        }
        let replaced = mask8x64::from_bitmask(simd, escapes << 1).select(replaced, bytes);
        // A backslash in the last byte also stops the copy, because its letter is in the next
        // block.
        let stops =
            quotes & !(escapes << 1) | bytes.simd_le(0x1f).to_bitmask() | escapes & !(known >> 1);
        let num_read = stops.trailing_zeros();
        let num_escapes = escapes.unbounded_shl(64 - num_read).count_ones();
        // Appending a whole block and taking back the excess is faster than a call to `memcpy`.
        let len = to.len() + (num_read - num_escapes) as usize;
        to.extend_from_slice(replaced.compress(mask8x64::from_bitmask(simd, !escapes)).as_slice());
        to.truncate(len);
        at += num_read as usize;
        if num_read < 63 {
            break;
        }
    }
    at
}

/// The backslashes that start an escape. In `\\`, the second one is escaped and starts none.
#[inline(always)]
fn escape_starts(mut backslashes: u64) -> u64 {
    loop {
        let firsts_of_pairs = backslashes & !(backslashes << 1) & backslashes >> 1;
        if firsts_of_pairs == 0 {
            return backslashes;
        }
        backslashes &= !(firsts_of_pairs << 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[test]
    fn the_search_finds_the_first_special_byte() {
        for (byte, at) in (0..=255).flat_map(|byte| (0..40).map(move |at| (byte, at))) {
            let mut bytes = [0xa2; 41];
            (bytes[at], bytes[at + 1]) = (byte, b'"');
            let expected = if matches!(byte, b'"' | b'\\' | ..0x20) { at } else { at + 1 };
            assert_eq!(next_special(&bytes, 0), expected);
        }
    }

    proptest! {
        #[test]
        fn short_escapes_are_read_as_serde_reads_them(
            parts in prop::collection::vec(
                select(&[
                    "a", "plain words", "é", "中文", "😀", "n",
                    r"\n", r"\t", r"\r", r"\\", r#"\""#, r"\/",
                ][..]),
                0..200,
            ),
            stop in select(&["\"", "\n", r"\u0041", r"\x"][..]),
            padding in 0..200_usize,
        ) {
            let body = parts.concat();
            let text = format!("{body}{stop}{}", " ".repeat(padding));
            for level in [Level::baseline(), Level::new()] {
                let mut unescaped = String::new();
                let end = unescape_short(level, &text, 0, &mut unescaped);
                let expected: String = serde_json::from_str(&format!("\"{}\"", &text[..end]))?;
                prop_assert_eq!(unescaped.as_bytes(), expected.as_bytes());
                prop_assert!(end == body.len() || end < body.len() && end + 67 > text.len());
            }
        }
    }
}
