//! Decodes strings and long integers, in the encodings of all pickle protocols.

use std::str::FromStr;

use trainio_core::Result;
use trainio_core::display::excerpt;

use crate::damaged;

/// A number of the text protocol.
pub(crate) fn parse<T: FromStr>(digits: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(digits);
    text.trim().parse().map_err(|_| damaged(format!("`{}` is not a number", excerpt(&text))))
}

/// A little-endian two's complement integer, if it fits.
pub(crate) fn small_int(bytes: &[u8]) -> Option<i64> {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 };
    let (low, high) = bytes.split_at(bytes.len().min(8));
    let mut wide = [sign; 8];
    wide[..low.len()].copy_from_slice(low);
    let value = i64::from_le_bytes(wide);
    (high.iter().all(|&byte| byte == sign) && (value < 0) == (sign != 0)).then_some(value)
}

/// Decimal digits as a little-endian two's complement integer.
pub(crate) fn decimal_to_binary(text: &[u8]) -> Result<Vec<u8>> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |digits| (-1, digits));
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return Err(damaged("an integer is not made of digits"));
    }
    // The work is quadratic, so each step handles 18 digits and 64 bits at a time.
    let num_bytes = digits.len() / 2 + 1;
    let mut words = vec![0_u64; num_bytes.div_ceil(8)];
    for group in digits.chunks(18) {
        let value = group.iter().fold(0, |value, digit| value * 10 + i128::from(digit - b'0'));
        let (mut carry, scale) = (sign * value, 10_i128.pow(group.len() as u32));
        for word in &mut words {
            carry += i128::from(*word) * scale;
            *word = carry as u64;
            carry >>= 64;
        }
    }
    Ok(words.iter().flat_map(|word| word.to_le_bytes()).take(num_bytes).collect())
}

/// Python's `raw-unicode-escape`: Latin-1, in which only `\u` and `\U` are escapes.
pub(crate) fn unescape_unicode(mut rest: &[u8]) -> Result<String> {
    let mut text = String::new();
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        let num_digits = match (byte, after.first()) {
            (b'\\', Some(b'u')) => 4,
            (b'\\', Some(b'U')) => 8,
            _ => {
                text.push(byte.into());
                continue;
            }
        };
        rest = &rest[1..];
        let point = take_hex(&mut rest, num_digits)?;
        text.push(char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    Ok(text)
}

/// The bytes of a Python 2 string from its `repr`.
pub(crate) fn unquote(quoted: &[u8]) -> Result<Vec<u8>> {
    let mut rest = match quoted {
        [b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"'] => inner,
        _ => return Err(damaged("a string has no quotes")),
    };
    let mut bytes = Vec::new();
    loop {
        let (byte, after) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'x', after @ ..] => {
                let mut after = after;
                (take_hex(&mut after, 2)? as u8, after)
            }
            [b'\\', b'n', after @ ..] => (b'\n', after),
            [b'\\', b'r', after @ ..] => (b'\r', after),
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', byte @ (b'\\' | b'\'' | b'"'), after @ ..] | [byte, after @ ..] => {
                (*byte, after)
            }
        };
        bytes.push(byte);
        rest = after;
    }
}

fn take_hex(rest: &mut &[u8], num_digits: usize) -> Result<u32> {
    let digits = rest.split_off(..num_digits).and_then(|digits| str::from_utf8(digits).ok());
    let value = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
    value.ok_or_else(|| damaged("a string has a broken escape"))
}
