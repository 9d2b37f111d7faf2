//! GPT windows as the arguments of a transformers model.
//!
//! Such a model shifts the labels itself, so a target has to be one of its inputs. A window of S
//! targets therefore takes S + 1 columns. Nothing is predicted from the last of them, so its
//! position is free, and is kept below S: a model with S positions can take the batch.

use std::iter::repeat_n;

use trainio_core::{Error, Result, Sample};

use super::gpt::{Gpt, segments};
use super::{NO_LOSS, extend_widened, replace_with_zero, room_for};
use crate::{Batch, Field};

impl Gpt {
    /// Refuses options that transformers cannot express.
    pub(super) fn check_hf(&self) -> Result<()> {
        let restarts_positions = self.reset_position_ids || self.inter_document_masking;
        let (given, missing) = match (restarts_positions, self.separates_documents()) {
            (true, false) => ("reset_position_ids", "reset_attention_mask"),
            (false, true) => ("reset_attention_mask", "reset_position_ids"),
            _ => return Ok(()),
        };
        Err(Error::usage(format!(
            "in the `hf` style, `{given}` needs `{missing}`: transformers separates documents \
             exactly where their positions restart"
        ))
        .with_hint(
            "set both and leave `create_attention_mask` out, or use `inter_document_masking`",
        ))
    }

    pub(super) fn hf_batch(&self, samples: &[Sample]) -> Result<Batch> {
        let length = self.seq_length as usize;
        let width = length + usize::from(self.add_extra_token_to_sequence);
        let shape = [samples.len(), width];
        let (mut ids, mut labels) = (room_for(&shape)?, room_for(&shape)?);
        for sample in samples {
            let start = ids.len();
            extend_widened(&mut ids, &sample.ids);
            if let Some(pad) = self.pad {
                replace_with_zero(&mut ids[start..], pad.into());
            }
            ids.resize(start + width, 0);
            labels.push(NO_LOSS);
            if !sample.is_padding() {
                let pairs = sample.ids.iter().zip(sample.ids.iter().skip(1));
                labels.extend(pairs.map(|(&input, &target)| {
                    if self.is_trained(input, target) { target.into() } else { NO_LOSS }
                }));
            }
            labels.resize(start + width, NO_LOSS);
        }
        let mut positions = room_for(&shape)?;
        if self.separates_documents() {
            for (count, sample) in (1..).zip(samples) {
                for document in segments(&self.document_starts(sample), length) {
                    positions.extend(0..document.len() as i64);
                }
                positions.resize(count * width, 0);
            }
            return flatten(ids, labels, positions);
        }

        // Without a mask, transformers would take the repeated last position for a new sequence,
        // and give up its fastest attention kernels.
        let mut mask = room_for(&shape)?;
        for (count, sample) in (1..).zip(samples) {
            mask.extend(repeat_n(1, sample.ids.len()));
            mask.resize(count * width, 0);
            positions.extend(0..length as i64);
            positions.resize(count * width, length as i64 - 1);
        }
        let arrays = [
            ("input_ids", ids),
            ("attention_mask", mask),
            ("position_ids", positions),
            ("labels", labels),
        ];
        let fields = arrays.map(|(key, values)| (key, Field::I64(values, shape.into())));
        Ok(Batch { fields: fields.into(), ..Batch::default() })
    }
}

/// Windows end to end in one row, with the keys of a batch of packs. A sequence starts at each
/// position 0. FlashAttention looks for such boundaries only in a batch of one row.
pub fn flatten(ids: Vec<i64>, labels: Vec<i64>, positions: Vec<i64>) -> Result<Batch> {
    let total = ids.len();
    let Ok(end) = i32::try_from(total) else {
        return Err(Error::usage(format!("a batch of {total} tokens is too long to index")));
    };
    if labels.len() != total || positions.len() != total || positions.first() > Some(&0) {
        return Err(Error::bad_input(
            "`input_ids`, `labels` and `position_ids` must be equally long, and start a sequence",
        ));
    }
    let starts = (0..).zip(&positions).filter(|(_, position)| **position == 0).map(|it| it.0);
    let boundaries: Vec<i32> = starts.chain([end]).collect();
    let lengths = || boundaries.windows(2).map(|pair| (pair[1] - pair[0]) as usize);
    let numbers = (0..).zip(lengths()).flat_map(|(number, length)| repeat_n(number, length));
    let (numbers, longest) = (numbers.collect(), lengths().max().unwrap_or(0) as u32);
    let (row, count) = ([1, total], boundaries.len());
    let boundaries = Field::I32(boundaries, vec![count]);
    let fields = vec![
        ("input_ids", Field::I64(ids, row.into())),
        ("labels", Field::I64(labels, row.into())),
        ("position_ids", Field::I64(positions, row.into())),
        ("cu_seq_lens_q", boundaries.clone()),
        ("cu_seq_lens_k", boundaries),
        ("max_length_q", Field::Int(longest)),
        ("max_length_k", Field::Int(longest)),
        ("seq_idx", Field::I32(numbers, row.into())),
        // With its cache on, a model ignores the boundaries.
        ("use_cache", Field::Flag(false)),
    ];
    Ok(Batch { fields, ..Batch::default() })
}
