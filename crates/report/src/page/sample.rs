//! A sample as spans of text. A long sample shows only its start and its end.

use std::ops::Range;

use serde::Serialize;
use trainio_core::Result;
use trainio_core::display::counted;

use crate::Decoder;

/// The number of evenly spaced samples that are shown, besides any extremes.
pub(crate) const NUM_SPACED: u64 = 8;
const END_TOKENS: u64 = 400;
/// Characters are capped too, because one token can decode to any amount of text.
const END_CHARS: usize = 6000;

/// Ids, and whether each is trained. Data without a mask has no flags.
type Tokens = (Vec<u32>, Vec<bool>);

#[derive(Serialize)]
pub(crate) struct Sample {
    title: String,
    detail: String,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    text: String,
    is_trained: bool,
    is_special: bool,
    /// Whether the text is a note about what was left out, rather than data.
    is_gap: bool,
}

impl Sample {
    pub(crate) fn new(
        title: String,
        detail: String,
        num_tokens: u64,
        decoder: &Decoder,
        read: impl Fn(Range<u64>) -> Result<Tokens>,
    ) -> Result<Self> {
        let mut sample = Self { title, detail, runs: Vec::new() };
        if num_tokens <= 2 * END_TOKENS {
            sample.add(read(0..num_tokens)?, 2 * END_CHARS, decoder);
        } else {
            sample.add(read(0..END_TOKENS)?, END_CHARS, decoder);
            let gap = sample.runs.len();
            sample.add_gap(format!("{} not shown", counted(num_tokens - 2 * END_TOKENS, "token")));
            sample.add(read(num_tokens - END_TOKENS..num_tokens)?, END_CHARS, decoder);
            // A cut may split a character, which must not look like corrupt data.
            if let [.., before, _, after] = &mut sample.runs[..gap + 2] {
                before.text = before.text.trim_end_matches(char::REPLACEMENT_CHARACTER).into();
                after.text = after.text.trim_start_matches(char::REPLACEMENT_CHARACTER).into();
            }
        }
        Ok(sample)
    }

    fn add(&mut self, (ids, trained): Tokens, mut num_chars: usize, decoder: &Decoder) {
        let style =
            |(at, &id): (usize, &u32)| (trained.get(at) == Some(&true), decoder.is_special(id));
        let (styles, mut start): (Vec<_>, _) = (ids.iter().enumerate().map(style).collect(), 0);
        for run in styles.chunk_by(PartialEq::eq) {
            let (span, (is_trained, is_special)) = (start..start + run.len(), run[0]);
            start = span.end;
            // A span that cannot be decoded is shown as ids, so that the user sees the bad ones.
            let text = decoder.decode(&ids, span.clone());
            if text.is_err() {
                self.add_gap(format!("no text for {}", counted(span.len() as u64, "id")));
            }
            let text = text.ok().flatten();
            let as_ids = || ids[span].iter().map(|id| format!("{id} ")).collect();
            let mut text = text.unwrap_or_else(as_ids);
            let cut = text.char_indices().nth(num_chars).map(|(at, _)| at);
            text.truncate(cut.unwrap_or(text.len()));
            num_chars -= text.chars().count();
            self.runs.push(Run { text, is_trained, is_special, is_gap: false });
            if cut.is_some() {
                return self.add_gap("more text not shown".into());
            }
        }
    }

    fn add_gap(&mut self, text: String) {
        self.runs.push(Run { text, is_trained: false, is_special: false, is_gap: true });
    }
}
