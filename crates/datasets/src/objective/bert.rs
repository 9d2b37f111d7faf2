//! BERT: predict masked tokens, and whether two segments were swapped.

use serde::{Deserialize, Serialize};
use trainio_core::Result;

use super::draws::Disguise;
use super::masking::{Masker, Masking};
use super::{Draws, Reader, Text, extend_padded, megatron_pad, replace_with_zero, room_for};
use crate::source::RowShape;
use crate::vocabulary::Vocabulary;
use crate::{Batch, Values};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bert {
    pub seq_length: u32,
    pub classification_head: bool,
    #[serde(flatten)]
    pub masking: Masking,
    pub mask: u32,
    pub pad: Option<u32>,
}

impl Bert {
    pub fn shape(&self) -> RowShape {
        self.masking.row_shape(self.seq_length - 3, 1 + u32::from(self.classification_head))
    }

    pub fn batch(&self, vocabulary: &Vocabulary, reader: &mut impl Reader) -> Result<Batch> {
        let (count, length) = (reader.num_samples(), self.seq_length as usize);
        let shape = [count, length];
        let (mut tokens, mut types, mut labels) =
            (room_for(&shape)?, room_for(&shape)?, room_for(&shape)?);
        let (mut padding_mask, mut loss_mask) = (room_for(&shape)?, room_for(&shape)?);
        let (mut is_random, mut truncated) = (Vec::new(), Vec::new());
        let [cls, sep] = [self.masking.cls, self.masking.sep].map(|id| id.map(i64::from));

        let (mut text, mut ids) = (Text::default(), Vec::new());
        let mut masker = Masker::new(&self.masking, vocabulary);
        for start in (0..count).map(|sample| sample * length) {
            reader.read(&mut text)?;
            let (mut draws, target) = (reader.draws(), text.located.target);
            let (mut segments, is_swapped) = self.split(&text, vocabulary, &mut draws);
            is_random.push(if text.is_filler { -1 } else { is_swapped.into() });
            truncated.push((text.ids.len() > target as usize).into());
            trim(&mut segments, target as usize, &mut draws);

            ids.clear();
            ids.extend(cls);
            ids.extend_from_slice(segments[0]);
            ids.extend(sep);
            types.resize(start + ids.len(), 0);
            if !segments[1].is_empty() {
                ids.extend_from_slice(segments[1]);
                ids.extend(sep);
            }
            types.resize(start + ids.len(), 1);

            labels.resize(start + length, -1);
            loss_mask.resize(start + length, 0);
            let mut predict = |position: usize, id: i64| {
                if !text.is_filler {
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

            if is_megatron {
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
        batch.push("text", &shape, Values::I64(tokens));
        batch.push("types", &shape, Values::I64(types));
        batch.push("labels", &shape, Values::I64(labels));
        batch.push("is_random", &[count], Values::I64(is_random));
        batch.push("padding_mask", &shape, Values::I64(padding_mask));
        batch.push("loss_mask", &shape, Values::I64(loss_mask));
        batch.push("truncated", &[count], Values::I64(truncated));
        Ok(batch)
    }

    /// The two segments in the order shown, and whether that is the wrong one.
    fn split<'a>(
        &self,
        text: &'a Text,
        vocabulary: &Vocabulary,
        draws: &mut Draws,
    ) -> ([&'a [i64]; 2], bool) {
        let (ids, sentences) = (&text.ids[..], &text.located.runs);
        if !self.classification_head {
            return ([ids, &[]], false);
        }
        let edge = if sentences.len() > 1 {
            (sentences[1 + draws.below(sentences.len() - 1)].start - sentences[0].start) as usize
        } else {
            // A row within one sentence parts before a word, if there is one to part at.
            let drawn = 1 + draws.below(ids.len() - 1);
            let starts_word = |&at: &usize| !vocabulary.continues_word[ids[at] as usize];
            (drawn..ids.len()).chain((1..drawn).rev()).find(starts_word).unwrap_or(drawn)
        };
        let (first, second) = ids.split_at(edge);
        if draws.coin() { ([second, first], true) } else { ([first, second], false) }
    }
}

/// Takes tokens from either end of the longer segment until both fit. Stable rows fit already.
fn trim(segments: &mut [&[i64]; 2], target: usize, draws: &mut Draws) {
    while segments[0].len() + segments[1].len() > target {
        let longer = &mut segments[usize::from(segments[0].len() <= segments[1].len())];
        let start = usize::from(draws.coin());
        *longer = &longer[start..start + longer.len() - 1];
    }
}
