//! The words that the reference's own pre-tokenizer finds, as bytes for our model.
//!
//! This serves a pipeline that changes text between its cuts, or that cuts again after `ByteLevel`
//! has written each byte as a letter, as Falcon's does. Such a cut can fall inside a character.

use std::ops::Range;

use tokenizers::normalizer::Range::Normalized;
use tokenizers::{PreTokenizedString, PreTokenizer, PreTokenizerWrapper};
use trainio_core::Result;

use super::rewrite::restore_ends;
use crate::definition::{byte_of_char, cannot_encode};

#[derive(Default)]
pub(super) struct ReferenceWords {
    /// All words, one after another.
    pub bytes: Vec<u8>,
    word_ends: Vec<usize>,
    /// For each byte, where its character ends in the original text. Filled only if the caller
    /// wants offsets.
    origins: Vec<u32>,
}

impl ReferenceWords {
    pub(super) fn new(
        pre_tokenizer: &PreTokenizerWrapper,
        text: &str,
        keeps_origins: bool,
    ) -> Result<Self> {
        let mut words = PreTokenizedString::from(text);
        pre_tokenizer.pre_tokenize(&mut words).map_err(cannot_encode)?;
        let mut reference_words = Self::default();
        let Self { bytes, word_ends, origins } = &mut reference_words;
        let copied = words.split(|_, word| {
            bytes.extend(word.get().chars().filter_map(byte_of_char));
            word_ends.push(bytes.len());
            let (start, end) = word.offsets_original();
            if keeps_origins {
                origins.extend(word.get().char_indices().map(|(at, c)| {
                    let source = word.convert_offsets(Normalized(at..at + c.len_utf8()));
                    source.map_or(end, |source| start + source.end) as u32
                }));
            }
            Ok(None::<tokenizers::Split>)
        });
        copied.map_err(cannot_encode)?;
        Ok(reference_words)
    }

    pub(super) fn words(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = std::iter::once(&0).chain(&self.word_ends);
        starts.zip(&self.word_ends).map(|(&start, &end)| start..end).filter(|it| !it.is_empty())
    }

    /// Maps token ends in `bytes` back to offsets in the original `text`.
    pub(super) fn restore(&self, text: &str, ends: &mut [u32]) {
        restore_ends(text, ends, |end| self.origins[end as usize - 1]);
    }
}
