//! Where a long word can be cut without changing its tokens.
//!
//! Chinese and Japanese have no spaces, so their "words" are whole clauses, which seldom repeat.
//! But if no token contains the two characters on either side of a position, no merge can cross
//! that position, and each side gets the tokens that it would get alone. Such pieces are short, and
//! they do repeat.

use std::ops::Range;

use super::filter::{Filter, scramble};

const NUM_ROWS: usize = 1 << 10;

/// The pairs of adjacent characters that occur inside tokens. A byte-level token may hold only the
/// end of the first character or the start of the second. Such a partial character is represented
/// by its byte next to the boundary.
pub(crate) struct CharPairs {
    both_whole: Filter,
    /// By the hash of the first character, a bit for each byte that may start the second.
    first_whole: Box<[u64; NUM_ROWS]>,
    /// By the hash of the second character, a bit for each byte that may end the first.
    second_whole: Box<[u64; NUM_ROWS]>,
    /// By the byte that ends the first character, a bit for each byte that may start the second.
    neither_whole: [u64; 64],
    /// The bytes that have no token, if valid text can contain any. Dropping such a byte makes its
    /// neighbours adjacent, so a word that has one is not cut.
    dropped: Option<[bool; 256]>,
    /// Whether a piece of a word can get different tokens than a whole word with the same bytes, as
    /// under `ignore_merges`.
    pub pieces_can_differ: bool,
}

impl CharPairs {
    pub(crate) fn new(
        num_tokens: usize,
        dropped: Option<[bool; 256]>,
        pieces_can_differ: bool,
    ) -> Self {
        Self {
            dropped,
            both_whole: Filter::new(num_tokens, 4),
            first_whole: bytemuck::zeroed_box(),
            second_whole: bytemuck::zeroed_box(),
            neither_whole: [0; _],
            pieces_can_differ,
        }
    }

    pub(crate) fn add_token(&mut self, token: &[u8]) {
        let is_start = |&at: &usize| token[at] & 0xc0 != 0x80;
        let whole = |at: usize| Some(code(token.get(at..at + width(token[at]))?));
        let mut before = None;
        for at in (0..token.len()).filter(is_start) {
            let (first, second) = (before, whole(at));
            before = second;
            let Some(&last) = token[..at].last().filter(|last| *last | token[at] >= 0x80) else {
                continue;
            };
            match (first, second) {
                (Some(first), Some(second)) => self.both_whole.insert(first << 32 | second),
                (Some(first), None) => self.first_whole[row(first)] |= 1 << (token[at] % 64),
                (None, Some(second)) => self.second_whole[row(second)] |= 1 << (last % 64),
                (None, None) => self.neither_whole[last as usize % 64] |= 1 << (token[at] % 64),
            }
        }
    }

    /// Calls `visit` with the ends of the pieces of `text[word]`, in batches. The word must be
    /// UTF-8. It is never cut between two ASCII characters.
    #[inline(always)]
    pub(crate) fn for_each_cut(
        &self,
        text: &[u8],
        word: Range<usize>,
        mut visit: impl FnMut(&[usize]),
    ) {
        let bytes = &text[word.clone()];
        if self.dropped.as_ref().is_some_and(|it| bytes.iter().any(|&byte| it[usize::from(byte)])) {
            return visit(&[word.end]);
        }
        let (mut ends, mut count) = ([0; 32], 0);
        let (mut first, mut at) = character(text, word.start);
        while at < word.end {
            let (second, next) = character(text, at);
            let (last, lead) = (text[at - 1], text[at]);
            let leads = self.first_whole[row(first)] | self.neither_whole[last as usize % 64];
            let by_parts = leads >> (lead % 64) | self.second_whole[row(second)] >> (last % 64);
            let is_joined = self.both_whole.may_contain(first << 32 | second)
                | (by_parts & 1 != 0)
                | (last | lead).is_ascii();
            ends[count % 32] = at;
            count += usize::from(!is_joined);
            if count == ends.len() {
                visit(&ends);
                count = 0;
            }
            (first, at) = (second, next);
        }
        ends[count % 32] = word.end;
        visit(&ends[..=count]);
    }
}

/// The number of bytes of the character that starts with `lead`.
#[inline(always)]
fn width(lead: u8) -> usize {
    lead.leading_ones().clamp(1, 4) as usize
}

/// The bytes of a character as a number.
#[inline(always)]
fn code(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |code, &byte| code << 8 | u64::from(byte))
}

/// The code of the character at `at`, and where the next one starts.
#[inline(always)]
fn character(text: &[u8], at: usize) -> (u64, usize) {
    match text[at..].first_chunk::<4>() {
        Some(&bytes @ [0xe0..0xf0, ..]) => {
            (u64::from(u32::from_le_bytes(bytes) & 0xff_ffff), at + 3)
        }
        _ => (code(&text[at..at + width(text[at])]), at + width(text[at])),
    }
}

#[inline(always)]
fn row(code: u64) -> usize {
    (scramble(code) >> 54) as usize
}
