//! T5: the encoder sees a sentinel for each masked span, and the decoder writes the spans out.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, Sample};

use super::draws::SpanLengths;
use super::masking::{Masker, Masking};
use super::{
    NO_LOSS, extend_padded, extend_widened, megatron_pad, open_row, replace_with_zero, room_for,
};
use crate::order::RowShape;
use crate::vocabulary::Vocabulary;
use crate::{Batch, Field};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct T5 {
    pub seq_length: u32,
    pub seq_length_decoder: u32,
    #[serde(flatten)]
    pub masking: Masking,
    pub bos: u32,
    pub eos: u32,
    pub pad: Option<u32>,
    pub sentinels: Vec<u32>,
}

/// The tokens and the mask of the encoder or the decoder.
struct Side {
    length: usize,
    tokens: Vec<i64>,
    mask: Vec<i64>,
}

impl Side {
    fn new(count: usize, length: u32) -> Result<Self> {
        let shape = [count, length as usize];
        Ok(Self { length: shape[1], tokens: room_for(&shape)?, mask: room_for(&shape)? })
    }

    fn push(&mut self, ids: &[i64], pad: Option<u32>, is_megatron: bool) {
        let start = self.tokens.len();
        if is_megatron {
            let pad = megatron_pad(pad);
            extend_padded(&mut self.tokens, ids, self.length, pad);
            self.mask.extend(self.tokens[start..].iter().map(|&id| i64::from(id != pad)));
            replace_with_zero(&mut self.tokens[start..], pad);
        } else {
            extend_padded(&mut self.tokens, ids, self.length, pad.unwrap_or(0).into());
            self.mask.resize(start + ids.len(), 1);
            self.mask.resize(start + self.length, 0);
        }
    }
}

impl T5 {
    pub(crate) fn shape(&self) -> RowShape {
        self.masking.row_shape(self.seq_length - 2, 1)
    }

    /// Checks that there are enough sentinels and decoder positions for an average full row. The
    /// stable order masks a little less in the rare row that would need more.
    pub(crate) fn check_room(&self) -> Result<()> {
        let num_masked = self.masking.stable_budget(self.shape().max_tokens as usize);
        let num_spans = num_masked as f64 / SpanLengths::new(&self.masking).mean_words();
        self.check_fits("a full row masks about", num_masked, num_spans.ceil() as usize)
    }

    fn check_fits(&self, subject: &str, num_masked: usize, num_spans: usize) -> Result<()> {
        let found = || format!("{subject} {num_masked} tokens in {num_spans} spans");
        let (num_sentinels, length) = (self.sentinels.len(), self.seq_length_decoder);
        if num_spans > num_sentinels {
            return Err(Error::usage(format!(
                "{}, but there are {num_sentinels} sentinels",
                found()
            ))
            .with_hint("give more `sentinels` in `special_tokens`, or mask less"));
        }
        let num_needed = 1 + num_masked + num_spans;
        if num_needed > length as usize {
            return Err(Error::usage(format!("{}, but `seq_length_decoder` is {length}", found()))
                .with_hint(format!("raise it to {num_needed} or more, or mask less")));
        }
        Ok(())
    }

    pub(crate) fn batch(
        &self,
        vocabulary: &Vocabulary,
        is_hf: bool,
        samples: &[Sample],
    ) -> Result<Batch> {
        let count = samples.len();
        let mut encoder = Side::new(count, self.seq_length)?;
        let mut decoder = Side::new(count, self.seq_length_decoder)?;
        let (shape, decoder_shape) = ([count, encoder.length], [count, decoder.length]);
        let (mut labels, mut loss_mask) = (room_for(&decoder_shape)?, room_for(&decoder_shape)?);
        let mut truncated = Vec::new();

        let mut masker = Masker::new(&self.masking, vocabulary);
        let (mut text, mut spans) = (Vec::new(), Vec::new());
        let (mut shown, mut hidden) = (Vec::new(), Vec::new());
        for (row, sample) in samples.iter().enumerate() {
            let start = row * decoder_shape[1];
            let (mut draws, target) = open_row(sample);
            text.clear();
            extend_widened(&mut text, &sample.ids);
            let is_megatron = draws.is_megatron();
            truncated.push((text.len() > target as usize).into());
            text.truncate(target as usize);

            masker.start(&text, target, &draws);
            let max_spans = match is_megatron {
                true => usize::MAX,
                false => self.sentinels.len().min(decoder.length.saturating_sub(1 + masker.budget)),
            };
            spans.clear();
            masker.choose(&mut draws, max_spans, |span, _| {
                spans.push(span[0] as usize..span[span.len() - 1] as usize + 1);
            });
            masker.permute(&mut text, draws, |_, _| {});
            spans.sort_unstable_by_key(|span| span.start);
            if !is_megatron {
                // Merge adjacent spans, since nothing in the input would show where the first ends.
                spans.dedup_by(|next, span| {
                    (span.end == next.start).then(|| span.end = next.end).is_some()
                });
            }

            shown.clear();
            hidden.clear();
            hidden.push(self.bos.into());
            let (mut num_passed, mut num_masked) = (0, 0);
            for (number, span) in spans.iter().enumerate() {
                let sentinel = self.sentinels.get(number).map(|&id| i64::from(id));
                shown.extend_from_slice(&text[num_passed..span.start]);
                shown.extend(sentinel);
                hidden.extend(sentinel);
                let num_before = hidden.len();
                // In Megatron a span may reach across a separator, which is then lost.
                hidden.extend(text[span.clone()].iter().filter(|&&id| !self.is_separator(id)));
                (num_passed, num_masked) = (span.end, num_masked + hidden.len() - num_before);
            }
            shown.extend_from_slice(&text[num_passed..]);
            self.check_fits("a sample masks", num_masked, spans.len())?;

            let pads_as_megatron = is_megatron && !is_hf;
            encoder.push(&shown, self.pad, pads_as_megatron);
            decoder.push(&hidden, self.pad, pads_as_megatron);
            hidden.push(self.eos.into());
            let targets = if sample.is_padding() { &[] } else { &hidden[1..] };
            extend_padded(&mut labels, targets, decoder.length, if is_hf { NO_LOSS } else { -1 });
            if pads_as_megatron {
                replace_with_zero(&mut labels[start..], megatron_pad(self.pad));
            }
            loss_mask.resize(start + targets.len(), 1);
            loss_mask.resize(start + decoder.length, 0);
        }

        let mut batch = Batch::default();
        if is_hf {
            batch.push("input_ids", Field::I64(encoder.tokens, shape.into()));
            batch.push("attention_mask", Field::I64(encoder.mask, shape.into()));
            batch.push("decoder_input_ids", Field::I64(decoder.tokens, decoder_shape.into()));
            batch.push("decoder_attention_mask", Field::I64(decoder.mask, decoder_shape.into()));
            batch.push("labels", Field::I64(labels, decoder_shape.into()));
            return Ok(batch);
        }
        batch.push("text_enc", Field::I64(encoder.tokens, shape.into()));
        batch.push("text_dec", Field::I64(decoder.tokens, decoder_shape.into()));
        batch.push("labels", Field::I64(labels, decoder_shape.into()));
        batch.push("loss_mask", Field::I64(loss_mask, decoder_shape.into()));
        batch.push("truncated", Field::I64(truncated, [count].into()));
        batch.push("enc_mask", Field::I64(encoder.mask, shape.into()));
        batch.push("dec_mask", Field::I64(decoder.mask, decoder_shape.into()));
        Ok(batch)
    }

    fn is_separator(&self, id: i64) -> bool {
        [self.masking.cls, self.masking.sep].contains(&Some(id as u32))
    }
}
