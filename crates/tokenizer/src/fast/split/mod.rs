//! Cuts text into words, with no regular expression.
//!
//! Each rule has two forms. One finds the end of a single word in any text. The other finds all
//! the words in a block of ASCII with a few dozen operations on bit masks. No rule looks behind
//! the start of a word, so each block begins at one and needs nothing from the block before.

mod block;
mod classes;
mod gpt2;
mod modern;
mod simple;

use block::{BLOCK, Block, below};
pub use gpt2::Gpt2;
pub use modern::Modern;
pub use simple::{Bert, Marks, Whole};

/// Words are found in batches, so that their cache lines can be fetched ahead of use.
pub const MAX_WORDS: usize = 256;

/// Where each word of a batch ends.
pub type Cuts = [usize; MAX_WORDS];

pub trait Split: Send + Sync {
    /// Finds at least one word from `start`, which is not the end, and returns how many.
    fn split(&self, text: &str, start: usize, cuts: &mut Cuts) -> usize;
}

trait Rule: Send + Sync {
    /// Whether `starts` sees no further than the ASCII that a block begins with.
    const NEEDS_ASCII: bool = true;

    /// The end of the word that starts at `start`.
    fn word_end(&self, text: &str, start: usize) -> usize;

    /// Where words start in `block`, which is the beginning of `rest`. It may leave out the later
    /// ones, but none before one that it marks.
    fn starts(&self, block: Block, rest: &[u8]) -> u64;
}

impl<R: Rule> Split for R {
    fn split(&self, text: &str, mut start: usize, cuts: &mut Cuts) -> usize {
        let mut count = 0;
        let mut padded;
        while start < text.len() && count + BLOCK <= MAX_WORDS {
            let rest = &text.as_bytes()[start..];
            let mut starts = 0;
            if !R::NEEDS_ASCII
                || rest.first_chunk::<3>().is_some_and(|[a, b, c]| (a | b | c).is_ascii())
            {
                let block = match rest.first_chunk() {
                    Some(block) => block,
                    None => {
                        padded = [0xff; BLOCK];
                        padded[..rest.len()].copy_from_slice(rest);
                        &padded
                    }
                };
                starts = self.starts(Block(block), rest) & !1;
            }
            if starts == 0 {
                start = self.word_end(text, start);
                cuts[count] = start;
                count += 1;
                continue;
            }
            let (num_words, last) = (starts.count_ones() as usize, starts.ilog2() as usize);
            // Writing more than there are spares a branch that could not be predicted.
            for group in cuts[count..count + BLOCK].as_chunks_mut::<8>().0 {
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
}

/// The bits up to the last byte that is neither whitespace nor at or after an `unknown` one. How
/// whitespace is cut depends on what follows it.
#[inline(always)]
fn settled(whitespace: u64, unknown: u64) -> u64 {
    let solid = !whitespace & below(unknown.trailing_zeros() as usize);
    u64::MAX.unbounded_shr(solid.leading_zeros())
}

/// The end of `\s+(?!\S)|\s+`, given its run: the last character is left for the word that follows.
#[inline]
fn whitespace_end(text: &str, start: usize, end: usize, is_followed: bool) -> usize {
    let last = text.floor_char_boundary(end - 1);
    if is_followed && last > start { last } else { end }
}

#[cfg(test)]
mod tests;
