//! GPT: predict the next token.

use serde::{Deserialize, Serialize};
use trainio_core::{Result, Sample};

use super::{extend_widened, replace_with_zero, room_for};
use crate::measure::cost_of;
use crate::order::WindowShape;
use crate::split::Split;
use crate::{Batch, Counts, Field, Measure};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Gpt {
    pub seq_length: u32,
    pub reset_position_ids: bool,
    pub reset_attention_mask: bool,
    pub eod_mask_loss: bool,
    pub create_attention_mask: bool,
    pub inter_document_masking: bool,
    pub add_extra_token_to_sequence: bool,
    pub drop_last_partial_validation_sequence: bool,
    /// The end-of-document id, set only if an option needs it.
    pub eod: Option<u32>,
    /// The pad id in stored data. It has no loss as a label, and is replaced with 0.
    pub pad: Option<u32>,
}

impl Gpt {
    pub(crate) fn shape(&self, split: Split) -> WindowShape {
        WindowShape {
            seq_length: self.seq_length.into(),
            overlap: self.add_extra_token_to_sequence.into(),
            keeps_partial: split == Split::Validation
                && !self.drop_last_partial_validation_sequence,
        }
    }

    /// Whether attention stays within each document.
    pub(crate) fn separates_documents(&self) -> bool {
        self.inter_document_masking || (self.reset_attention_mask && self.create_attention_mask)
    }

    /// Whether predicting `target` after `input` has a loss.
    pub(super) fn is_trained(&self, input: u32, target: u32) -> bool {
        !(self.eod_mask_loss && Some(input) == self.eod) && Some(target) != self.pad
    }

    /// Where attention starts afresh in the inputs of a window, in ascending order.
    pub(super) fn document_starts(&self, sample: &Sample) -> Vec<usize> {
        let (length, mut starts) = (self.seq_length as usize, Vec::new());
        if self.inter_document_masking {
            find_stored_ends(sample, length, &mut starts);
        } else if self.separates_documents() {
            let inputs = (1..length).zip(&sample.ids);
            starts.extend(inputs.filter(|&(_, &id)| Some(id) == self.eod).map(|(end, _)| end));
        }
        starts
    }

    /// The tokens of a window that the model reads, out of the `num_stored` that it holds.
    fn num_inputs(&self, num_stored: usize, is_hf: bool) -> usize {
        if is_hf { num_stored } else { num_stored.min(self.seq_length as usize) }
    }

    /// The counts of every window, if all are full and no token takes a loss away.
    pub(crate) fn fixed_counts(&self, split: Split, is_hf: bool) -> Option<Counts> {
        let WindowShape { seq_length, overlap, keeps_partial } = self.shape(split);
        let num_stored = (seq_length + overlap) as usize;
        (!keeps_partial && !self.eod_mask_loss && self.pad.is_none())
            .then(|| Counts::of_one(num_stored - 1, self.num_inputs(num_stored, is_hf)))
    }

    pub(crate) fn measure(&self, sample: &Sample, is_hf: bool) -> Measure {
        let pairs = sample.ids.iter().zip(sample.ids.iter().skip(1));
        let num_trained = pairs.filter(|&(&input, &target)| self.is_trained(input, target)).count();
        let num_trained = if sample.is_padding() { 0 } else { num_trained };
        let starts = self.document_starts(sample);
        Measure {
            counts: Counts::of_one(num_trained, self.num_inputs(sample.ids.len(), is_hf)),
            cost: cost_of(segments(&starts, self.seq_length as usize).map(|it| it.len())),
        }
    }

    pub(crate) fn batch(&self, samples: &[Sample]) -> Result<Batch> {
        let (count, length) = (samples.len(), self.seq_length as usize);
        let (shape, mask_shape) = ([count, length], [count, 1, length, length]);
        let (mut tokens, mut labels) = (room_for(&shape)?, room_for(&shape)?);
        let (mut loss_mask, mut position_ids) = (room_for(&shape)?, room_for(&shape)?);
        let mut attention_mask =
            self.create_attention_mask.then(|| room_for(&mask_shape)).transpose()?;
        let (mut cu_seqlens, mut max_seqlen) = (Vec::new(), Vec::new());

        let (mut eod_ends, mut stored_ends) = (Vec::new(), Vec::new());
        for (row, sample) in samples.iter().enumerate() {
            let start = row * length;
            let (inputs, targets) =
                (&sample.ids[..sample.ids.len().min(length)], sample.ids.get(1..));
            let targets = targets.unwrap_or_default();
            for (array, ids) in [(&mut tokens, inputs), (&mut labels, targets)] {
                extend_widened(array, ids);
                array.resize(start + length, 0);
            }
            let num_trained = if sample.is_padding() { 0 } else { targets.len() };
            trainio_cpu::vectorized(|| loss_mask.extend((0..num_trained).map(|_| 1.0)));
            loss_mask.resize(start + length, 0.0);

            eod_ends.clear();
            if let Some(eod) = self.eod {
                eod_ends
                    .extend((1..).zip(inputs).filter(|&(_, &id)| id == eod).map(|(end, _)| end));
            }
            if self.eod_mask_loss {
                eod_ends.iter().for_each(|end| loss_mask[start + end - 1] = 0.0);
            }
            if let Some(pad) = self.pad.filter(|pad| sample.ids.contains(pad)) {
                for (weight, _) in
                    loss_mask[start..].iter_mut().zip(targets).filter(|p| *p.1 == pad)
                {
                    *weight = 0.0;
                }
                replace_with_zero(&mut tokens[start..], pad.into());
                replace_with_zero(&mut labels[start..], pad.into());
            }

            let mut position_restarts = if self.reset_position_ids { &eod_ends[..] } else { &[] };
            if self.inter_document_masking {
                find_stored_ends(sample, length, &mut stored_ends);
                position_restarts = &stored_ends;
                cu_seqlens.push(0);
                cu_seqlens.extend(stored_ends.iter().map(|&end| end as i32));
                cu_seqlens.resize(cu_seqlens.len() + length - stored_ends.len(), length as i32);
                max_seqlen.extend(segments(&stored_ends, length).map(|s| s.len() as i32).max());
            }
            for segment in segments(position_restarts, length) {
                trainio_cpu::vectorized(|| position_ids.extend(0..segment.len() as i64));
            }
            if let Some(mask) = &mut attention_mask {
                let restarts = if self.reset_attention_mask { &eod_ends[..] } else { &[] };
                extend_attention_mask(mask, restarts, length);
            }
        }

        let mut batch = Batch::default();
        batch.push("tokens", Field::I64(tokens, shape.into()));
        batch.push("labels", Field::I64(labels, shape.into()));
        if let Some(mask) = attention_mask {
            batch.push("attention_mask", Field::Bool(mask, mask_shape.into()));
        }
        batch.push("loss_mask", Field::F32(loss_mask, shape.into()));
        batch.push("position_ids", Field::I64(position_ids, shape.into()));
        if self.inter_document_masking {
            batch.push("cu_seqlens", Field::I32(cu_seqlens, [count, length + 1].into()));
            batch.push("max_seqlen", Field::I32(max_seqlen, [count].into()));
        }
        Ok(batch)
    }
}

/// `0..length`, cut at each of `ends`.
pub(super) fn segments(
    ends: &[usize],
    length: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = 0;
    ends.iter().copied().chain([length]).map(move |end| std::mem::replace(&mut start, end)..end)
}

/// Finds where each document in the inputs ends, except the last, which includes any padding.
fn find_stored_ends(sample: &Sample, length: usize, ends: &mut Vec<usize>) {
    ends.clear();
    ends.extend(sample.ends.iter().filter(|&&end| end < length.min(sample.ids.len())));
    // Megatron's order includes empty documents, which could overflow `cu_seqlens`.
    if ends.len() >= length {
        ends.dedup();
        ends.retain(|&end| end > 0);
    }
}

/// Appends a `length` by `length` mask, true where attention is blocked.
fn extend_attention_mask(mask: &mut Vec<bool>, restarts: &[usize], length: usize) {
    for segment in segments(restarts, length) {
        for row in segment.clone() {
            let start = mask.len();
            mask.resize(start + length, true);
            mask[start + segment.start..=start + row].fill(false);
        }
    }
}
