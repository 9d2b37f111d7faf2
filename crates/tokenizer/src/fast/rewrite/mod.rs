//! Normalizers, and other steps that change text, with a mapping back to offsets in the original
//! text.

mod compiled;
mod literal;
mod unicode;

use std::ops::Range;

pub(super) use compiled::{ByGrapheme, SentencePiece};
pub(super) use literal::{MarkSpaces, MarkWords, Prepend, Replace, Strip};
pub(super) use unicode::ByCharacter;

use crate::definition::SPACE_MARK;

pub(super) type Steps = Vec<Box<dyn Step>>;

/// One change to a text.
pub(super) trait Step: Send + Sync {
    /// Reports its replacements, from left to right.
    fn run(&self, text: &str, edits: &mut Edits);
}

/// A text after some steps.
#[derive(Default)]
struct Version {
    text: String,
    /// For each byte, where its source ends in the text of the step before. Filled only if the
    /// caller wants offsets.
    origins: Vec<u32>,
}

/// Builds a step's output. A text that no step changes is never copied.
pub(super) struct Edits<'a> {
    source: &'a str,
    target: &'a mut Version,
    /// How many bytes of the source have been consumed. `None` until the first edit.
    done: Option<usize>,
    keeps_origins: bool,
}

impl Edits<'_> {
    #[inline]
    pub(super) fn replace(&mut self, range: Range<usize>, new: &str) {
        self.put(range.clone(), new, range.end);
    }

    /// As in the reference, new text belongs to the character that it is put before.
    #[inline]
    pub(super) fn insert(&mut self, at: usize, new: &str) {
        self.put(at..at, new, self.source.ceil_char_boundary(at + 1));
    }

    /// Replaces every space with `▁`. This must be the step's only edit.
    fn mark_spaces(&mut self) {
        if self.keeps_origins {
            let spaces = memchr::memchr_iter(b' ', self.source.as_bytes());
            return spaces.for_each(|at| self.replace(at..at + 1, SPACE_MARK));
        }
        // Spaces are so frequent that a table lookup for each byte beats copying the text between
        // them.
        static FORMS: [[u8; 4]; 256] = {
            let (mut forms, mut byte) = ([[0; 4]; 256], 0);
            while byte < 256 {
                forms[byte] = [byte as u8, 0, 0, 1];
                byte += 1;
            }
            forms[b' ' as usize] = *b"\xe2\x96\x81\x03";
            forms
        };
        let mut bytes = std::mem::take(&mut self.target.text).into_bytes();
        let mut buffer = [0; 1024 + 4];
        for chunk in self.source.as_bytes().chunks(256) {
            let mut len = 0;
            for &byte in chunk {
                let form = &FORMS[byte as usize];
                buffer[len % 1024..][..4].copy_from_slice(form);
                len += form[3] as usize;
            }
            bytes.extend_from_slice(&buffer[..len]);
        }
        // SAFETY: this is UTF-8 in which one whole character has been replaced by another.
        self.target.text = unsafe { String::from_utf8_unchecked(bytes) };
        self.done = Some(self.source.len());
    }

    /// Removes every trailing `suffix` from the result. This must be the step's last edit.
    fn trim_end(&mut self, suffix: &str) {
        self.replace(self.source.len()..self.source.len(), "");
        let text = &mut self.target.text;
        text.truncate(text.trim_end_matches(suffix).len());
    }

    #[inline]
    fn put(&mut self, range: Range<usize>, new: &str, origin: usize) {
        let kept = self.done.unwrap_or(0)..range.start;
        let Version { text, origins } = self.target;
        text.push_str(&self.source[kept.clone()]);
        text.push_str(new);
        if self.keeps_origins {
            origins.extend(kept.start as u32 + 1..kept.end as u32 + 1);
            origins.resize(text.len(), origin as u32);
        }
        self.done = Some(range.end);
    }
}

/// One thread's buffers for running steps.
#[derive(Default)]
pub(super) struct Rewriter {
    versions: Vec<Version>,
    num_used: usize,
}

impl Rewriter {
    #[inline]
    pub(super) fn run<'a>(
        &'a mut self,
        steps: &[Box<dyn Step>],
        text: &'a str,
        keeps_origins: bool,
    ) -> &'a str {
        self.num_used = 0;
        self.versions.resize_with(steps.len(), Version::default);
        for step in steps {
            let (earlier, later) = self.versions.split_at_mut(self.num_used);
            let (source, target) = (earlier.last().map_or(text, |it| &it.text), &mut later[0]);
            target.text.clear();
            target.origins.clear();
            let mut edits = Edits { source, target, done: None, keeps_origins };
            step.run(source, &mut edits);
            if edits.done.is_some() {
                edits.replace(source.len()..source.len(), "");
                self.num_used += 1;
            }
        }
        self.versions[..self.num_used].last().map_or(text, |it| &it.text)
    }

    /// Maps token ends in the output of the last [`Self::run`] back to offsets in its input `text`,
    /// and adds `offset` to them.
    pub(super) fn restore(&self, text: &str, offset: usize, ends: &mut [u32]) {
        let versions = &self.versions[..self.num_used];
        let origin = |end: u32, version: &Version| match end {
            0 => 0,
            _ => version.origins[end as usize - 1],
        };
        if !versions.is_empty() {
            restore_ends(text, ends, |end| versions.iter().rev().fold(end, origin));
        }
        ends.iter_mut().for_each(|end| *end = end.wrapping_add(offset as u32));
    }
}

/// Maps token ends in a rewritten text back to offsets in the original `text`. For an end, `origin`
/// returns the end of the original character that the token's last byte came from.
pub(super) fn restore_ends(text: &str, ends: &mut [u32], origin: impl Fn(u32) -> u32) {
    // Of the tokens that come from one character, only the last reaches its end. A token that
    // covers no text is not one of them.
    let (mut limit, mut next) = (u32::MAX, (u32::MAX, 0));
    for end in ends.iter_mut().rev() {
        if *end != next.0 {
            let whole = origin(*end);
            let character = text.floor_char_boundary((whole as usize).saturating_sub(1));
            next = (*end, limit.min(whole));
            limit = next.1.saturating_sub(1).max(character as u32).min(next.1);
        }
        *end = next.1;
    }
}
