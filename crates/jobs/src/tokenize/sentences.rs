//! Cutting text into sentences, with Wikimedia's rule-based `sentencex`.
//!
//! Only the places of its cuts are used, so the sentences always add up to the text. The space
//! between two goes to the second, where a byte-level tokenizer would have put it anyway.

use sentencex::languages::Language;
use trainio_core::{Error, Result, display};

/// Part of a job's identity, since other rules give other sequences.
pub(super) const SPLITTER: &str = "sentencex 0.1.33";

/// The rules look back and ahead without limit; showing them this much keeps the time linear.
const WINDOW_BYTES: usize = 4 << 10;
/// A cut this near the end of a window may be wrong for lack of what follows.
const MARGIN_BYTES: usize = 256;

/// All of Punkt's languages, and those for which `sentencex` has rules of its own.
const LANGUAGES: &str = "amharic am,arabic ar,armenian hy,bengali bn,bulgarian bg,burmese my,\
    catalan ca,chinese zh,czech cs,danish da,dutch nl,english en,estonian et,finnish fi,french fr,\
    german de,greek el,gujarati gu,hindi hi,italian it,japanese ja,kannada kn,kazakh kk,korean ko,\
    malayalam ml,marathi mr,norwegian no,polish pl,portuguese pt,punjabi pa,russian ru,slovak sk,\
    slovene sl,spanish es,swedish sv,tamil ta,telugu te,turkish tr,ukrainian uk,urdu ur";

/// The ISO 639-1 code of a language that is given by its name or its code.
pub(super) fn language_code(language: &str) -> Result<&'static str> {
    let known = || LANGUAGES.split(',').filter_map(|pair| pair.split_once(' '));
    let wanted = language.to_lowercase();
    let found = known().find(|(name, code)| wanted == *name || wanted == *code);
    found.map(|(_, code)| code).ok_or_else(|| {
        let codes = known().map(|(_, code)| code).collect::<Vec<_>>().join(" ");
        Error::usage(format!("no sentence rules for `{}`", display::excerpt(language)))
            .with_hint(format!("`en` knows the stops of every script; the choices are {codes}"))
    })
}

pub(super) struct Splitter(Box<dyn Language>);

impl Splitter {
    pub(super) fn new(language_code: &str) -> Self {
        Self(sentencex::language_factory(language_code))
    }

    /// Gives `each` the sentences of `text` in order. None is blank, unless all of `text` is.
    pub(super) fn split(&self, text: &str, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let content = text.trim_end();
        let (mut sentence_start, mut window_start) = (0, 0);
        while window_start < content.len() {
            let window_end = content.floor_char_boundary(window_start + WINDOW_BYTES);
            let is_last = window_end == content.len();
            let limit = match is_last {
                true => window_end,
                false => content.floor_char_boundary(window_end - MARGIN_BYTES),
            };
            for piece in self.0.segment(&content[window_start..window_end]) {
                let piece = piece.trim_end();
                let end = piece.as_ptr().addr() + piece.len() - content.as_ptr().addr();
                if !piece.is_empty() && sentence_start < end && end < limit {
                    each(&text[sentence_start..end])?;
                    sentence_start = end;
                }
            }
            // The open sentence is looked at again, unless that would hardly move the window.
            let is_far_enough = sentence_start >= window_start + WINDOW_BYTES / 4;
            window_start = if is_far_enough && !is_last { sentence_start } else { limit };
        }
        each(&text[sentence_start..])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn split(language: &str, text: &str) -> Vec<String> {
        let mut sentences = Vec::new();
        let keep = |sentence: &str| {
            sentences.push(sentence.to_owned());
            Ok(())
        };
        Splitter::new(language_code(language).unwrap()).split(text, keep).unwrap();
        sentences
    }

    #[test]
    fn abbreviations_hold_and_cjk_stops_cut() {
        assert_eq!(
            split("english", "Dr. Smith paid $3.50, e.g. in cash.\n\nWhy? 你好。再见！好\n"),
            ["Dr. Smith paid $3.50, e.g. in cash.", "\n\nWhy?", " 你好。", "再见！", "好\n"]
        );
        assert_eq!(split("German", "Es ist z.B. gut. Ja."), ["Es ist z.B. gut.", " Ja."]);
    }

    #[test]
    fn the_edge_of_a_window_makes_no_cut_and_hides_none() {
        let sentence = " Mr. Brown wrote to Prof. Green about it.";
        assert_eq!(split("en", &sentence.repeat(1000)), [sentence; 1000]);
        let long = "Word ".repeat(3000) + "end.";
        assert_eq!(split("en", &format!("{long} Next.")), [&long, " Next."]);
    }

    proptest! {
        #[test]
        fn no_text_is_lost(
            text in "([a-cA-Cİß1-3 .!?。…\"'“”()\\[\\]\n\r\t\u{a0}\u{2028}•-]|Mr\\. |\\PC){0,80}",
            repeats in prop::sample::select(vec![1, 1, 1, 60]),
            language in prop::sample::select(LANGUAGES.split([',', ' ']).collect::<Vec<_>>()),
        ) {
            let text = text.repeat(repeats);
            let sentences = split(language, &text);
            prop_assert_eq!(sentences.concat(), text);
            prop_assert!(sentences.len() == 1 || sentences.iter().all(|s| !s.trim().is_empty()));
        }
    }
}
