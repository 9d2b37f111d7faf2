//! Normalizers that look no further than a character and its combining marks: Unicode's normal
//! forms, lower case, and BERT's. The reference does the work, once for each character.

use std::iter::once;
use std::sync::Arc;

use fearless_simd::{Level, dispatch};
use tokenizers::NormalizerWrapper;
use tokenizers::normalizer::Range;
use unicode_normalization_alignments::char::{canonical_combining_class, decompose_compatible};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::{Edits, Step};
use crate::char_table::CharTable;
use crate::definition::normalize;
use crate::fast::classes::{Class, Classes};

/// The class of a character that is not replaced and does not combine with the one before it.
const STAYS: Class = 1;
const MAY_CHANGE: Class = 2;

struct Facts {
    /// What the character becomes on its own, if not itself.
    replacement: Option<Box<str>>,
    /// Whether the result can depend on the characters before it. This is never true for an ASCII
    /// character that is unchanged.
    is_attached: bool,
}

pub(crate) struct ByCharacter {
    normalizer: NormalizerWrapper,
    facts: Arc<CharTable<Facts>>,
    classes: Classes,
    keeps_ascii: bool,
}

impl ByCharacter {
    pub(crate) fn new(normalizer: &NormalizerWrapper) -> Self {
        let own = normalizer.clone();
        let facts = CharTable::new(move |c| {
            let text = c.to_string();
            let result = normalize(&own, &text).ok().filter(|result| result.get() != text);
            let replacement: Option<Box<str>> = result.map(|result| result.get().into());
            // Combining marks on both sides of a deleted character can be reordered.
            Facts { is_attached: combines(c) || replacement.as_deref() == Some(""), replacement }
        });
        let keeps_ascii = facts.ascii().iter().all(|facts| facts.replacement.is_none());
        let facts = Arc::new(facts);
        let shared = facts.clone();
        let classes = Classes::new(move |c| match shared.get(c) {
            Facts { replacement: None, is_attached: false } => STAYS,
            _ => MAY_CHANGE,
        });
        Self { normalizer: normalizer.clone(), facts, classes, keeps_ascii }
    }

    /// Normalizes a character together with those attached to it.
    fn rewrite_cluster(&self, cluster: &str, start: usize, edits: &mut Edits) {
        if matches!(self.normalizer, NormalizerWrapper::NFC(_))
            && is_nfc_quick(cluster.chars()) == IsNormalized::Yes
        {
            return;
        }
        let Ok(result) = normalize(&self.normalizer, cluster) else { return };
        if result.get() == cluster {
            return;
        }
        let mut done = start;
        for (at, c) in result.get().char_indices() {
            let source = result.convert_offsets(Range::Normalized(at..at + c.len_utf8()));
            let end = done.max(start + source.map_or(0, |source| source.end));
            edits.replace(done..end, c.encode_utf8(&mut [0; 4]));
            done = end;
        }
        edits.replace(done..start + cluster.len(), "");
    }
}

impl Step for ByCharacter {
    fn run(&self, text: &str, edits: &mut Edits) {
        let mut at = 0;
        loop {
            let change = match self.keeps_ascii {
                true => dispatch!(Level::new(), simd => {
                    self.classes.skip_with_ascii(simd, text, at, STAYS)
                }),
                false => self.classes.skip(text, at, STAYS),
            };
            let Some(c) = text[change..].chars().next() else { return };
            let start = match self.facts.get(c).is_attached && change > at {
                true => text.floor_char_boundary(change - 1),
                false => change,
            };
            let next = change + c.len_utf8();
            let attached = text[next..].chars().take_while(|&c| self.facts.get(c).is_attached);
            at = next + attached.map(char::len_utf8).sum::<usize>();
            if at - start > c.len_utf8() {
                self.rewrite_cluster(&text[start..at], start, edits);
            } else if let Some(replacement) = &self.facts.get(c).replacement {
                edits.replace(start..at, replacement);
            }
        }
    }
}

/// Whether `c`, once decomposed, starts with something that is reordered or composed with the
/// character before it.
fn combines(c: char) -> bool {
    let mut first = None;
    decompose_compatible(c, |part| first = first.or(Some(part)));
    once(c)
        .chain(first)
        .any(|c| canonical_combining_class(c) != 0 || is_nfc_quick(once(c)) == IsNormalized::Maybe)
}
