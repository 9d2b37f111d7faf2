//! Normalizers that look no further than a character and its combining marks: Unicode's normal
//! forms, lower case, and BERT's. The reference does the work, once for each character.

use std::iter::once;

use tokenizers::NormalizerWrapper;
use tokenizers::normalizer::Range;
use unicode_normalization_alignments::char::{canonical_combining_class, decompose_compatible};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::{Edits, Step};
use crate::char_table::CharTable;
use crate::definition::normalize;

struct Facts {
    /// What the character becomes on its own, if not itself.
    replacement: Option<Box<str>>,
    /// Whether the result can depend on the characters before it. Never so for ASCII that stays.
    is_attached: bool,
}

pub struct ByCharacter {
    normalizer: NormalizerWrapper,
    facts: CharTable<Facts>,
    keeps_ascii: bool,
}

impl ByCharacter {
    pub fn new(normalizer: &NormalizerWrapper) -> Self {
        let own = normalizer.clone();
        let facts = CharTable::new(move |c| {
            let text = c.to_string();
            let result = normalize(&own, &text).ok().filter(|result| result.get() != text);
            let replacement: Option<Box<str>> = result.map(|result| result.get().into());
            // Marks on both sides of a deleted character can change places.
            Facts { is_attached: combines(c) || replacement.as_deref() == Some(""), replacement }
        });
        let keeps_ascii = facts.ascii().iter().all(|facts| facts.replacement.is_none());
        Self { normalizer: normalizer.clone(), facts, keeps_ascii }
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
        let (bytes, ascii) = (text.as_bytes(), self.facts.ascii());
        let stays =
            |&&byte: &&u8| ascii.get(byte as usize).is_some_and(|it| it.replacement.is_none());
        let mut at = 0;
        while at < text.len() {
            let mut num_plain = 0;
            if self.keeps_ascii {
                let blocks = bytes[at..].as_chunks::<32>().0.iter();
                num_plain = 32 * blocks.take_while(|block| block.is_ascii()).count();
            }
            num_plain += bytes[at + num_plain..].iter().take_while(stays).count();
            // Marks may follow the last of them.
            at += num_plain.saturating_sub(1);
            let mut chars = text[at..].chars().peekable();
            while let Some(first) = chars.next() {
                let mut end = at + first.len_utf8();
                while let Some(c) = chars.next_if(|&c| self.facts.get(c).is_attached) {
                    end += c.len_utf8();
                }
                if end > at + first.len_utf8() {
                    self.rewrite_cluster(&text[at..end], at, edits);
                } else if let Some(replacement) = &self.facts.get(first).replacement {
                    edits.replace(at..end, replacement);
                }
                at = end;
                if chars.peek().is_some_and(char::is_ascii) {
                    break;
                }
            }
        }
    }
}

/// Whether `c`, once decomposed, starts with something that is reordered or composed backwards.
fn combines(c: char) -> bool {
    let mut first = None;
    decompose_compatible(c, |part| first = first.or(Some(part)));
    once(c)
        .chain(first)
        .any(|c| canonical_combining_class(c) != 0 || is_nfc_quick(once(c)) == IsNormalized::Maybe)
}
