//! Steps that add, replace or remove fixed text.

use memchr::memmem::Finder;

use super::{Edits, Step};
use crate::definition::SPACE_MARK;

/// Puts a prefix before a text.
pub(crate) struct Prepend {
    pub prefix: String,
    pub even_if_present: bool,
}

impl Step for Prepend {
    fn run(&self, text: &str, edits: &mut Edits) {
        if !text.is_empty() && (self.even_if_present || !text.starts_with(&self.prefix)) {
            edits.insert(0, &self.prefix);
        }
    }
}

pub(crate) struct Replace {
    old: Finder<'static>,
    new: String,
    /// Whether the spaces that follow a match belong to it.
    takes_spaces: bool,
}

impl Replace {
    pub(crate) fn new(old: &str, new: &str) -> Self {
        Self { old: Finder::new(old).into_owned(), new: new.to_owned(), takes_spaces: false }
    }

    /// Replaces each run of two or more spaces.
    pub(crate) fn runs_of_spaces(new: &str) -> Self {
        Self { takes_spaces: true, ..Self::new("  ", new) }
    }
}

impl Step for Replace {
    fn run(&self, text: &str, edits: &mut Edits) {
        let (bytes, mut at) = (text.as_bytes(), 0);
        while let Some(start) = self.old.find(&bytes[at..]).map(|found| at + found) {
            at = start + self.old.needle().len();
            at += bytes[at..].iter().take_while(|&&byte| self.takes_spaces && byte == b' ').count();
            edits.replace(start..at, &self.new);
        }
    }
}

/// Turns each space into `▁`.
pub(crate) struct MarkSpaces;

impl Step for MarkSpaces {
    fn run(&self, _: &str, edits: &mut Edits) {
        edits.mark_spaces();
    }
}

/// Removes whitespace from the ends of a text.
pub(crate) struct Strip {
    pub left: bool,
    pub right: bool,
}

impl Step for Strip {
    fn run(&self, text: &str, edits: &mut Edits) {
        let start = if self.left { text.len() - text.trim_start().len() } else { 0 };
        let end = if self.right { text.trim_end().len().max(start) } else { text.len() };
        for range in [0..start, end..text.len()].into_iter().filter(|range| !range.is_empty()) {
            edits.replace(range, "");
        }
    }
}

/// Removes all whitespace and starts each word with `▁`, as `WhitespaceSplit` followed by
/// `Metaspace` does.
pub(crate) struct MarkWords;

impl Step for MarkWords {
    fn run(&self, text: &str, edits: &mut Edits) {
        let mut done = 0;
        for word in text.split_whitespace() {
            let start = word.as_ptr().addr() - text.as_ptr().addr();
            let mark = if word.starts_with(SPACE_MARK) { "" } else { SPACE_MARK };
            edits.put(done..start, mark, text.ceil_char_boundary(start + 1));
            done = start + word.len();
        }
        edits.replace(done..text.len(), "");
    }
}
