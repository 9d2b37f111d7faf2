//! NeMo's own chat format: `<extra_id_1>Speaker`, a newline, then the turn.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result, Sample};
use trainio_tokenizer::{Encoder, Tokenizer};

use super::speaker_and_text;
use super::{Markers, encode};
use crate::SampleCounts;
use crate::columns::{Columns, wrong_type};

/// Where a turn's `label` goes.
#[derive(Clone, Copy, PartialEq)]
enum Labels {
    Unused,
    /// `VALUE_TO_TEXT`: the label conditions the text.
    BeforeText,
    /// `TEXT_TO_VALUE`: the label is what the model learns.
    AfterText,
}

struct Turn<'a> {
    speaker: &'a str,
    is_masked: bool,
    text: String,
}

pub(super) struct OwnChatFormat {
    markers: Markers,
    keep_defects: bool,
    num_anchor_tokens: usize,
    num_turn_start_tokens: usize,
    label_start_ids: Vec<u32>,
    end_of_name_ids: Vec<u32>,
}

impl OwnChatFormat {
    pub(super) fn new(tokenizer: &Tokenizer, markers: Markers, keep_defects: bool) -> Result<Self> {
        let encoder = &mut tokenizer.encoder();
        let num_anchor_tokens = encode(encoder, "\0")?.len();
        let mut ids = |text| encode_within_text(encoder, text, num_anchor_tokens);
        Ok(Self {
            keep_defects,
            num_anchor_tokens,
            num_turn_start_tokens: ids(&markers.turn_start)?.len(),
            label_start_ids: ids(&markers.label_start)?,
            end_of_name_ids: ids(&markers.end_of_name)?,
            markers,
        })
    }

    pub(super) fn encode(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        let Markers { system_turn_start, turn_start, end_of_turn, end_of_name, .. } = &self.markers;
        let labels = match columns.optional_text("type")?.as_deref() {
            None => Labels::Unused,
            Some("VALUE_TO_TEXT") => Labels::BeforeText,
            Some("TEXT_TO_VALUE") => Labels::AfterText,
            Some(other) => {
                return Err(wrong_type("type", "VALUE_TO_TEXT or TEXT_TO_VALUE", &other.into()));
            }
        };
        let mask = columns.optional_text("mask")?.unwrap_or("User".into());
        let turns = columns.list("conversations")?;
        let turns: Vec<_> =
            turns.iter().map(|turn| self.turn(turn, labels, &mask)).collect::<Result<_>>()?;
        if let Some(absent) =
            mask.split(',').find(|name| turns.iter().all(|turn| turn.speaker != *name))
        {
            return Err(Error::bad_row(format!(
                "the masked speaker `{}` has no turn",
                excerpt(absent)
            ))
            .with_hint("list the untrained speakers in the row's `mask`"));
        }

        let header = format!(
            "{system_turn_start}System{end_of_name}{}{end_of_turn}",
            columns.text("system")?
        );
        let mut text = header.clone();
        text.extend(turns.iter().map(|turn| turn.text.as_str()));
        if turns.last().is_some_and(|turn| !turn.is_masked) {
            text.push_str(turn_start);
        }
        sample.extend(&encode(encoder, &text)?, true);

        // Masking encodes pieces of the text again, which must not count its losses twice.
        let losses = encoder.take_losses();
        self.mask(&header, &turns, labels, encoder, sample)?;
        encoder.take_losses();
        counts.add_losses(losses);
        Ok(())
    }

    fn turn<'a>(&self, turn: &'a Value, labels: Labels, mask: &str) -> Result<Turn<'a>> {
        let Markers { turn_start, label_start, end_of_turn, end_of_name, .. } = &self.markers;
        let (speaker, value) = speaker_and_text(turn)?;
        let label = match &turn["label"] {
            Value::String(label) => format!("{label_start}{label}{end_of_name}"),
            other if other.is_null() || labels == Labels::Unused => String::new(),
            other => return Err(wrong_type("label", "text", other)),
        };
        let label_if = |place| if labels == place { label.as_str() } else { "" };
        let (before, after) = (label_if(Labels::BeforeText), label_if(Labels::AfterText));
        let is_masked = match self.keep_defects {
            true => mask.contains(speaker),
            false => mask.split(',').any(|name| name == speaker),
        };
        let text = format!("{turn_start}{speaker}{end_of_name}{before}{value}{end_of_turn}{after}");
        Ok(Turn { speaker, is_masked, text })
    }

    /// Finds each turn's tokens by encoding it alone, and masks those that are not trained.
    fn mask(
        &self,
        header: &str,
        turns: &[Turn],
        labels: Labels,
        encoder: &mut Encoder,
        sample: &mut Sample,
    ) -> Result<()> {
        let Sample { ids: all_ids, trained, .. } = sample;
        let mut clear = |from: usize, to: usize| {
            trained.iter_mut().take(to).skip(from).for_each(|is_trained| *is_trained = false);
        };
        let mut start = encode(encoder, header)?.len();
        clear(0, start);
        for (index, turn) in turns.iter().enumerate() {
            let ids = encode_within_text(encoder, &turn.text, self.num_anchor_tokens)?;
            let end = start + ids.len();
            if !self.keep_defects && all_ids.get(start..end) != Some(&ids) {
                return Err(Error::bad_row(format!(
                    "turn {} does not start and end between tokens",
                    index + 1
                ))
                .with_hint("use `special_tokens` that are single tokens of this tokenizer"));
            }
            let Some(num_opening_tokens) = self.num_opening_tokens(turn, &ids, labels, encoder)?
            else {
                clear(start, end);
                start = if self.keep_defects { start } else { end };
                continue;
            };
            // The start of a masked turn stays trained where it is the stop signal of a reply.
            let follows_reply = index > 1 || (index == 1 && labels == Labels::AfterText);
            if index == 0 && labels != Labels::AfterText {
                clear(start, end);
            } else if turn.is_masked {
                clear(start + if follows_reply { self.num_turn_start_tokens } else { 0 }, end);
            } else {
                clear(start, start + num_opening_tokens);
            }
            start = end;
        }
        Ok(())
    }

    /// How many tokens come before a turn's trained part. `None` if a label's end is not found.
    fn num_opening_tokens(
        &self,
        turn: &Turn,
        ids: &[u32],
        labels: Labels,
        encoder: &mut Encoder,
    ) -> Result<Option<usize>> {
        let name =
            format!("{}{}{}", self.markers.turn_start, turn.speaker, self.markers.end_of_name);
        let num_name_tokens = encode_within_text(encoder, &name, self.num_anchor_tokens)?.len();
        match (labels, end_of_first(&self.label_start_ids, ids)) {
            (Labels::AfterText, Some(label_start_end)) => Ok(Some(label_start_end)),
            (Labels::BeforeText, Some(end))
                if end == num_name_tokens + self.label_start_ids.len() =>
            {
                let label_end = end_of_first(&self.end_of_name_ids, &ids[num_name_tokens..]);
                Ok(label_end.map(|end| num_name_tokens + end))
            }
            (Labels::BeforeText, Some(_)) => {
                Err(Error::bad_row("a turn's text holds the label marker"))
            }
            _ => Ok(Some(num_name_tokens)),
        }
    }
}

/// Encodes `text` as if it followed other text. A NUL prefix absorbs any added leading space.
fn encode_within_text(
    encoder: &mut Encoder,
    text: &str,
    num_anchor_tokens: usize,
) -> Result<Vec<u32>> {
    Ok(encode(encoder, &format!("\0{text}"))?.into_iter().skip(num_anchor_tokens).collect())
}

fn end_of_first(needle: &[u32], ids: &[u32]) -> Option<usize> {
    (needle.len()..=ids.len()).find(|&end| ids[..end].ends_with(needle))
}
