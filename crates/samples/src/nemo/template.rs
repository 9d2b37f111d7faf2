//! NeMo's prompt template, cut into the pieces that it tokenizes one by one.

use trainio_core::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    /// A literal's text, or the spaces before a placeholder.
    pub prefix: String,
    pub column: Option<String>,
}

/// Spaces before a placeholder belong to its piece. A tokenizer that is not space sensitive adds a
/// leading space to every text, so one is removed from each piece.
pub(super) fn split(template: &str, is_space_sensitive: bool) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut rest = template;
    while let Some((open, close)) = find_placeholder(rest) {
        let literal = rest[..open].trim_end_matches(' ');
        pieces.push(Piece { prefix: literal.to_owned(), column: None });
        let column = Some(rest[open + 1..close].to_owned());
        pieces.push(Piece { prefix: rest[literal.len()..open].to_owned(), column });
        rest = &rest[close + 1..];
    }
    pieces.push(Piece { prefix: rest.to_owned(), column: None });
    pieces.retain(|piece| piece.column.is_some() || !piece.prefix.is_empty());
    for piece in
        pieces.iter_mut().filter(|piece| !is_space_sensitive && piece.prefix.starts_with(' '))
    {
        piece.prefix.remove(0);
    }
    pieces
}

/// The byte offsets of the braces of the first `{...}` that lies on one line.
fn find_placeholder(text: &str) -> Option<(usize, usize)> {
    text.match_indices('{').find_map(|(open, _)| {
        let close = open + text[open..].find(['}', '\n'])?;
        text[close..].starts_with('}').then_some((open, close))
    })
}

/// Expands Python's backslash escapes. `as_latin1` reads each byte as a character, as NeMo does.
pub(super) fn unescape(template: &str, as_latin1: bool) -> Result<String> {
    const LETTERS: &str = "\\'\"abfnrtv";
    const MEANINGS: &[u8] = b"\\'\"\x07\x08\x0c\n\r\t\x0b";
    let source =
        if as_latin1 { template.bytes().map(char::from).collect() } else { template.to_owned() };
    let invalid = || Error::usage("the prompt template has an incomplete backslash escape");
    let (mut text, mut rest) = (String::new(), source.as_str());
    while let Some((before, escape)) = rest.split_once('\\') {
        text.push_str(before);
        let letter = escape.chars().next().ok_or_else(invalid)?;
        let (digits, radix) = match letter {
            'x' => (1..3, 16),
            'u' => (1..5, 16),
            'U' => (1..9, 16),
            '0'..='7' => (
                0..escape.bytes().take(3).take_while(|byte| (b'0'..=b'7').contains(byte)).count(),
                8,
            ),
            _ => {
                match LETTERS.find(letter) {
                    Some(index) => text.push(MEANINGS[index].into()),
                    None if letter == '\n' => {}
                    None => text.extend(['\\', letter]),
                }
                rest = &escape[letter.len_utf8()..];
                continue;
            }
        };
        let code =
            escape.get(digits.clone()).and_then(|digits| u32::from_str_radix(digits, radix).ok());
        text.push(code.and_then(char::from_u32).ok_or_else(invalid)?);
        rest = &escape[digits.end..];
    }
    Ok(text + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(template: &str, is_space_sensitive: bool) -> Vec<String> {
        let show = |Piece { prefix, column }| {
            prefix + &column.map_or(String::new(), |name| format!("<{name}>"))
        };
        split(template, is_space_sensitive).into_iter().map(show).collect()
    }

    #[test]
    fn spaces_go_with_the_placeholder_after_them() {
        let template = "Q: {input}\n\nA:  {output}";
        assert_eq!(shown(template, true), ["Q:", " <input>", "\n\nA:", "  <output>"]);
        assert_eq!(shown(template, false), ["Q:", "<input>", "\n\nA:", " <output>"]);
    }

    #[test]
    fn escapes_are_pythons() {
        assert_eq!(unescape(r"é\n\x41\u00e9\101\0\q\\", false).unwrap(), "é\nAéA\0\\q\\");
        assert_eq!(unescape("é", true).unwrap(), "Ã©");
        assert!(unescape(r"\x4", false).is_err() && unescape("\\", false).is_err());
    }
}
