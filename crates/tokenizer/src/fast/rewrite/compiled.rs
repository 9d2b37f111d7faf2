//! SentencePiece's precompiled normalization rules. The reference and the `sentencepiece` library
//! apply them differently, and both ways are here.

use tokenizers::normalizers::Precompiled;
use trainio_core::Result;
use unicode_segmentation::UnicodeSegmentation;

use super::{Edits, Step};
use crate::char_table::CharTable;
use crate::charsmap::Charsmap;
use crate::definition::{self, Definition, PieceKind, SPACE_MARK};
use crate::fast::models::Trie;

/// Applies the rules as the reference does: one rule for a whole short grapheme, or else one for
/// each of its characters.
pub(crate) struct ByGrapheme {
    rules: Precompiled,
    by_char: CharTable<Option<Box<str>>>,
}

impl ByGrapheme {
    pub(crate) fn new(rules: &Precompiled) -> Self {
        let own = rules.clone();
        let by_char = CharTable::new(move |c| own.transform(&c.to_string()).map(Box::from));
        Self { rules: rules.clone(), by_char }
    }

    fn rewrite(&self, grapheme: &str, start: usize, edits: &mut Edits) {
        if grapheme.len() < 6
            && grapheme.chars().nth(1).is_some()
            && let Some(new) = self.rules.transform(grapheme)
        {
            return edits.replace(start..start + grapheme.len(), new);
        }
        for (at, c) in grapheme.char_indices() {
            if let Some(new) = self.by_char.get(c) {
                edits.replace(start + at..start + at + c.len_utf8(), new);
            }
        }
    }
}

impl Step for ByGrapheme {
    fn run(&self, text: &str, edits: &mut Edits) {
        let (bytes, ascii) = (text.as_bytes(), self.by_char.ascii());
        // There is a grapheme boundary between any two ASCII characters, except within CRLF.
        let ends_at = |at: usize| {
            let next = bytes.get(at).copied().unwrap_or(0);
            (bytes[at - 1] | next).is_ascii() && (bytes[at - 1], next) != (b'\r', b'\n')
        };
        let mut at = 0;
        while at < text.len() {
            if ends_at(at + 1) {
                if let Some(new) = &ascii[bytes[at] as usize] {
                    edits.replace(at..at + 1, new);
                }
                at += 1;
                continue;
            }
            let end = (at + 1..text.len()).find(|&end| ends_at(end)).unwrap_or(text.len());
            for (offset, grapheme) in text[at..end].grapheme_indices(true) {
                self.rewrite(grapheme, at + offset, edits);
            }
            at = end;
        }
    }
}

/// Applies the rules as the `sentencepiece` library does: the longest match first, with its own
/// handling of spaces.
pub(crate) struct SentencePiece {
    rules: Option<Charsmap>,
    /// The user-defined pieces, which are never normalized.
    protected: Trie,
    /// Bytes that are neither a space nor the start of such a piece.
    is_ordinary: [bool; 256],
    adds_prefix: bool,
    trims_spaces: bool,
}

impl SentencePiece {
    pub(crate) fn new(
        definition: &Definition,
        settings: &definition::SentencePiece,
    ) -> Result<Self> {
        let mut is_ordinary = std::array::from_fn(|byte| byte != usize::from(b' '));
        let is_protected = |&(_, id): &(&str, u32)| definition.kind(id) == PieceKind::UserDefined;
        let protected = definition.vocabulary.iter().filter(is_protected);
        let protected = protected.inspect(|it| is_ordinary[it.0.as_bytes()[0] as usize] = false);
        let rules = Some(settings.rules.as_slice()).filter(|rules| !rules.is_empty());
        Ok(Self {
            rules: rules.map(Charsmap::new).transpose()?,
            protected: Trie::new(protected),
            is_ordinary,
            adds_prefix: settings.adds_prefix,
            trims_spaces: settings.trims_spaces,
        })
    }

    /// The length of the prefix of `text` that one rule matches, and its replacement. `None` if the
    /// first character is unchanged.
    #[inline]
    fn next<'a>(&'a self, text: &'a str) -> Option<(usize, &'a str)> {
        let rule = || self.rules.as_ref()?.longest(text);
        if self.is_ordinary[text.as_bytes()[0] as usize] {
            return rule();
        }
        let protected = self.protected.prefixes(text).last().map(|(len, _)| (len, &text[..len]));
        protected.or_else(rule).or(text.starts_with(' ').then_some((1, " ")))
    }
}

impl Step for SentencePiece {
    fn run(&self, text: &str, edits: &mut Edits) {
        let mut at = 0;
        while self.trims_spaces
            && at < text.len()
            && let Some((len, " ")) = self.next(&text[at..])
        {
            at += len;
        }
        edits.replace(0..at, "");
        if self.adds_prefix && at < text.len() {
            edits.insert(at, SPACE_MARK);
        }
        let mut follows_space = true;
        while at < text.len() {
            let Some((len, mut new)) = self.next(&text[at..]) else {
                at += (text.as_bytes()[at].leading_ones() as usize).max(1);
                follows_space = false;
                continue;
            };
            if follows_space && self.trims_spaces {
                new = new.trim_start_matches(' ');
            }
            match new {
                " " => edits.replace(at..at + len, SPACE_MARK),
                _ if new.contains(' ') => {
                    edits.replace(at..at + len, &new.replace(' ', SPACE_MARK))
                }
                _ => edits.replace(at..at + len, new),
            }
            follows_space = new.ends_with(' ') || (new.is_empty() && follows_space);
            at += len;
        }
        if self.trims_spaces {
            edits.trim_end(SPACE_MARK);
        }
    }
}
