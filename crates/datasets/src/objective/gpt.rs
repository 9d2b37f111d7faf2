//! GPT: predict the next token.

use serde::{Deserialize, Serialize};
use trainio_core::{Result, cpu};

use super::{Reader, Text, extend_padded, replace_with_zero, room_for};
use crate::source::WindowShape;
use crate::split::Split;
use crate::{Batch, Values};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpt {
    pub seq_length: u32,
    pub reset_position_ids: bool,
    pub reset_attention_mask: bool,
    pub eod_mask_loss: bool,
    pub create_attention_mask: bool,
    pub inter_document_masking: bool,
    pub add_extra_token_to_sequence: bool,
    pub drop_last_partial_validation_sequence: bool,
    /// Set only if an option looks for it.
    pub eod: Option<u32>,
    /// A stored id that is padding: it has no loss as a label, and becomes 0.
    pub pad: Option<u32>,
}

impl Gpt {
    pub fn shape(&self, split: Split) -> WindowShape {
        WindowShape {
            seq_length: self.seq_length.into(),
            overlap: self.add_extra_token_to_sequence.into(),
            keeps_partial: split == Split::Validation
                && !self.drop_last_partial_validation_sequence,
        }
    }

    pub fn batch(&self, reader: &mut impl Reader) -> Result<Batch> {
        let (count, length) = (reader.num_samples(), self.seq_length as usize);
        let (shape, mask_shape) = ([count, length], [count, 1, length, length]);
        let (mut tokens, mut labels) = (room_for(&shape)?, room_for(&shape)?);
        let (mut loss_mask, mut position_ids) = (room_for(&shape)?, room_for(&shape)?);
        let mut attention_mask =
            self.create_attention_mask.then(|| room_for(&mask_shape)).transpose()?;
        let (mut cu_seqlens, mut max_seqlen) = (Vec::new(), Vec::new());

        let (mut text, mut eod_ends, mut stored_ends) = (Text::default(), Vec::new(), Vec::new());
        text.ids = room_for(&[length + 1])?;
        for start in (0..count).map(|sample| sample * length) {
            reader.read(&mut text)?;
            let (inputs, targets) = (&text.ids[..text.ids.len().min(length)], text.ids.get(1..));
            let targets = targets.unwrap_or_default();
            extend_padded(&mut tokens, inputs, length, 0);
            extend_padded(&mut labels, targets, length, 0);
            let num_trained = if text.is_filler { 0 } else { targets.len() };
            cpu::vectorized(|| loss_mask.extend((0..num_trained).map(|_| 1.0)));
            loss_mask.resize(start + length, 0.0);

            eod_ends.clear();
            if let Some(eod) = self.eod.map(i64::from) {
                eod_ends
                    .extend((1..).zip(inputs).filter(|&(_, &id)| id == eod).map(|(end, _)| end));
            }
            if self.eod_mask_loss {
                eod_ends.iter().for_each(|end| loss_mask[start + end - 1] = 0.0);
            }
            if let Some(pad) = self.pad.map(i64::from).filter(|pad| text.ids.contains(pad)) {
                for (weight, _) in
                    loss_mask[start..].iter_mut().zip(targets).filter(|p| *p.1 == pad)
                {
                    *weight = 0.0;
                }
                replace_with_zero(&mut tokens[start..], pad);
                replace_with_zero(&mut labels[start..], pad);
            }

            let mut position_restarts = if self.reset_position_ids { &eod_ends[..] } else { &[] };
            if self.inter_document_masking {
                find_stored_ends(&text, length, &mut stored_ends);
                position_restarts = &stored_ends;
                cu_seqlens.push(0);
                cu_seqlens.extend(stored_ends.iter().map(|&end| end as i32));
                cu_seqlens.resize(cu_seqlens.len() + length - stored_ends.len(), length as i32);
                max_seqlen.extend(segments(&stored_ends, length).map(|s| s.len() as i32).max());
            }
            for segment in segments(position_restarts, length) {
                cpu::vectorized(|| position_ids.extend(0..segment.len() as i64));
            }
            if let Some(mask) = &mut attention_mask {
                let restarts = if self.reset_attention_mask { &eod_ends[..] } else { &[] };
                extend_attention_mask(mask, restarts, length);
            }
        }

        let mut batch = Batch::default();
        batch.push("tokens", &shape, Values::I64(tokens));
        batch.push("labels", &shape, Values::I64(labels));
        if let Some(mask) = attention_mask {
            batch.push("attention_mask", &mask_shape, Values::Bool(mask));
        }
        batch.push("loss_mask", &shape, Values::F32(loss_mask));
        batch.push("position_ids", &shape, Values::I64(position_ids));
        if self.inter_document_masking {
            batch.push("cu_seqlens", &[count, length + 1], Values::I32(cu_seqlens));
            batch.push("max_seqlen", &[count], Values::I32(max_seqlen));
        }
        Ok(batch)
    }
}

/// `0..length`, cut at each of `ends`.
fn segments(ends: &[usize], length: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = 0;
    ends.iter().copied().chain([length]).map(move |end| std::mem::replace(&mut start, end)..end)
}

/// Where stored documents end before the last one among the inputs, which takes any padding.
fn find_stored_ends(text: &Text, length: usize, ends: &mut Vec<usize>) {
    let mut end = 0;
    ends.clear();
    for run in &text.located.runs {
        end += (run.end - run.start) as usize;
        if end < length.min(text.ids.len()) {
            ends.push(end);
        }
    }
    // Megatron's order has empty documents too, but `cu_seqlens` has only so much room.
    if ends.len() >= length {
        ends.dedup();
        ends.retain(|&end| end > 0);
    }
}

/// Appends one square, true where attention is blocked.
fn extend_attention_mask(mask: &mut Vec<bool>, restarts: &[usize], length: usize) {
    for segment in segments(restarts, length) {
        for row in segment.clone() {
            let start = mask.len();
            mask.resize(start + length, true);
            mask[start + segment.start..=start + row].fill(false);
        }
    }
}
