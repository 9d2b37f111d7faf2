//! The three patterns of DeepSeek V3 and V4, in one pass.
//!
//! The first two cut out numbers, and runs of Chinese and Japanese. The third then runs within each
//! part, so it treats the edge of such a run as the end of the text. What it does not match, such
//! as control codes, stays together as a word.

use std::sync::LazyLock;

use fearless_simd::Simd;
use tokenizers::utils::SysRegex;

use super::categories::{self, APART, CASELESS, NUMBER, OTHER, SPACE, category};
use super::{Rule, Whitespace, certain_prefix, is_line_end, lines_end};
use crate::fast::block::{Block, WINDOW, every_third, run_starts};
use crate::fast::classes::{Class, Classes};

/// A letter or a mark.
const LETTER: Class = CASELESS;
/// Punctuation or a symbol.
const SYMBOL: Class = OTHER;
/// A character that the third pattern matches only before a letter.
const UNMATCHED: Class = 1;

pub(crate) struct DeepSeek(Classes);

impl DeepSeek {
    pub(crate) fn new() -> Self {
        static SYMBOLS: LazyLock<SysRegex> = LazyLock::new(|| categories::compile(r"[\p{P}\p{S}]"));
        Self(Classes::new(|c| {
            let class = match category(c) {
                class @ (NUMBER | SPACE) => class,
                OTHER if categories::matches(&SYMBOLS, c) => SYMBOL,
                OTHER => UNMATCHED,
                _ => LETTER,
            };
            let is_apart = matches!(c, '\u{4e00}'..='\u{9fa5}' | '\u{3040}'..='\u{30ff}');
            if is_apart { class | APART } else { class }
        }))
    }
}

impl Rule for DeepSeek {
    #[inline(never)]
    fn word_end(&self, text: &str, start: usize) -> usize {
        let (bytes, classes) = (text.as_bytes(), &self.0);
        let (class, next) = classes.at(text, start);
        let (part, following) = (class & APART, classes.at(text, next).0);
        let run = |from, wanted: Class| classes.skip_while(text, from, |it| it == wanted | part);
        let count = |from: usize, is_wanted: fn(u8) -> bool| {
            from + bytes[from..].iter().take_while(|&&byte| is_wanted(byte)).count()
        };
        let symbols_end = |from| match part {
            0 => count(run(from, SYMBOL), is_line_end),
            _ => run(from, SYMBOL),
        };
        match class & !APART {
            NUMBER => {
                let one_more = |at| match classes.at(text, at) {
                    (NUMBER, next) => next,
                    _ => at,
                };
                one_more(one_more(next))
            }
            LETTER => run(next, LETTER),
            SYMBOL => match count(next, |byte| byte.is_ascii_alphabetic()) {
                end if end > next && bytes[start].is_ascii() => end,
                _ => symbols_end(next),
            },
            _ if following == LETTER | part && !is_line_end(bytes[start]) => run(next, LETTER),
            SPACE if bytes[start] == b' ' && following == SYMBOL => symbols_end(next),
            SPACE => {
                let end = run(next, SPACE);
                let after = classes.at(text, end).0;
                lines_end(text, start, end, after != 0 && after & (NUMBER | APART) == 0)
            }
            _ => match run(next, UNMATCHED) {
                end if classes.at(text, end).0 == LETTER | part => {
                    text.floor_char_boundary(end - 1)
                }
                end => end,
            },
        }
    }

    #[inline(always)]
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64 {
        let ascii_letters = block.between(b'a', b'z') | block.between(b'A', b'Z');
        let (punctuation, digits) = (block.punctuation(), block.between(b'0', b'9'));
        let whitespace = Whitespace::of(block);
        let (mut letters, mut symbols, mut apart) = (ascii_letters, punctuation, 0);
        if let Some(classes) = self.0.of_block(block, window) {
            letters |= classes.of(LETTER);
            symbols |= classes.of(SYMBOL);
            apart = classes.of(LETTER | APART);
        }
        let symbol_starts = run_starts(symbols) & !(block.equal(b' ') << 1);
        // After ASCII punctuation, a word has only ASCII letters.
        let prefixed = (symbol_starts & punctuation) << 1 & ascii_letters;
        let starts = symbol_starts
            | run_starts(letters) & !(prefixed | whitespace.blanks << 1)
            | ascii_letters.wrapping_add(prefixed) & !ascii_letters
            | run_starts(apart)
            | every_third(digits)
            | whitespace.starts(whitespace.tails(symbols), digits | apart);
        starts
            & certain_prefix(whitespace.all, !(letters | symbols | apart | digits | whitespace.all))
    }
}
