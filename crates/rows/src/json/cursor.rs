//! The tokens of JSON text. Both the full parse and the search for texts are built on these.

use std::ops::Range;

use super::{Cause, Fault};
use crate::MAX_DEPTH;

pub(super) type Step<T> = Result<T, Fault>;

/// A value that is neither a string nor a container.
pub(super) enum Scalar<'a> {
    Null,
    Bool(bool),
    Integer(&'a str),
    Float(&'a str),
    /// `NaN` or an infinity, as Python writes them.
    NotFinite,
}

pub(super) struct Cursor<'a> {
    pub text: &'a str,
    pub at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    pub fn fault<T>(&self, cause: Cause) -> Step<T> {
        Err(Fault { at: self.at, cause })
    }

    #[inline]
    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.byte() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    /// Moves past white space, and returns the byte after it.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.byte() {
            self.at += 1;
        }
        self.byte()
    }

    pub fn finish(&mut self) -> Step<()> {
        match self.peek() {
            None => Ok(()),
            Some(_) => self.fault(Cause::Expected("the end of the row")),
        }
    }

    /// From an opening bracket, calls `item` at each item up to the bracket `close`.
    #[inline]
    pub fn items(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Step<()>) -> Step<()> {
        if self.depth == MAX_DEPTH {
            return self.fault(Cause::TooDeep);
        }
        self.depth += 1;
        self.at += 1;
        if self.peek() != Some(close) {
            loop {
                item(self)?;
                self.peek();
                if !self.eat(b',') {
                    break;
                }
            }
        }
        self.depth -= 1;
        match close {
            _ if self.eat(close) => Ok(()),
            b'}' => self.fault(Cause::Expected("`,` or `}`")),
            _ => self.fault(Cause::Expected("`,` or `]`")),
        }
    }

    /// A key and its colon. Returns as [`Self::string`] does.
    #[inline]
    pub fn key(&mut self, unescaped: &mut String) -> Step<Option<Range<usize>>> {
        if self.peek() != Some(b'"') {
            return self.fault(Cause::Expected("a key in double quotes"));
        }
        let key = self.string(unescaped)?;
        self.peek();
        if self.eat(b':') { Ok(key) } else { self.fault(Cause::Expected("`:`")) }
    }

    /// From an opening quote: where the string is in the text, or else `None`, if it has escapes
    /// and so was appended to `unescaped`.
    #[inline]
    pub fn string(&mut self, unescaped: &mut String) -> Step<Option<Range<usize>>> {
        let start = self.at + 1;
        self.at = next_special(self.text.as_bytes(), start);
        if self.eat(b'"') {
            return Ok(Some(start..self.at - 1));
        }
        self.unescape_from(start, unescaped).map(|()| None)
    }

    fn unescape_from(&mut self, mut start: usize, unescaped: &mut String) -> Step<()> {
        loop {
            unescaped.push_str(&self.text[start..self.at]);
            while self.byte() == Some(b'\\') {
                unescaped.push(self.escape()?);
            }
            match self.byte() {
                Some(b'"') => {
                    self.at += 1;
                    return Ok(());
                }
                Some(..0x20) => return self.fault(Cause::ControlCode),
                None => return self.fault(Cause::Expected("a closing quote")),
                Some(_) => start = self.at,
            }
            self.at = next_special(self.text.as_bytes(), start);
        }
    }

    #[inline]
    fn escape(&mut self) -> Step<char> {
        let letter = self.text.as_bytes().get(self.at + 1).copied().unwrap_or(0);
        match SHORT_ESCAPES[usize::from(letter)] {
            0 => self.unicode_escape(),
            byte => {
                self.at += 2;
                Ok(char::from(byte))
            }
        }
    }

    #[inline]
    fn unicode_escape(&mut self) -> Step<char> {
        let Some(unit) = self.code_unit(self.at) else {
            return self.fault(Cause::Expected("an escape such as `\\n`, `\\\\` or `\\u00e9`"));
        };
        let (code, num_bytes) = match unit {
            0xd800..0xdc00 => match self.code_unit(self.at + 6) {
                Some(low @ 0xdc00..0xe000) => {
                    (0x10000 + ((unit & 0x3ff) << 10) + (low & 0x3ff), 12)
                }
                _ => (unit, 6),
            },
            _ => (unit, 6),
        };
        let Some(character) = char::from_u32(code) else { return self.fault(Cause::LoneSurrogate) };
        self.at += num_bytes;
        Ok(character)
    }

    #[inline]
    fn code_unit(&self, at: usize) -> Option<u32> {
        let [b'\\', b'u', digits @ ..] = self.text.as_bytes().get(at..at + 6)? else { return None };
        // A table, because a branch on digit against letter is mispredicted half of the time.
        let add = |unit: i32, &digit: &u8| unit << 4 | i32::from(HEX_DIGITS[usize::from(digit)]);
        u32::try_from(digits.iter().fold(0, add)).ok()
    }

    pub fn scalar(&mut self) -> Step<Scalar<'a>> {
        let start = self.at;
        self.eat(b'-');
        if !self.byte().is_some_and(|byte| byte.is_ascii_digit()) {
            self.at = start;
            return self.word();
        }
        if !self.eat(b'0') {
            self.digits()?;
        }
        let integer_end = self.at;
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            let _has_sign = self.eat(b'+') || self.eat(b'-');
            self.digits()?;
        }
        let number = &self.text[start..self.at];
        Ok(if self.at == integer_end { Scalar::Integer(number) } else { Scalar::Float(number) })
    }

    #[inline]
    fn digits(&mut self) -> Step<()> {
        let start = self.at;
        while let Some(b'0'..=b'9') = self.byte() {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { self.fault(Cause::Expected("a digit")) }
    }

    fn word(&mut self) -> Step<Scalar<'a>> {
        let (word, scalar) = match self.byte() {
            Some(b't') => ("true", Scalar::Bool(true)),
            Some(b'f') => ("false", Scalar::Bool(false)),
            Some(b'N') => ("NaN", Scalar::NotFinite),
            Some(b'I') => ("Infinity", Scalar::NotFinite),
            Some(b'-') => ("-Infinity", Scalar::NotFinite),
            _ => ("null", Scalar::Null),
        };
        if !self.text.as_bytes()[self.at..].starts_with(word.as_bytes()) {
            return self.fault(Cause::Expected("a value"));
        }
        self.at += word.len();
        Ok(scalar)
    }
}

/// The byte that each letter stands for after a backslash, or 0.
static SHORT_ESCAPES: [u8; 256] = {
    let (letters, bytes) = (b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t");
    let (mut table, mut index) = ([0; 256], 0);
    while index < letters.len() {
        table[letters[index] as usize] = bytes[index];
        index += 1;
    }
    table
};

/// The value of each hexadecimal digit, or -1.
static HEX_DIGITS: [i8; 256] = {
    let (mut table, mut byte) = ([-1; 256], 0);
    while byte < 128 {
        if let Some(value) = (byte as u8 as char).to_digit(16) {
            table[byte] = value as i8;
        }
        byte += 1;
    }
    table
};

/// The first quote, backslash or control code at or after `at`, or else the end of `bytes`.
#[inline]
pub(super) fn next_special(bytes: &[u8], mut at: usize) -> usize {
    while let Some(block) = bytes[at..].first_chunk() {
        if let Some(index) = first_special(block) {
            return at + index;
        }
        at += block.len();
    }
    at + bytes[at..].iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn first_special(block: &[u8; 32]) -> Option<usize> {
    use std::arch::x86_64::{
        _mm_cmpeq_epi8, _mm_loadu_si128, _mm_min_epu8, _mm_movemask_epi8, _mm_or_si128,
        _mm_set1_epi8,
    };
    // SAFETY: every x86-64 processor has SSE2, and the load takes the 16 bytes of `half` unaligned.
    let mask_of = |half: &[u8; 16]| unsafe {
        let bytes = _mm_loadu_si128(half.as_ptr().cast());
        let quotes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'"' as i8));
        let backslashes = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(b'\\' as i8));
        let controls = _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(0x1f)));
        _mm_movemask_epi8(_mm_or_si128(_mm_or_si128(quotes, backslashes), controls)) as u32
    };
    let halves = block.as_chunks().0;
    let mask = mask_of(&halves[0]) | mask_of(&halves[1]) << 16;
    (mask != 0).then(|| mask.trailing_zeros() as usize)
}

#[cfg(not(target_arch = "x86_64"))]
use first_special_in_word as first_special;

/// Subtracting from a byte that is too small borrows its top bit. Later bytes may be marked in
/// error, but the first mark is right.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline]
fn first_special_in_word(block: &[u8; 8]) -> Option<usize> {
    let each = |byte: u8| u64::from_ne_bytes([byte; 8]);
    let below = |word: u64, limit| word.wrapping_sub(each(limit)) & !word & each(0x80);
    let word = u64::from_le_bytes(*block);
    let mask = below(word, 0x20) | below(word ^ each(b'"'), 1) | below(word ^ each(b'\\'), 1);
    (mask != 0).then(|| mask.trailing_zeros() as usize / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_search_finds_the_first_special_byte() {
        for (byte, at) in (0..=255).flat_map(|byte| (0..40).map(move |at| (byte, at))) {
            let mut bytes = [0xa2; 41];
            (bytes[at], bytes[at + 1]) = (byte, b'"');
            let expected = if matches!(byte, b'"' | b'\\' | ..0x20) { at } else { at + 1 };
            assert_eq!(next_special(&bytes, 0), expected);
            let in_word = first_special_in_word(bytes.first_chunk().unwrap());
            assert_eq!(in_word, Some(expected).filter(|&at| at < 8));
        }
    }
}
