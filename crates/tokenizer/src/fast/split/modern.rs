//! The patterns that descend from OpenAI's cl100k: Llama 3, Qwen, o200k and Tekken.

use super::block::{Block, bit, positions, run_starts};
use super::classes::{CASELESS, Classes, LETTER, LOWER, MARK, NUMBER, SPACE, SYMBOL, UPPER};
use super::{Rule, settled, whitespace_end};
use crate::patterns;

pub struct Modern {
    classes: Classes,
    /// Whether `'s` and its like are words. If words are cut by case, they end the word before.
    has_contractions: bool,
    /// Whether a capital after a small letter starts a word. Such patterns also add slashes to the
    /// line ends that follow symbols.
    cuts_by_case: bool,
    /// Whether numbers are cut into threes, rather than single digits.
    groups_digits: bool,
}

impl Modern {
    pub fn of(expression: &str) -> Option<Self> {
        let (has_contractions, cuts_by_case, groups_digits) = match expression {
            patterns::LLAMA3 => (true, false, true),
            patterns::QWEN => (true, false, false),
            patterns::MEGATRON_V1 => (false, false, false),
            patterns::O200K => (true, true, true),
            patterns::TEKKEN => (false, true, false),
            _ => return None,
        };
        Some(Self { classes: Classes::new(false), has_contractions, cuts_by_case, groups_digits })
    }

    #[inline]
    fn contraction(&self, text: &[u8]) -> Option<usize> {
        match text.strip_prefix(b"'").filter(|_| self.has_contractions)? {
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
        if !self.cuts_by_case {
            let contraction = self.contraction(&text.as_bytes()[start..]);
            return contraction.map(|len| start + len).or_else(|| run(second, LETTER));
        }
        let end = self.small_letters_end(text, second);
        // A mark can be a prefix or a letter.
        let end = end.or_else(|| (second > start).then(|| self.small_letters_end(text, start))?);
        let end = end.or_else(|| run(second, UPPER))?;
        Some(end + self.contraction(&text.as_bytes()[end..]).unwrap_or(0))
    }

    /// The end of any capitals and at least one small letter. What has no case counts as either.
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
    #[inline]
    fn word_end(&self, text: &str, start: usize) -> usize {
        let (bytes, classes) = (text.as_bytes(), &self.classes);
        let (class, next) = classes.at(text, start);
        if class == NUMBER {
            let one_more = |at| match classes.at(text, at) {
                (NUMBER, next) if self.groups_digits => next,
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
            let is_tail = |&&byte: &&u8| is_line_end(byte) || (byte == b'/' && self.cuts_by_case);
            return end + bytes[end..].iter().take_while(is_tail).count();
        }
        let end = classes.skip(text, start, SPACE);
        match bytes[start..end].iter().rposition(|&byte| is_line_end(byte)) {
            Some(last) => start + last + 1,
            None => whitespace_end(text, start, end, end < text.len()),
        }
    }

    #[inline(always)]
    fn starts(&self, block: Block, rest: &[u8]) -> u64 {
        let (small, capitals) = (block.between(b'a', b'z'), block.between(b'A', b'Z'));
        let (letters, digits) = (small | capitals, block.between(b'0', b'9'));
        let (whitespace, line_ends) = (block.whitespace(), block.equal(b'\n') | block.equal(b'\r'));
        let (symbols, blanks) = (!(letters | digits | whitespace), whitespace & !line_ends);

        let symbol_starts = run_starts(symbols) & !(block.equal(b' ') << 1);
        let mut starts = symbol_starts | run_starts(letters) & !((symbol_starts | blanks) << 1);
        starts |= if self.groups_digits { every_third(digits) } else { digits };
        // Adding a run's first bit clears the run.
        let tails = line_ends & !line_ends.wrapping_add(line_ends & symbols << 1);
        let last_blanks = blanks & !(whitespace >> 1);
        starts |= run_starts(whitespace & !tails) | last_blanks;
        starts |= spread_down(last_blanks, blanks) & line_ends << 1;

        let mut unknown = block.non_ascii();
        if self.cuts_by_case {
            starts |= capitals & small << 1;
            unknown |= block.equal(b'/') & tails << 1;
        }
        let suffixes = if self.cuts_by_case { letters << 1 } else { u64::MAX };
        let mut last_end = usize::MAX;
        for at in positions(starts & suffixes & block.equal(b'\'')) {
            let Some(len) = self.contraction(&rest[at..]) else { continue };
            if !self.cuts_by_case {
                starts |= bit(at + len);
            } else if at != last_end {
                last_end = at + len;
                starts = starts & !(bit(at) | bit(at + 2)) | bit(last_end);
            }
        }
        starts & settled(whitespace, unknown)
    }
}

fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

/// The first bit of each run, the fourth, and so on.
#[inline(always)]
fn every_third(runs: u64) -> u64 {
    let (mut all, mut latest) = (0, run_starts(runs));
    while latest != 0 {
        all |= latest;
        latest = latest << 3 & runs & runs << 1 & runs << 2;
    }
    all
}

/// `seeds`, and the bits of `runs` that lead up to one without a gap.
#[inline(always)]
fn spread_down(mut seeds: u64, mut runs: u64) -> u64 {
    for distance in [1, 2, 4, 8, 16, 32] {
        seeds |= runs & seeds >> distance;
        runs &= runs >> distance;
    }
    seeds
}
