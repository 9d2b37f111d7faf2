//! BERT: predict masked tokens, and whether two segments were swapped.

use serde::{Deserialize, Serialize};
use trainio_core::{Result, Sample};

use super::draws::Disguise;
use super::masking::{Masker, Masking};
use super::{
    Draws, NO_LOSS, extend_padded, extend_widened, megatron_pad, open_row, replace_with_zero,
    room_for,
};
use crate::order::RowShape;
use crate::vocabulary::Vocabulary;
use crate::{Batch, Field};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bert {
    pub seq_length: u32,
    pub classification_head: bool,
    #[serde(flatten)]
    pub masking: Masking,
    pub mask: u32,
    pub pad: Option<u32>,
}

impl Bert {
    pub(crate) fn shape(&self) -> RowShape {
        self.masking.row_shape(self.seq_length - 3, 1 + u32::from(self.classification_head))
    }

    pub(crate) fn batch(
        &self,
        vocabulary: &Vocabulary,
        is_hf: bool,
        samples: &[Sample],
    ) -> Result<Batch> {
        let no_loss = if is_hf { NO_LOSS } else { -1 };
        let (count, length) = (samples.len(), self.seq_length as usize);
        let shape = [count, length];
        let (mut tokens, mut types, mut labels) =
            (room_for(&shape)?, room_for(&shape)?, room_for(&shape)?);
        let (mut padding_mask, mut loss_mask) = (room_for(&shape)?, room_for(&shape)?);
        let (mut is_random, mut truncated) = (Vec::new(), Vec::new());
        let [cls, sep] = [self.masking.cls, self.masking.sep].map(|id| id.map(i64::from));

        let mut ids = room_for(&[length])?;
        let mut masker = Masker::new(&self.masking, vocabulary);
        for (row, sample) in samples.iter().enumerate() {
            let start = row * length;
            let (mut draws, target) = open_row(sample);
            let (mut segments, is_swapped) =
                self.split(&sample.ids, &sample.ends, vocabulary, &mut draws);
            let is_padding = sample.is_padding();
            is_random.push(if is_padding { no_loss } else { is_swapped.into() });
            truncated.push((sample.ids.len() > target as usize).into());
            trim(&mut segments, target as usize, &mut draws);

            ids.clear();
            ids.extend(cls);
            extend_widened(&mut ids, segments[0]);
            ids.extend(sep);
            types.resize(start + ids.len(), 0);
            if !segments[1].is_empty() {
                extend_widened(&mut ids, segments[1]);
                ids.extend(sep);
            }
            types.resize(start + ids.len(), 1);

            labels.resize(start + length, no_loss);
            loss_mask.resize(start + length, 0);
            let mut predict = |position: usize, id: i64| {
                if !is_padding {
                    (labels[start + position], loss_mask[start + position]) = (id, 1);
                }
            };
            let is_megatron = draws.is_megatron();
            masker.start(&ids, target, &draws);
            masker.choose(&mut draws, usize::MAX, |span, draws| {
                for position in span.iter().map(|&position| position as usize) {
                    predict(position, ids[position]);
                    let replacements = &vocabulary.replacements;
                    ids[position] = match draws.disguise() {
                        Disguise::Mask => self.mask.into(),
                        Disguise::Random => replacements[draws.below(replacements.len())].into(),
                        Disguise::Unchanged => ids[position],
                    };
                }
            });
            masker.permute(&mut ids, draws, predict);

            if is_megatron && !is_hf {
                // Megatron fills both masks with the pad id itself, which is right only for 0.
                let pad = megatron_pad(self.pad);
                extend_padded(&mut tokens, &ids, length, pad);
                types.resize(start + length, pad);
                padding_mask
                    .extend(tokens[start..].iter().map(|&id| if id == pad { pad } else { 1 }));
                replace_with_zero(&mut tokens[start..], pad);
                replace_with_zero(&mut labels[start..], pad);
            } else {
                extend_padded(&mut tokens, &ids, length, self.pad.unwrap_or(0).into());
                types.resize(start + length, 0);
                padding_mask.resize(start + ids.len(), 1);
                padding_mask.resize(start + length, 0);
            }
        }

        let mut batch = Batch::default();
        if is_hf {
            batch.push("input_ids", Field::I64(tokens, shape.into()));
            batch.push("token_type_ids", Field::I64(types, shape.into()));
            batch.push("attention_mask", Field::I64(padding_mask, shape.into()));
            batch.push("labels", Field::I64(labels, shape.into()));
            if self.classification_head {
                // In transformers too, 0 says that the second segment follows the first.
                batch.push("next_sentence_label", Field::I64(is_random, [count].into()));
            }
            return Ok(batch);
        }
        batch.push("text", Field::I64(tokens, shape.into()));
        batch.push("types", Field::I64(types, shape.into()));
        batch.push("labels", Field::I64(labels, shape.into()));
        batch.push("is_random", Field::I64(is_random, [count].into()));
        batch.push("padding_mask", Field::I64(padding_mask, shape.into()));
        batch.push("loss_mask", Field::I64(loss_mask, shape.into()));
        batch.push("truncated", Field::I64(truncated, [count].into()));
        Ok(batch)
    }

    /// Returns the two segments in input order, and whether they are swapped.
    fn split<'a>(
        &self,
        ids: &'a [u32],
        sentence_ends: &[usize],
        vocabulary: &Vocabulary,
        draws: &mut Draws,
    ) -> ([&'a [u32]; 2], bool) {
        if !self.classification_head {
            return ([ids, &[]], false);
        }
        let edge = if sentence_ends.len() > 1 {
            sentence_ends[draws.below(sentence_ends.len() - 1)]
        } else {
            // A row within one sentence is cut before a word, if it has such a position.
            let drawn = 1 + draws.below(ids.len() - 1);
            let starts_word = |&at: &usize| !vocabulary.continues_word[ids[at] as usize];
            (drawn..ids.len()).chain((1..drawn).rev()).find(starts_word).unwrap_or(drawn)
        };
        let (first, second) = ids.split_at(edge);
        if draws.coin() { ([second, first], true) } else { ([first, second], false) }
    }
}

/// Trims either end of the longer segment until both fit. Rows in the stable order fit already.
fn trim(segments: &mut [&[u32]; 2], target: usize, draws: &mut Draws) {
    while segments[0].len() + segments[1].len() > target {
        let longer = &mut segments[usize::from(segments[0].len() <= segments[1].len())];
        let start = usize::from(draws.coin());
        *longer = &longer[start..start + longer.len() - 1];
    }
}
