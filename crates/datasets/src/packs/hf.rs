//! Hugging Face's padding-free batch: one row, with unshifted labels.
//!
//! It has no `attention_mask`. With one, transformers stops looking at `position_ids` for
//! boundaries, and samples see each other. Pairs and labelled replies have a `completion_mask` in
//! place of `labels`, so that no model returns a loss that would teach it the bad replies.

use std::iter::repeat_n;

use trainio_core::{Error, Result, Task};

use super::collate::{Collator, Fields, longest_step, offsets, repeat_last};
use crate::Field;
use trainio_token_files::packed::{IGNORED_LABEL, Pack};

impl Collator {
    pub(super) fn hf_batch(&self, packs: &[Pack]) -> Result<Fields> {
        let width = self.pack_size.filter(|_| self.options.pad_to_max_length);
        let total = match width {
            Some(width) => packs.len() * width as usize,
            None => self.rounded(packs.iter().map(|pack| pack.ids().len()).sum()),
        };
        if i32::try_from(total).is_err() {
            return Err(Error::usage(format!("a batch of {total} tokens is too long to index")));
        }
        let (mut ids, mut labels) = (Vec::with_capacity(total), Vec::with_capacity(total));
        // A pack with no scored token is padding, so it is not in `scored`.
        let (mut lengths, mut scored) = (Vec::new(), Vec::new());
        for (count, pack) in (1..).zip(packs) {
            ids.extend(pack.ids().iter().copied().map(i64::from));
            labels.extend(pack.labels().map(i64::from));
            if self.task != Task::Sft && pack.trained().contains(&true) {
                scored.push((pack, lengths.len() as i64));
            }
            lengths.extend(pack.sequences().map(|sample| sample.len()));
            let end = match width {
                Some(width) => count * width as usize,
                None if count == packs.len() => total,
                None => ids.len(),
            };
            // Padding is a sequence of its own.
            lengths.extend(Some(end - ids.len()).filter(|&length| length > 0));
            ids.resize(end, self.pad_id());
            labels.resize(end, IGNORED_LABEL.into());
        }
        let mut boundaries = offsets(lengths.iter().copied());
        let mut longest = longest_step(&boundaries) as u32;
        if let Some(fixed) = self.fixed {
            repeat_last(&mut boundaries, packs.len() * (fixed.max_sequences as usize + 1) + 1);
            longest = fixed.max_length;
        }
        let boundaries = Field::I32(boundaries.clone(), vec![boundaries.len()]);
        let positions = lengths.iter().flat_map(|&length| 0..length as i64);
        let numbers = (0..).zip(&lengths).flat_map(|(number, &length)| repeat_n(number, length));
        let row = [1, total];
        let targets = match self.task {
            Task::Sft => ("labels", Field::I64(labels, row.into())),
            _ => {
                let mask = labels.iter().map(|&label| i64::from(label != i64::from(IGNORED_LABEL)));
                ("completion_mask", Field::I64(mask.collect(), row.into()))
            }
        };
        let mut fields = vec![
            ("input_ids", Field::I64(ids, row.into())),
            targets,
            ("position_ids", Field::I64(positions.collect(), row.into())),
            ("cu_seq_lens_q", boundaries.clone()),
            ("cu_seq_lens_k", boundaries),
            ("max_length_q", Field::Int(longest)),
            ("max_length_k", Field::Int(longest)),
            ("seq_idx", Field::I32(numbers.collect(), row.into())),
        ];
        fields.extend(sample_fields(self.task, &scored));
        Ok(fields)
    }
}

/// The lists with one entry for each pair or labelled reply. Each pack comes with the number of its
/// first sequence in the batch.
fn sample_fields(task: Task, packs: &[(&Pack, i64)]) -> Fields {
    let count = vec![packs.iter().map(|(pack, _)| pack.num_samples()).sum()];
    let numbers = |side| {
        let all =
            packs.iter().flat_map(|&(pack, first)| first..first + pack.num_sequences() as i64);
        Field::I64(all.skip(side).step_by(task.num_sequences()).collect(), count.clone())
    };
    let margins = packs.iter().flat_map(|(pack, _)| pack.margins()).copied();
    let labels = packs.iter().flat_map(|(pack, _)| pack.desirable()).copied();
    match task {
        Task::Preference => vec![
            ("chosen_seq", numbers(0)),
            ("rejected_seq", numbers(1)),
            ("margin", Field::F32(margins.collect(), count.clone())),
        ],
        Task::Feedback => {
            vec![
                ("sample_seq", numbers(0)),
                ("label", Field::Bool(labels.collect(), count.clone())),
            ]
        }
        Task::Sft | Task::Prompts => Vec::new(),
    }
}
