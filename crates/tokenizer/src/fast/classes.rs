//! A class for every character, such as letter or digit.
//!
//! A character is classified by the reference when it first occurs in a text. So we hold no Unicode
//! tables that could drift from the reference's, and loading a tokenizer fills none.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use fearless_simd::Simd;

use super::block::{BLOCK, Block, WINDOW, positions, window};

/// A character's class. Zero is reserved for the end of the text.
pub(super) type Class = u8;

/// A result that is not cached, so that the character is classified again next time.
pub(super) const UNDECIDED: Class = Class::MAX;

/// The table index of a four-byte character is its code point plus this gap. The entries in the gap
/// stay zero, and [`Classes::known`] reads one of them for such a character.
const GAP: usize = 0x1_0000;
const TABLE: usize = char::MAX as usize + 1 + GAP;

pub(super) struct Classes {
    ascii: [Class; 128],
    /// The class of each character, or zero if it has not occurred yet.
    table: Box<[AtomicU8; TABLE]>,
    ask: Box<dyn Fn(char) -> Class + Send + Sync>,
}

/// The classes of the characters of two or three bytes in a block.
pub(super) struct BlockClasses<S: Simd> {
    /// Each character's class at the position of its first byte, and zero elsewhere.
    classes: Block<S>,
    continuations: u64,
}

impl<S: Simd> BlockClasses<S> {
    /// All bytes of the characters that have exactly this class.
    #[inline(always)]
    pub(super) fn of(&self, class: Class) -> u64 {
        let firsts = self.classes.equal(class);
        firsts | self.continuations & !self.continuations.wrapping_add(firsts << 1)
    }
}

impl Classes {
    pub(super) fn new(ask: impl Fn(char) -> Class + Send + Sync + 'static) -> Self {
        Self {
            ascii: std::array::from_fn(|byte| ask(byte as u8 as char)),
            table: bytemuck::zeroed_box(),
            ask: Box::new(ask),
        }
    }

    /// The class of the character at `at`, and where the next one starts.
    #[inline(always)]
    pub(super) fn at(&self, text: &str, at: usize) -> (Class, usize) {
        match text.as_bytes().get(at) {
            None => (0, at),
            Some(&byte @ ..128) => (self.ascii[byte as usize], at + 1),
            Some(_) => {
                let c = text[at..].chars().next().unwrap_or_default();
                (self.of(c), at + c.len_utf8())
            }
        }
    }

    #[inline(always)]
    pub(super) fn of(&self, c: char) -> Class {
        let entry = &self.table[c as usize + if c.len_utf8() == 4 { GAP } else { 0 }];
        match entry.load(Relaxed) {
            0 => self.learn(c, entry),
            class => class,
        }
    }

    #[cold]
    fn learn(&self, c: char, entry: &AtomicU8) -> Class {
        let class = (self.ask)(c);
        if class != UNDECIDED {
            entry.store(class, Relaxed);
        }
        class
    }

    /// The end of the run that starts at `at`, of characters whose class has a bit of `wanted`.
    #[inline(always)]
    pub(super) fn skip(&self, text: &str, at: usize, wanted: Class) -> usize {
        self.skip_while(text, at, |class| class & wanted != 0)
    }

    /// The end of the run that starts at `at`, of characters whose class is wanted. `is_wanted`
    /// must be false for zero, which marks the end of the text.
    #[inline(always)]
    pub(super) fn skip_while(
        &self,
        text: &str,
        mut at: usize,
        is_wanted: impl Fn(Class) -> bool,
    ) -> usize {
        loop {
            match self.at(text, at) {
                (class, next) if is_wanted(class) => at = next,
                _ => return at,
            }
        }
    }

    /// The class of the character beyond ASCII that starts at `at`, found without a branch. It is
    /// zero for one that has four bytes, or that has not occurred yet.
    #[inline(always)]
    fn known(&self, window: &[u8; WINDOW], at: usize) -> Class {
        let (two, three) = (two_bytes(window, at), three_bytes(window, at));
        let code = std::hint::select_unpredictable(window[at % BLOCK] < 0xe0, two, three);
        self.table[code].load(Relaxed)
    }

    /// `None` if the block, which is the start of `window`, has no character of two or three bytes.
    #[inline(always)]
    pub(super) fn of_block<S: Simd>(
        &self,
        block: Block<S>,
        window: &[u8; WINDOW],
    ) -> Option<BlockClasses<S>> {
        let firsts = block.between(0xc2, 0xef);
        if firsts == 0 {
            return None;
        }
        let mut classes = [0; BLOCK];
        let of_three = block.between(0xe0, 0xef);
        for at in positions(firsts & !of_three) {
            classes[at % BLOCK] = self.table[two_bytes(window, at)].load(Relaxed);
        }
        for at in positions(of_three) {
            classes[at % BLOCK] = self.table[three_bytes(window, at)].load(Relaxed);
        }
        let classes = Block::new(block.simd(), &classes);
        Some(BlockClasses { classes, continuations: block.continuations() })
    }

    /// The offset of the first character from `at` on that is neither ASCII nor of this class.
    #[inline(always)]
    pub(super) fn skip_with_ascii<S: Simd>(
        &self,
        simd: S,
        text: &str,
        at: usize,
        class: Class,
    ) -> usize {
        let mut spare = [0; WINDOW];
        for start in (at..text.len()).step_by(BLOCK) {
            let window = window(&text.as_bytes()[start..], &mut spare);
            for offset in positions(Block::new(simd, window).between(0xc2, 0xf4)) {
                if self.known(window, offset) != class && self.at(text, start + offset).0 != class {
                    return start + offset;
                }
            }
        }
        text.len()
    }
}

/// The code point of a two-byte character.
#[inline(always)]
fn two_bytes(window: &[u8; WINDOW], at: usize) -> usize {
    usize::from(window[at % BLOCK] & 0x1f) << 6 | usize::from(window[at % BLOCK + 1] & 0x3f)
}

/// The code point of a three-byte character. For a four-byte character, the result is an index into
/// the gap.
#[inline(always)]
fn three_bytes(window: &[u8; WINDOW], at: usize) -> usize {
    two_bytes(window, at) << 6 | usize::from(window[at % BLOCK + 2] & 0x3f)
}
