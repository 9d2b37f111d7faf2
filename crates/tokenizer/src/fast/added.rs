//! Finds added tokens in text, by the reference's rules.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use foldhash::HashSet;
use regex_syntax::is_word_character;
use tokenizers::AddedToken;

use crate::definition::{Added, Definition};

pub(crate) enum Part {
    Text(Range<usize>),
    Token { id: u32, end: usize },
}

pub(crate) struct AddedTokens {
    automaton: Option<AhoCorasick>,
    tokens: Vec<(u32, AddedToken)>,
    skips_special: bool,
}

impl AddedTokens {
    /// With `normalized`, the tokens that are matched in normalized text. Otherwise, those that are
    /// matched in the raw text. `None` if a pattern is empty or two tokens have the same one.
    pub(crate) fn new(definition: &Definition, normalized: bool) -> Option<Self> {
        let is_wanted = |(_, added): &(&u32, &Added)| added.token.normalized == normalized;
        let added = || definition.added.iter().filter(is_wanted);
        let patterns = || added().map(|(_, added)| added.pattern.as_str());
        let mut seen = HashSet::from_iter([""]);
        if !patterns().all(|pattern| seen.insert(pattern)) {
            return None;
        }
        let build =
            || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns());
        Some(Self {
            automaton: patterns().next().map(|_| build()).transpose().ok()?,
            tokens: added().map(|(&id, added)| (id, added.token.clone())).collect(),
            skips_special: definition.splits_special_tokens,
        })
    }

    /// Visits the tokens, and the text between them that is not empty. A token for whose range
    /// `is_plain` holds is left in the text.
    pub(crate) fn split(
        &self,
        text: &str,
        is_plain: impl Fn(Range<usize>) -> bool,
        mut visit: impl FnMut(Part),
    ) {
        let mut done = 0;
        for found in self.automaton.iter().flat_map(|automaton| automaton.find_iter(text)) {
            let (id, token) = &self.tokens[found.pattern()];
            let Range { mut start, mut end } = found.range();
            let neighbours =
                || text[..start].chars().next_back().into_iter().chain(text[end..].chars().next());
            if (token.special && self.skips_special)
                || (token.single_word && neighbours().any(is_word_character))
                || is_plain(start..end)
            {
                continue;
            }
            if token.lstrip {
                start = done + text.get(done..start).map_or(0, |before| before.trim_end().len());
            }
            if token.rstrip {
                end = text.len() - text[end.max(done)..].trim_start().len();
            }
            if done < start {
                visit(Part::Text(done..start));
            }
            if start < end {
                visit(Part::Token { id: *id, end });
            }
            done = end;
        }
        if done < text.len() {
            visit(Part::Text(done..text.len()));
        }
    }
}
