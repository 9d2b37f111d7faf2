//! GPT-2's pattern, alone or after a step that cuts out each digit, as in SmolLM2 and StarCoder.

use fearless_simd::Simd;

use super::categories::{APART, CASELESS, LETTER, MARK, NUMBER, OTHER, SPACE, category};
use super::{Rule, certain_prefix, whitespace_end};
use crate::fast::block::{Block, WINDOW, bit, positions, run_starts};
use crate::fast::classes::Classes;

pub(crate) struct Gpt2 {
    classes: Classes,
    has_lone_digits: bool,
}

impl Gpt2 {
    pub(crate) fn new(has_lone_digits: bool) -> Self {
        let classes = Classes::new(move |c| match category(c) {
            _ if has_lone_digits && c.is_numeric() => APART,
            class if class & LETTER != 0 => CASELESS,
            MARK => OTHER,
            class => class,
        });
        Self { classes, has_lone_digits }
    }
}

impl Rule for Gpt2 {
    #[inline(never)]
    fn word_end(&self, text: &str, start: usize) -> usize {
        let rest = &text.as_bytes()[start..];
        if let Some(len) = contraction(rest) {
            return start + len;
        }
        let (class, next) = self.classes.at(text, start + usize::from(rest[0] == b' '));
        if matches!(class, CASELESS | NUMBER | OTHER) {
            return self.classes.skip(text, next, class);
        }
        if class == APART && rest[0] != b' ' {
            return next;
        }
        let end = self.classes.skip(text, start, SPACE);
        whitespace_end(text, start, end, self.classes.at(text, end).0 & !APART != 0)
    }

    #[inline(always)]
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64 {
        let mut letters = block.between(b'a', b'z') | block.between(b'A', b'Z');
        let mut unknown = block.non_ascii();
        if let Some(classes) = self.classes.of_block(block, window) {
            letters |= classes.of(CASELESS);
            unknown &= !(letters | classes.of(OTHER));
        }
        let (digits, whitespace) = (block.between(b'0', b'9'), block.whitespace());
        let symbols = !(letters | digits | whitespace);
        let lone = if self.has_lone_digits { digits } else { 0 };
        let runs = run_starts(letters) | run_starts(digits) | run_starts(symbols);
        let last_spaces = whitespace & !((whitespace | lone) >> 1);
        let mut starts =
            runs & !(block.equal(b' ') << 1) | lone | run_starts(whitespace) | last_spaces;
        for at in positions(starts & block.equal(b'\'')) {
            if let Some(len) = contraction(&window[at..]) {
                starts = starts & !bit(at + 1) | bit(at + len);
            }
        }
        starts & certain_prefix(whitespace, unknown)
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
