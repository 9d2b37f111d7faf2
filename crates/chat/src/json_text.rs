//! Parses JSON that a chat holds as a string, such as the arguments of a tool call.

use serde::de::{DeserializeOwned, Error as _};
use trainio_core::display::excerpt;

/// Parses `text`, unless it has an integer beyond 64 bits. That would be rounded to a float, where
/// Python keeps every digit.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let value = serde_json::from_str(text)?;
    let (mut is_quoted, mut is_escaped) = (false, false);
    let mut words = text.split(|c: char| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_quoted || !(c.is_ascii_alphanumeric() || "+-.".contains(c))
    });
    let is_too_long = |word: &&str| {
        word.len() > 19
            && word.bytes().skip(1).all(|byte| byte.is_ascii_digit())
            && word.parse::<i64>().is_err()
            && word.parse::<u64>().is_err()
    };
    match words.find(is_too_long).map(excerpt) {
        Some(number) => Err(serde_json::Error::custom(format!(
            "the number {number} is beyond 64 bits; write it as a string"
        ))),
        None => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_bare_long_integers_are_refused() {
        let is_kept = |text: &str| super::parse_json::<serde_json::Value>(text).is_ok();
        assert!(is_kept(r#"["\" 18446744073709551616", 18446744073709551615, 5.972e24]"#));
        assert!(is_kept("[-9223372036854775808, 0.18446744073709551616123]"));
        assert!(!is_kept(r#"["\\", 18446744073709551616]"#));
        assert!(!is_kept("-9223372036854775809"));
    }
}
