//! GPT-2's pattern, alone or after a step that cuts out each digit, as in SmolLM2 and StarCoder.

use super::block::{Block, bit, positions, run_starts};
use super::classes::{Classes, LETTER, LONE_DIGIT, NUMBER, SPACE, SYMBOL};
use super::{Rule, settled, whitespace_end};

pub struct Gpt2 {
    classes: Classes,
    has_lone_digits: bool,
}

impl Gpt2 {
    pub fn new(has_lone_digits: bool) -> Self {
        Self { classes: Classes::new(has_lone_digits), has_lone_digits }
    }
}

impl Rule for Gpt2 {
    #[inline]
    fn word_end(&self, text: &str, start: usize) -> usize {
        let rest = &text.as_bytes()[start..];
        if let Some(len) = contraction(rest) {
            return start + len;
        }
        let (class, next) = self.classes.at(text, start + usize::from(rest[0] == b' '));
        if let Some(run) = [LETTER, NUMBER, SYMBOL].into_iter().find(|run| class & run != 0) {
            return self.classes.skip(text, next, run);
        }
        if class == LONE_DIGIT && rest[0] != b' ' {
            return next;
        }
        let end = self.classes.skip(text, start, SPACE);
        whitespace_end(text, start, end, self.classes.at(text, end).0 & !LONE_DIGIT != 0)
    }

    #[inline(always)]
    fn starts(&self, block: Block, rest: &[u8]) -> u64 {
        let letters = block.between(b'a', b'z') | block.between(b'A', b'Z');
        let (digits, whitespace) = (block.between(b'0', b'9'), block.whitespace());
        let symbols = !(letters | digits | whitespace);
        let lone = if self.has_lone_digits { digits } else { 0 };
        let runs = run_starts(letters) | run_starts(digits) | run_starts(symbols);
        let last_spaces = whitespace & !((whitespace | lone) >> 1);
        let mut starts =
            runs & !(block.equal(b' ') << 1) | lone | run_starts(whitespace) | last_spaces;
        for at in positions(starts & block.equal(b'\'')) {
            if let Some(len) = contraction(&rest[at..]) {
                starts = starts & !bit(at + 1) | bit(at + len);
            }
        }
        starts & settled(whitespace, block.non_ascii())
    }
}

#[inline]
fn contraction(text: &[u8]) -> Option<usize> {
    match text {
        [b'\'', b's' | b't' | b'm' | b'd', ..] => Some(2),
        [b'\'', b'r' | b'v', b'e', ..] | [b'\'', b'l', b'l', ..] => Some(3),
        _ => None,
    }
}
