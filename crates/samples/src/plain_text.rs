//! Text that is not a chat: a document, or a prompt joined to its label.

use std::ops::Range;

use trainio_chat::SpecialTokensInText;
use trainio_core::{Error, Result, Sample};
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::SampleCounts;

#[derive(Default)]
pub(crate) struct PlainText {
    pub text: String,
    /// The byte at which training starts. None for a document, which has no prompt.
    pub label_start: Option<usize>,
    /// The byte ranges of the row's own values. The rest comes from a prompt template.
    pub values: Vec<Range<usize>>,
}

impl PlainText {
    pub(crate) fn push_value(&mut self, value: &str) {
        self.values.push(self.text.len()..self.text.len() + value.len());
        self.text.push_str(value);
    }

    pub(crate) fn start_label(&mut self) {
        self.label_start = Some(self.text.len());
    }

    /// The row's values that come before the label.
    pub(crate) fn prompts(&self) -> impl Iterator<Item = &str> {
        let before = self.values.iter().filter(|it| it.end <= self.label_start.unwrap_or(0));
        before.map(|range| &self.text[range.clone()]).filter(|it| !it.trim().is_empty())
    }

    /// The text that decides the row's side of the validation split.
    pub(crate) fn split_key(&self) -> String {
        let mut values: Vec<_> = self.prompts().collect();
        if values.is_empty() {
            values.extend(self.values.iter().map(|range| &self.text[range.clone()]));
        }
        values.join("\n")
    }

    /// Encodes the text in one piece, so its ids are those that the model sees at inference. A
    /// token is trained if it overlaps the label. The tokenizer's prefix and stop tokens are added.
    pub(crate) fn encode(
        &self,
        tokenizer: &Tokenizer,
        special_tokens: SpecialTokensInText,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        let (text, label_start) = (self.text.as_str(), self.label_start.unwrap_or(0));
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        if special_tokens == SpecialTokensInText::Text {
            encoder.encode_with_plain_ranges(text, &self.values, &mut ids, &mut ends)?;
        } else if self.label_start.is_none() {
            encoder.encode(text, &mut ids)?;
        } else {
            encoder.encode_with_ends(text, &mut ids, &mut ends)?;
        }
        if ids.is_empty() {
            return Ok(());
        }
        let (opening, stop) = (tokenizer.wrapping().0, stop_tokens(tokenizer)?);
        let num_prompt_tokens = ends.partition_point(|&end| end as usize <= label_start);
        let (prompt, label) = ids.split_at(num_prompt_tokens);
        let own_stop = find_final_stop(label, stop, text, tokenizer)?.map(|at| prompt.len() + at);
        let has_opening = ids.starts_with(opening);
        if !has_opening {
            sample.extend(opening, false);
        }
        sample.extend(prompt, false);
        sample.extend(label, true);
        if own_stop.is_none() {
            sample.extend(stop, true);
        }

        // Special tokens that would have been added around the text anyway are not counted.
        let inner = (if has_opening { opening.len() } else { 0 })..own_stop.unwrap_or(ids.len());
        let unknown = tokenizer.special_tokens().unk.as_ref().map(|unk| unk.id);
        let is_in_value = |index: usize| {
            let end = ends.get(index).map(|&end| end as usize);
            end.is_none_or(|end| self.values.iter().any(|it| it.start < end && end <= it.end))
        };
        // GPT-2 uses one token for both EOS and UNK, and never produces it for unknown text.
        let is_special =
            |id| tokenizer.is_special(id) && (Some(id) != unknown || stop.contains(&id));
        let special = inner.filter(|&index| is_special(ids[index]) && is_in_value(index));
        counts.num_special_tokens_in_text += special.count() as u64;
        if self.label_start.is_some() {
            counts.chats.num_empty_replies += u64::from(text[label_start..].trim().is_empty());
            let has_prompt_column = self.values.len() > 1;
            counts.num_empty_prompts +=
                u64::from(has_prompt_column && self.prompts().next().is_none());
        }
        Ok(())
    }
}

/// What the tokenizer puts after a text, or else its EOS.
fn stop_tokens(tokenizer: &Tokenizer) -> Result<&[u32]> {
    let closing = Some(tokenizer.wrapping().1).filter(|ids| !ids.is_empty());
    let eos = tokenizer.special_tokens().eos.as_ref().map(|eos| std::slice::from_ref(&eos.id));
    closing.or(eos).ok_or_else(|| {
        Error::unsupported(format!("`{}` names no token to end a sample with", tokenizer.name()))
            .with_hint("give a folder whose tokenizer_config.json has an `eos_token`")
    })
}

/// The index of the stop tokens that end `label`. White space may follow, as in a rendered chat.
fn find_final_stop(
    label: &[u32],
    stop: &[u32],
    text: &str,
    tokenizer: &Tokenizer,
) -> Result<Option<usize>> {
    // White space takes at most one token for each byte, and one more if a space is put before it.
    let most_after = text.len() - text.trim_end().len() + 1;
    let mut windows = label.windows(stop.len()).enumerate().rev().take(most_after + 1);
    let Some((at, _)) = windows.find(|(_, ids)| *ids == stop) else { return Ok(None) };
    Ok(tokenizer.decode(&label[at + stop.len()..])?.trim().is_empty().then_some(at))
}
