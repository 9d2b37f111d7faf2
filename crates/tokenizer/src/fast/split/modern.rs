//! The patterns that descend from OpenAI's cl100k: Llama 3, Qwen, o200k, Tekken and Kimi.

use std::sync::LazyLock;

use fearless_simd::Simd;
use tokenizers::utils::SysRegex;

use super::categories::{
    self, APART, CASELESS, LETTER, LOWER, MARK, NUMBER, OTHER, SPACE, SYMBOL, UPPER, category,
};
use super::{Rule, Whitespace, certain_prefix, is_line_end, lines_end};
use crate::fast::block::{
    Block, WINDOW, bit, every_third, positions, run_starts, spread_down, spread_up,
};
use crate::fast::classes::{Class, Classes};
use crate::patterns;

/// The features in which the patterns differ.
#[derive(Clone, Copy)]
struct Traits {
    /// Whether contractions such as `'s` are matched. With `cuts_by_case` they are a suffix of the
    /// word before, and otherwise words of their own.
    has_contractions: bool,
    /// Whether an uppercase letter after a lowercase one starts a word.
    cuts_by_case: bool,
    /// Whether numbers are cut into threes, rather than single digits.
    groups_digits: bool,
    /// Whether slashes count among the line ends that follow symbols.
    has_slash_tails: bool,
    /// Whether combining marks are letters and never symbols.
    has_marks_as_letters: bool,
    /// Whether a run of Han characters is a word of its own.
    sets_han_apart: bool,
}

impl Traits {
    fn of(expression: &str) -> Option<Self> {
        let qwen = Self {
            has_contractions: true,
            cuts_by_case: false,
            groups_digits: false,
            has_slash_tails: false,
            has_marks_as_letters: false,
            sets_han_apart: false,
        };
        let o200k = Self { cuts_by_case: true, groups_digits: true, has_slash_tails: true, ..qwen };
        Some(match expression {
            patterns::QWEN => qwen,
            patterns::QWEN35 => Self { has_marks_as_letters: true, ..qwen },
            patterns::LLAMA3 => Self { groups_digits: true, ..qwen },
            patterns::MEGATRON_V1 => Self { has_contractions: false, ..qwen },
            patterns::O200K => o200k,
            patterns::TEKKEN => Self { has_contractions: false, groups_digits: false, ..o200k },
            patterns::KIMI => Self { has_slash_tails: false, sets_han_apart: true, ..o200k },
            _ => return None,
        })
    }

    fn class(self, c: char) -> Class {
        static HAN: LazyLock<SysRegex> = LazyLock::new(|| categories::compile(r"\p{Han}"));
        let is_han = self.sets_han_apart && categories::matches(&HAN, c);
        match category(c) {
            // A few Han characters are also numbers or symbols, and can continue a run of those.
            NUMBER if is_han => APART | NUMBER,
            MARK | OTHER if is_han => APART | OTHER,
            _ if is_han => APART,
            class if self.cuts_by_case => class,
            MARK if !self.has_marks_as_letters => OTHER,
            UPPER | LOWER | MARK => CASELESS,
            class => class,
        }
    }
}

pub(crate) struct Modern {
    classes: Classes,
    traits: Traits,
}

impl Modern {
    pub(crate) fn of(expression: &str) -> Option<Self> {
        let traits = Traits::of(expression)?;
        Some(Self { classes: Classes::new(move |c| traits.class(c)), traits })
    }

    #[inline]
    fn contraction(&self, text: &[u8]) -> Option<usize> {
        match text.strip_prefix(b"'").filter(|_| self.traits.has_contractions)? {
            [b's' | b't' | b'm' | b'd' | b'S' | b'T' | b'M' | b'D', ..] => Some(2),
            [b'r' | b'v' | b'R' | b'V', b'e' | b'E', ..] | [b'l' | b'L', b'l' | b'L', ..] => {
                Some(3)
            }
            // The long s folds to an s.
            [0xc5, 0xbf, ..] => Some(3),
            _ => None,
        }
    }

    /// The end of the letters that start at `start`, or at `second` if that is after a prefix.
    #[inline]
    fn letters_end(&self, text: &str, start: usize, second: usize) -> Option<usize> {
        let run =
            |from, class| Some(self.classes.skip(text, from, class)).filter(|&end| end > from);
        if !self.traits.cuts_by_case {
            let contraction = self.contraction(&text.as_bytes()[start..]);
            return contraction.map(|len| start + len).or_else(|| run(second, LETTER));
        }
        let end = self.small_letters_end(text, second);
        // A mark can be a prefix or a letter.
        let end = end.or_else(|| (second > start).then(|| self.small_letters_end(text, start))?);
        let end = end.or_else(|| run(second, UPPER))?;
        Some(end + self.contraction(&text.as_bytes()[end..]).unwrap_or(0))
    }

    /// The end of a match of any uppercase letters followed by at least one lowercase letter. A
    /// caseless letter or a mark counts as either.
    #[inline]
    fn small_letters_end(&self, text: &str, mut at: usize) -> Option<usize> {
        let mut end = None;
        loop {
            let (class, next) = self.classes.at(text, at);
            match class {
                LOWER => return Some(self.classes.skip(text, next, LOWER | CASELESS | MARK)),
                CASELESS | MARK => end = Some(next),
                UPPER => {}
                _ => return end,
            }
            at = next;
        }
    }
}

impl Rule for Modern {
    #[inline(never)]
    fn word_end(&self, text: &str, start: usize) -> usize {
        let (bytes, Self { classes, traits }) = (text.as_bytes(), self);
        let (class, next) = classes.at(text, start);
        if class & APART != 0 {
            return classes.skip(text, next, APART);
        }
        if class == NUMBER {
            let one_more = |at| match classes.at(text, at) {
                (class, next) if class & NUMBER != 0 && traits.groups_digits => next,
                _ => at,
            };
            return one_more(one_more(next));
        }
        let is_prefix = class & LETTER == 0 && !is_line_end(bytes[start]);
        if let Some(end) = self.letters_end(text, start, if is_prefix { next } else { start }) {
            return end;
        }
        let first = start + usize::from(bytes[start] == b' ');
        let end = classes.skip(text, first, SYMBOL);
        if end > first {
            let is_tail =
                |&&byte: &&u8| is_line_end(byte) || byte == b'/' && traits.has_slash_tails;
            return end + bytes[end..].iter().take_while(is_tail).count();
        }
        let end = classes.skip(text, start, SPACE);
        lines_end(text, start, end, end < text.len())
    }

    #[inline(always)]
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64 {
        let Traits { cuts_by_case, groups_digits, has_slash_tails, .. } = self.traits;
        let (mut small, mut capitals) = (block.between(b'a', b'z'), block.between(b'A', b'Z'));
        let non_ascii = block.non_ascii();
        let (mut caseless, mut apart, mut unknown, mut continuations) = (0, 0, non_ascii, 0);
        if let Some(classes) = self.classes.of_block(block, window) {
            (caseless, continuations) = (classes.of(CASELESS), block.continuations());
            if cuts_by_case {
                small |= classes.of(LOWER);
                capitals |= classes.of(UPPER);
                apart = classes.of(APART);
                // A combining mark is certain to count as a letter only if it follows a letter.
                let marks = classes.of(MARK);
                caseless |= spread_up(marks & (small | capitals | caseless) << 1, marks);
            }
            unknown &= !(small | capitals | caseless | apart | classes.of(OTHER));
        }
        let (letters, digits) = (small | capitals | caseless, block.between(b'0', b'9'));
        let whitespace = Whitespace::of(block);
        let symbols = !(letters | apart | digits | whitespace.all);

        let symbol_starts = run_starts(symbols) & !(block.equal(b' ') << 1);
        // The carry runs through a symbol's bytes, to the character after it.
        let prefixed = continuations.wrapping_add(symbol_starts << 1) | whitespace.blanks << 1;
        let tails = whitespace.tails(symbols);
        let mut starts = symbol_starts | run_starts(letters) & !prefixed | run_starts(apart);
        starts |= if groups_digits { every_third(digits) } else { digits };
        starts |= whitespace.starts(tails, 0);
        if has_slash_tails {
            unknown |= block.equal(b'/') & tails << 1;
        }
        if cuts_by_case {
            starts |= capitals & spread_up(small, small | caseless) << 1;
            if capitals & caseless << 1 != 0 {
                // Capitals that no other letter follows are cut from the caseless ones before them.
                let last_capitals = capitals & !(letters | unknown) >> 1;
                starts |= spread_down(last_capitals, capitals) & caseless << 1;
            }
        }

        let suffixes = if cuts_by_case { letters << 1 } else { u64::MAX };
        let mut last_end = usize::MAX;
        for at in positions(starts & suffixes & block.equal(b'\'')) {
            let Some(len) = self.contraction(&window[at..]) else { continue };
            if !cuts_by_case {
                starts |= bit(at + len);
            } else if at != last_end {
                last_end = at + len;
                starts = starts & !(bit(at) | bit(at + 2)) | bit(last_end);
                // The masks above took the contraction's letters for part of the next word.
                unknown |= non_ascii & bit(last_end);
            }
        }
        starts & certain_prefix(whitespace.all, unknown)
    }
}
