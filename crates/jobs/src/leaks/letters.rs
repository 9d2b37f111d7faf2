//! Text reduced to its letters and digits, in upper case and without accents. Two spellings of a
//! question that differ only in case, spacing or punctuation then have the same bytes.

use unicode_normalization_alignments::char::decompose_compatible;

/// What each ASCII character becomes, or 0 if it is left out.
const ASCII: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0_u8);
    while byte < 128 {
        if byte.is_ascii_alphanumeric() {
            table[byte as usize] = byte.to_ascii_uppercase();
        }
        byte += 1;
    }
    table
};

/// Appends the letters and digits of `text` to `letters`.
pub(super) fn fold(mut text: &str, letters: &mut Vec<u8>) {
    while !text.is_empty() {
        let blocks = text.as_bytes().chunks(16).take_while(|block| block.is_ascii());
        let start = blocks.map(<[u8]>::len).sum();
        let num_ascii = start + text[start..].bytes().take_while(u8::is_ascii).count();
        let mut end = letters.len();
        letters.resize(end + num_ascii, 0);
        let room = &mut letters[..];
        // Without a branch: a character that is left out is overwritten by the next.
        for &byte in &text.as_bytes()[..num_ascii] {
            room[end] = ASCII[usize::from(byte)];
            end += usize::from(ASCII[usize::from(byte)] != 0);
        }
        letters.truncate(end);
        text = &text[num_ascii..];
        while let Some(character) = text.chars().next().filter(|it| !it.is_ascii()) {
            fold_character(character, letters);
            text = &text[character.len_utf8()..];
        }
    }
}

fn fold_character(character: char, letters: &mut Vec<u8>) {
    let mut push = |letter: char| letters.extend(letter.encode_utf8(&mut [0; 4]).as_bytes());
    if is_ideograph(character) {
        return push(character);
    }
    decompose_compatible(character, |part| {
        part.to_uppercase().filter(|it| it.is_alphanumeric()).for_each(&mut push);
    });
}

fn is_ideograph(character: char) -> bool {
    ('\u{4e00}'..='\u{9fff}').contains(&character)
}

/// What lies between two letters. Of several things, the last in this order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Gap {
    None,
    Word,
    Sentence,
    Operator(u8),
}

impl Gap {
    fn of(character: char) -> Self {
        match character {
            '.' | '!' | '?' | ':' | '\n' | '。' | '！' | '？' | '：' => Self::Sentence,
            '+' | '-' | '*' | '/' | '^' | '=' | '<' | '>' => Self::Operator(character as u8),
            '−' | '–' | '—' => Self::Operator(b'-'),
            '×' | '·' => Self::Operator(b'*'),
            '÷' => Self::Operator(b'/'),
            _ => Self::Word,
        }
    }
}

/// The letters of `text`, and what lies at each byte offset in them.
pub(super) fn fold_with_gaps(text: &str) -> (Vec<u8>, Vec<Gap>) {
    let (mut letters, mut gaps) = (Vec::new(), vec![Gap::Sentence]);
    for character in text.chars() {
        let start = letters.len();
        match u8::try_from(character).ok().filter(u8::is_ascii) {
            Some(byte) => letters.extend(Some(ASCII[usize::from(byte)]).filter(|&it| it != 0)),
            None => fold_character(character, &mut letters),
        }
        gaps.resize(letters.len() + 1, Gap::None);
        if letters.len() == start {
            // An operator counts only after a number. Elsewhere it is a dash or markup.
            let is_after_number = letters.last().is_some_and(u8::is_ascii_digit);
            let gap = Some(Gap::of(character)).filter(|&it| is_after_number || it <= Gap::Sentence);
            gaps[start] = gaps[start].max(gap.unwrap_or(Gap::Word));
        } else if character >= '\u{0e00}' && !letters[start].is_ascii() {
            // Many scripts above this point put no spaces between words.
            (gaps[start], gaps[letters.len()]) = (gaps[start].max(Gap::Word), Gap::Word);
        }
    }
    gaps[letters.len()] = Gap::Sentence;
    (letters, gaps)
}

/// How much `letters` say, counted in Latin letters. An ideograph counts as two.
pub(super) fn weight(letters: &str) -> usize {
    letters.chars().map(|letter| 1 + usize::from(is_ideograph(letter))).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn case_accents_width_and_punctuation_are_ignored() {
        let mut letters = Vec::new();
        fold("Straße’s  café, ＃１ costs $1,000 — 北京?", &mut letters);
        assert_eq!(String::from_utf8(letters).unwrap(), "STRASSESCAFE1COSTS1000北京");
    }

    proptest! {
        #[test]
        fn both_ways_give_the_same_letters(text in "([ -~]{0,40}\\PC{0,3}){0,4}") {
            let mut letters = Vec::new();
            fold(&text, &mut letters);
            prop_assert_eq!(letters, fold_with_gaps(&text).0);
        }
    }
}
