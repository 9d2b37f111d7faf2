//! The rules of tokenizers that are not byte-level.

use fearless_simd::{Level, Simd};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::categories::{CASELESS, OTHER, SPACE};
use super::{Cuts, Rule, Split, certain_prefix, whitespace_end};
use crate::definition::SPACE_MARK;
use crate::fast::block::{Block, WINDOW, bit, positions, run_starts};
use crate::fast::classes::Classes;

/// BERT's words and punctuation marks. A word may start with a space, or be nothing but spaces.
pub(crate) struct Bert(Classes);

impl Bert {
    pub(crate) fn new() -> Self {
        Self(Classes::new(|c| {
            let mut words = PreTokenizedString::from(format!("a{c}a"));
            let _ = BertPreTokenizer.pre_tokenize(&mut words);
            match words.get_splits(OffsetReferential::Normalized, OffsetType::Byte).len() {
                1 => CASELESS,
                2 => SPACE,
                _ => OTHER,
            }
        }))
    }
}

impl Rule for Bert {
    #[inline]
    fn word_end(&self, text: &str, start: usize) -> usize {
        match self.0.at(text, start + usize::from(text.as_bytes()[start] == b' ')) {
            (CASELESS, next) => self.0.skip(text, next, CASELESS),
            (OTHER, next) => next,
            _ => whitespace_end(text, start, self.0.skip(text, start, SPACE), true),
        }
    }

    #[inline(always)]
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64 {
        let (mut punctuation, mut unknown) = (block.punctuation(), block.non_ascii());
        if let Some(classes) = self.0.of_block(block, window) {
            punctuation |= classes.of(OTHER);
            unknown &= !(punctuation | classes.of(CASELESS));
        }
        let whitespace = block.whitespace();
        let words = run_starts(!(punctuation | whitespace)) | punctuation & !block.continuations();
        let words = words & !(block.equal(b' ') << 1);
        let spaces = run_starts(whitespace) | whitespace & !(whitespace >> 1);
        (words | spaces) & certain_prefix(whitespace, unknown)
    }
}

/// Cuts before each `▁`, unless it follows one of the bytes in `joins`.
pub(crate) struct Marks {
    pub joins: [bool; 256],
}

impl Rule for Marks {
    fn word_end(&self, text: &str, start: usize) -> usize {
        let (bytes, mark) = (text.as_bytes(), SPACE_MARK.as_bytes());
        let is_cut =
            |&at: &usize| bytes[at..].starts_with(mark) && !self.joins[bytes[at - 1] as usize];
        let candidates = memchr::memchr_iter(mark[0], &bytes[start + 1..]);
        candidates.map(|at| start + 1 + at).find(is_cut).unwrap_or(text.len())
    }

    #[inline(always)]
    fn starts<S: Simd>(&self, block: Block<S>, window: &[u8; WINDOW]) -> u64 {
        let mark = SPACE_MARK.as_bytes();
        let marks = block.equal(mark[0]) & block.equal(mark[1]) >> 1 & block.equal(mark[2]) >> 2;
        let joined = |at: usize| bit(at) * u64::from(self.joins[window[at - 1] as usize]);
        positions(marks & !1).fold(marks, |marks, at| marks ^ joined(at))
    }
}

/// Treats the whole text as one word.
pub(crate) struct Whole;

impl Split for Whole {
    fn split(&self, _: Level, text: &str, _: usize, cuts: &mut Cuts) -> usize {
        cuts[0] = text.len();
        1
    }
}
