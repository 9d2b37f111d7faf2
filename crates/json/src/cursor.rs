//! The JSON lexer. Both the full parse and the search for one text in a row are built on it.

use std::ops::Range;

use fearless_simd::Level;

use crate::scan::{next_special, unescape_short};
use crate::{Cause, Fault, MAX_DEPTH};

/// The result of reading a piece of JSON.
pub type Step<T> = Result<T, Fault>;

/// A value that is neither a string nor a container.
pub enum Scalar<'a> {
    /// `null`.
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// The digits of a whole number.
    Integer(&'a str),
    /// The text of a number with a fraction or an exponent.
    Float(&'a str),
    /// The word `NaN`, `Infinity` or `-Infinity`, as Python writes them.
    NotFinite(&'static str),
}

/// A position in JSON text, which moves on token by token.
pub struct Cursor<'a> {
    /// The whole text.
    pub text: &'a str,
    /// The number of bytes that have been read.
    pub at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    /// A cursor at the start of `text`.
    #[inline]
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    /// Fails at the current position.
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

    /// Fails unless only white space is left.
    #[inline]
    pub fn finish(&mut self) -> Step<()> {
        match self.peek() {
            None => Ok(()),
            Some(_) => self.fault(Cause::Expected("nothing more")),
        }
    }

    /// Reads a list or an object, with the cursor at its opening bracket. Calls `item` to read each
    /// item, up to the bracket `close`.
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

    /// Reads a key and its colon. The result is as for [`Self::string`].
    #[inline]
    pub fn key(&mut self, unescaped: &mut String) -> Step<Option<Range<usize>>> {
        if self.peek() != Some(b'"') {
            return self.fault(Cause::Expected("a key in double quotes"));
        }
        let key = self.string(unescaped)?;
        self.peek();
        if self.eat(b':') { Ok(key) } else { self.fault(Cause::Expected("`:`")) }
    }

    /// Reads a string, with the cursor at its opening quote. Returns the range of its contents in
    /// the text. If it has escapes, it is decoded and appended to `unescaped`, and the result is
    /// `None`.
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
            if self.text.as_bytes().get(self.at + 1) != Some(&b'u') {
                self.at = unescape_short(Level::new(), self.text, self.at, unescaped);
            }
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

    /// Reads a value that is neither a string nor a container.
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
            Some(b'N') => ("NaN", Scalar::NotFinite("NaN")),
            Some(b'I') => ("Infinity", Scalar::NotFinite("Infinity")),
            Some(b'-') => ("-Infinity", Scalar::NotFinite("-Infinity")),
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
