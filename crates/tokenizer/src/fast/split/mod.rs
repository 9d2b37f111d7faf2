//! Cuts text into words by a well-known pattern, with no regular expression.
//!
//! Each rule has two forms. One finds the end of a single word in any text. The other finds all the
//! words in a block with a few dozen operations on bit masks, and stops at a character that it does
//! not know, such as an emoji. No rule looks behind the start of a word, so each block begins at
//! the start of a word and needs nothing from the block before.

pub(super) mod categories;
mod deepseek;
mod gpt2;
mod modern;
mod simple;

pub(super) use deepseek::DeepSeek;
use fearless_simd::{Level, Simd, dispatch};
pub(super) use gpt2::Gpt2;
pub(super) use modern::Modern;
pub(super) use simple::{Bert, Marks, Whole};

use super::block::{BLOCK, Block, WINDOW, below, run_starts, spread_down, spread_up, window};
use crate::patterns;

/// Words are found in batches, so that their cache lines can be fetched ahead of use.
pub(super) const MAX_WORDS: usize = 256;

/// Where each word of a batch ends.
pub(super) type Cuts = [usize; MAX_WORDS];

pub(super) trait Split: Send + Sync {
    /// Writes the ends of the next words from `start` to `cuts`, and returns how many. `start` must
    /// be before the end of the text, and at least one word is found.
    fn split(&self, level: Level, text: &str, start: usize, cuts: &mut Cuts) -> usize;
}

/// The rule for a well-known expression.
pub(super) fn of_expression(expression: &str) -> Option<Box<dyn Split>> {
    Some(match &*patterns::with_escapes(expression) {
        patterns::GPT2 => Box::new(Gpt2::new(false)),
        other => Box::new(Modern::of(other)?),
    })
}

trait Rule: Send + Sync {
    /// The end of the word that starts at `start`.
    fn word_end(&self, text: &str, start: usize) -> usize;

    /// A mask of the word starts in `block`, which is the beginning of `window`. It may stop early,
    /// but it misses no start before the last one that it marks.
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64;
}

impl<R: Rule> Split for R {
    fn split(&self, level: Level, text: &str, start: usize, cuts: &mut Cuts) -> usize {
        dispatch!(level, simd => split_with(simd, self, text, start, cuts))
    }
}

#[inline(always)]
fn split_with<S: Simd>(
    simd: S,
    rule: &impl Rule,
    text: &str,
    mut start: usize,
    cuts: &mut Cuts,
) -> usize {
    let (mut count, mut spare) = (0, [0; WINDOW]);
    while start < text.len() && count + BLOCK <= MAX_WORDS {
        let window = window(&text.as_bytes()[start..], &mut spare);
        let mut starts = rule.starts(Block::new(simd, window), window) & !1;
        if starts == 0 {
            start = rule.word_end(text, start);
            cuts[count] = start;
            count += 1;
            continue;
        }
        let (num_words, last) = (starts.count_ones() as usize, starts.ilog2() as usize);
        // Writing 16 entries at a time, even past the last word, avoids an unpredictable branch.
        for group in cuts[count..count + BLOCK].as_chunks_mut::<16>().0 {
            for cut in group {
                *cut = start + starts.trailing_zeros() as usize;
                starts &= starts.wrapping_sub(1);
            }
            if starts == 0 {
                break;
            }
        }
        count += num_words;
        start += last;
    }
    count
}

/// The part of a block whose word starts are certain: up to the last byte that is not whitespace
/// and comes before every `unknown` byte. Whitespace after that is excluded, because how it is
/// split depends on what follows it.
#[inline(always)]
fn certain_prefix(whitespace: u64, unknown: u64) -> u64 {
    let solid = !whitespace & below(unknown.trailing_zeros() as usize);
    u64::MAX.unbounded_shr(solid.leading_zeros())
}

/// The end of the match of `\s+(?!\S)|\s+` in the whitespace `start..end`. If a word follows, the
/// last of several whitespace characters is left for that word.
#[inline]
fn whitespace_end(text: &str, start: usize, end: usize, is_followed: bool) -> usize {
    let last = text.floor_char_boundary(end - 1);
    if is_followed && last > start { last } else { end }
}

/// The same for `\s*[\r\n]+|\s+(?!\S)|\s+`.
#[inline]
fn lines_end(text: &str, start: usize, end: usize, is_followed: bool) -> usize {
    match text.as_bytes()[start..end].iter().rposition(|&byte| is_line_end(byte)) {
        Some(last) => start + last + 1,
        None => whitespace_end(text, start, end, is_followed),
    }
}

fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

/// The ASCII whitespace of a block, for a pattern that ends with
/// `[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`.
struct Whitespace {
    all: u64,
    line_ends: u64,
    /// The whitespace other than `\r` and `\n`.
    blanks: u64,
}

impl Whitespace {
    #[inline(always)]
    fn of<S: Simd>(block: Block<S>) -> Self {
        let (all, line_ends) = (block.whitespace(), block.equal(b'\n') | block.equal(b'\r'));
        Self { all, line_ends, blanks: all & !line_ends }
    }

    /// The line ends that belong to the symbols before them.
    #[inline(always)]
    fn tails(&self, symbols: u64) -> u64 {
        spread_up(self.line_ends & symbols << 1, self.line_ends)
    }

    /// The starts of the words that begin with whitespace. The pattern treats a byte in
    /// `boundaries` as the end of the text.
    #[inline(always)]
    fn starts(&self, tails: u64, boundaries: u64) -> u64 {
        let last_blanks = self.blanks & !(self.all >> 1);
        run_starts(self.all & !tails)
            | last_blanks & !(boundaries >> 1)
            | spread_down(last_blanks, self.blanks) & self.line_ends << 1
    }
}

#[cfg(test)]
mod tests;
