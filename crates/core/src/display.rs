//! Formats numbers and user text for a terminal.

use std::borrow::Cow;
use std::fmt::Display;

/// Whether `c` could move the cursor, or recolour or reorder text. Newlines and tabs do not count.
pub fn is_unprintable(c: char) -> bool {
    let is_direction_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    // Line and paragraph separators, then embeddings, overrides and isolates.
    let is_layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    (c.is_control() && c != '\n' && c != '\t') || is_direction_mark || is_layout
}

/// Escapes every character for which [`is_unprintable`] is true.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unprintable(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// The start of `text` on one line, short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let end = text.char_indices().nth(MAX_CHARS).map_or(text.len(), |(at, _)| at);
    let ellipsis = if end < text.len() { "…" } else { "" };
    format!("{}{ellipsis}", text[..end].replace('\n', "\\n"))
}

/// `word` as one argument of a shell command.
pub fn shell_quoted(word: &str) -> String {
    match word.chars().all(|it| it.is_ascii_alphanumeric() || "-_./,:=+@".contains(it)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// Quotes names in backticks and joins them with commas. A long list ends in "and N more".
pub fn names<T: Display>(names: impl IntoIterator<Item = T>) -> String {
    const MAX_NAMES: usize = 30;
    let mut names = names.into_iter();
    let quote = |name: T| format!("`{}`", excerpt(&name.to_string()));
    let shown: Vec<_> = names.by_ref().take(MAX_NAMES).map(quote).collect();
    match names.count() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 pack` or `2,048 packs`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// `part` of `whole` as `12.34%`.
pub fn percent(part: u64, whole: u64) -> String {
    percent_with(2, part, whole)
}

/// [`percent`] with `num_decimals` decimals. A partial share is never rounded to 0% or 100%.
pub fn percent_with(num_decimals: u8, part: u64, whole: u64) -> String {
    let (places, step) = (usize::from(num_decimals), 0.1_f64.powi(num_decimals.into()));
    let written = |value: f64| format!("{value:.places$}%");
    match written(100.0 * part as f64 / whole.max(1) as f64) {
        text if part > 0 && text == written(0.0) => format!("<{}", written(step)),
        text if part < whole && text == written(100.0) => format!(">{}", written(100.0 - step)),
        text => text,
    }
}

/// Separates a URL's scheme from its storage options.
pub const OPTIONS_MARK: &str = "+options=";

/// Removes the storage options, the password and the query from each URL in `text`.
pub fn redacted(text: &str) -> Cow<'_, str> {
    if !text.contains("://") && !text.contains(OPTIONS_MARK) {
        return text.into();
    }
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let mut pieces = text.split(OPTIONS_MARK);
    let start = pieces.next().unwrap_or_default().to_owned();
    let text = pieces.fold(start, |text, piece| text + piece.trim_start_matches(is_base64));

    let (mut clean, mut rest) = (String::new(), text.as_str());
    while let Some((before, after)) = rest.split_once("://") {
        let is_web = ["http", "https"].iter().any(|it| before.to_ascii_lowercase().ends_with(it));
        let is_end = |c: char| c.is_whitespace() || c == '`' || c == '"';
        let (url, later) = after.split_at(after.find(is_end).unwrap_or(after.len()));
        let authority = &url[..url.find(['/', '?']).unwrap_or(url.len())];
        let url = &url[authority.rfind('@').map_or(0, |at| at + 1)..];
        // In an object key, `?` is a literal character or a glob, not a query.
        let query = url.find('?').filter(|_| is_web);
        clean.extend([before, "://", &url[..query.unwrap_or(url.len())]]);
        rest = later;
    }
    (clean + rest).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_and_direction_overrides_are_escaped() {
        assert_eq!(printable("a\n\té\r\x07\u{9b}\u{202e}"), "a\n\té\\r\\u{7}\\u{9b}\\u{202e}");
        assert_eq!(printable("\u{200f}\u{2028}\u{200d}"), "\\u{200f}\\u{2028}\u{200d}");
    }

    #[test]
    fn urls_lose_their_secrets_and_nothing_else() {
        let text = "`https://me:p@ss@host/a?sig=1` and s3+options=e30-_://bucket/a?.json?";
        assert_eq!(redacted(text), "`https://host/a` and s3://bucket/a?.json?");
        assert_eq!(redacted("found `s3+options=eyJhd…`"), "found `s3…`");
        assert_eq!(redacted("me@host/a?b"), "me@host/a?b");
    }

    #[test]
    fn numbers_are_grouped_and_nouns_agree() {
        assert_eq!([0, 999, 1000, 1234567].map(grouped), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([counted(1, "row"), counted(2, "row")], ["1 row", "2 rows"]);
    }

    #[test]
    fn a_share_is_never_rounded_to_all_or_nothing() {
        let shares = [0, 1, 123_456, 999_999, 1_000_000].map(|part| percent(part, 1_000_000));
        assert_eq!(shares, ["0.00%", "<0.01%", "12.35%", ">99.99%", "100.00%"]);
    }

    #[test]
    fn long_text_and_long_lists_are_cut() {
        assert_eq!(excerpt(&"é".repeat(61)), format!("{}…", "é".repeat(60)));
        assert!(names(0..32).ends_with("`29` and 2 more"));
    }
}
