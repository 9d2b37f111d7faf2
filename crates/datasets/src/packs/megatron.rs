//! NeMo's and Bridge's batches: a row for each pack, with labels shifted within each sample.

use std::ops::Range;

use trainio_core::{Error, Result};

use super::NemoRelease;
use super::collate::{Collator, Fields, longest_step, offsets, repeat_last};
use crate::Field;
use trainio_token_files::packed::{BatchStyle, Pack};

/// The sequences of one row. Padding after the last sample is an extra one, of real length 0.
struct Row {
    /// The start of each sequence, then the width of the row.
    padded: Vec<i32>,
    /// The running sums of their real lengths.
    real: Vec<i32>,
}

impl Collator {
    /// Whether every input but an EOS has a loss, whatever the stored mask says.
    pub(super) fn masks_by_value(&self) -> bool {
        !self.options.answer_only_loss && self.options.compat.is_some()
    }

    pub(super) fn megatron_batch(&self, packs: &[Pack]) -> Result<Fields> {
        let costs: Vec<u32> = packs.iter().map(|pack| pack.cost(self.style)).collect();
        let limit = self.pack_size.unwrap_or(u32::MAX) as usize;
        let width = match self.options.pad_to_max_length {
            true => limit,
            false => limit.min(self.rounded(costs.iter().copied().max().unwrap_or(0) as usize)),
        };
        let ids = |pack: &Pack, positions: Range<usize>, values: &mut Vec<i64>| {
            values.extend(pack.ids()[positions].iter().copied().map(i64::from));
        };
        let after = |positions: Range<usize>| positions.start + 1..positions.end + 1;
        let mask = |pack: &Pack, inputs: Range<usize>, values: &mut Vec<i64>| {
            if self.masks_by_value() {
                values.extend(
                    pack.ids()[inputs].iter().map(|&id| i64::from(Some(id) != self.eos_id)),
                );
            } else {
                values.extend(pack.trained()[after(inputs)].iter().copied().map(i64::from));
            }
        };
        let labels =
            grid(packs, width, self.pad_id(), |pack, inputs, to| ids(pack, after(inputs), to));
        let positions = grid(packs, width, 0, |_, inputs, to| to.extend(0..inputs.len() as i64));
        let mut batch = vec![
            ("tokens", grid(packs, width, self.pad_id(), ids)),
            ("labels", labels),
            ("loss_mask", grid(packs, width, 0, mask)),
            ("position_ids", positions),
            ("token_count", Field::List(costs)),
        ];

        let rows: Vec<Row> = packs.iter().map(|pack| self.row(pack, width)).collect();
        if self.style == BatchStyle::Bridge {
            let has_gaps = self.is_padded && rows.iter().any(|row| row.real != row.padded);
            batch.push(("pad_between_seqs", Field::Flag(has_gaps)));
            batch.push(("padding_mask", padding_mask(&rows, width)));
        }
        batch.extend(match (self.options.return_cu_seqlen, self.style) {
            (false, _) => vec![("attention_mask", self.dense_mask(&rows, width)?)],
            (true, BatchStyle::Bridge) => self.bridge_boundaries(rows),
            (true, _) => self.nemo_boundaries(rows),
        });
        Ok(batch)
    }

    fn row(&self, pack: &Pack, width: usize) -> Row {
        let tail = Some(width - pack.cost(self.style) as usize).filter(|&length| length > 0);
        let real_length = |sample: Range<usize>| match self.options.compat {
            Some(compat) if self.copies_nemo() => {
                self.guess_length(&pack.ids()[sample.start..sample.end - 1], compat)
            }
            _ => self.num_real_inputs(pack, sample),
        };
        Row {
            padded: offsets(pack.sequences().map(|sample| sample.len() - 1).chain(tail)),
            real: offsets(pack.sequences().map(real_length).chain(tail.map(|_| 0))),
        }
    }

    /// NeMo takes an EOS for the start of padding, even where it only ends a turn.
    fn guess_length(&self, inputs: &[u32], compat: NemoRelease) -> usize {
        let mut ends = (1..=inputs.len()).filter(|&end| Some(inputs[end - 1]) == self.eos_id);
        match (compat, ends.next(), ends.next()) {
            (NemoRelease::Nemo, _, Some(second)) => second,
            (NemoRelease::Nemo25, Some(first), second) if first > 1 || second.is_some() => first,
            _ => inputs.len(),
        }
    }

    fn nemo_boundaries(&self, mut rows: Vec<Row>) -> Fields {
        self.fix_shape(&mut rows);
        // Rows are terminated by -1, and the `_argmin` keys give its position.
        let ended = |pick: fn(&Row) -> &[i32]| {
            let width = rows.iter().map(|row| pick(row).len()).max().unwrap_or(0) + 1;
            let filled =
                rows.iter().map(|row| pick(row).iter().copied().chain([-1].into_iter().cycle()));
            let ends = rows.iter().map(|row| pick(row).len() as i64);
            let offsets = filled.flat_map(|row| row.take(width)).collect();
            (
                Field::I32(offsets, vec![rows.len(), width]),
                Field::I64(ends.collect(), vec![rows.len(), 1]),
            )
        };
        let ((padded, padded_ends), (real, real_ends)) =
            (ended(|row| &row.padded), ended(|row| &row.real));
        vec![
            ("attention_mask", Field::I64(vec![1; rows.len()], vec![rows.len()])),
            ("cu_seqlens", padded),
            ("cu_seqlens_argmin", padded_ends),
            ("max_seqlen", self.max_seqlen(&rows)),
            ("cu_seqlens_unpadded", real),
            ("cu_seqlens_unpadded_argmin", real_ends),
        ]
    }

    fn bridge_boundaries(&self, mut rows: Vec<Row>) -> Fields {
        self.fix_shape(&mut rows);
        let longest = self.max_seqlen(&rows);
        let shape = [rows.len(), rows.iter().map(|row| row.padded.len()).max().unwrap_or(0)];
        let (mut padded, mut real) = (Vec::new(), Vec::new());
        for mut row in rows {
            repeat_last(&mut row.padded, shape[1]);
            repeat_last(&mut row.real, shape[1]);
            padded.extend(row.padded);
            real.extend(row.real);
        }
        let [padded, real] = [padded, real].map(|values| Field::I32(values, shape.into()));
        let plain = if self.is_padded { real } else { padded.clone() };
        let mut keys = vec![
            ("attention_mask", Field::None),
            ("cu_seqlens_q", plain.clone()),
            ("cu_seqlens_kv", plain),
            ("max_seqlen_q", longest.clone()),
            ("max_seqlen_kv", longest),
        ];
        if self.is_padded {
            keys.extend([
                ("cu_seqlens_q_padded", padded.clone()),
                ("cu_seqlens_kv_padded", padded),
            ]);
        }
        keys
    }

    fn fix_shape(&self, rows: &mut [Row]) {
        let Some(fixed) = self.fixed else { return };
        // Besides the end of each sample, there are 0 and the end of the padding.
        let count = fixed.max_sequences as usize + 2;
        for row in rows {
            repeat_last(&mut row.padded, count);
            if !self.copies_nemo() {
                repeat_last(&mut row.real, count);
            }
        }
    }

    fn max_seqlen(&self, rows: &[Row]) -> Field {
        let longest = rows.iter().map(|row| longest_step(&row.padded));
        match self.fixed {
            Some(fixed) => Field::I32(vec![fixed.max_length as i32; rows.len()], vec![rows.len()]),
            None => Field::I32(longest.collect(), vec![rows.len(), 1]),
        }
    }

    /// True where attention is blocked: to later tokens, or (except in NeMo) to another sample.
    fn dense_mask(&self, rows: &[Row], width: usize) -> Result<Field> {
        let mut hidden = Vec::new();
        let size = (rows.len() * width).saturating_mul(width);
        hidden.try_reserve_exact(size).map_err(|_| {
            Error::usage(format!("a dense attention mask of {size} bytes does not fit in memory"))
                .with_hint("leave `return_cu_seqlen` on")
        })?;
        for pair in rows.iter().flat_map(|row| row.padded.windows(2)) {
            let first_seen = if self.options.compat.is_some() { 0 } else { pair[0] as usize };
            for query in pair[0] as usize..pair[1] as usize {
                let line = hidden.len();
                hidden.resize(line + width, true);
                hidden[line + first_seen..=line + query].fill(false);
            }
        }
        Ok(Field::Bool(hidden, vec![rows.len(), 1, width, width]))
    }
}

/// A row for each pack: what `fill` appends for the inputs of each sample, then `padding`.
fn grid(
    packs: &[Pack],
    width: usize,
    padding: i64,
    fill: impl Fn(&Pack, Range<usize>, &mut Vec<i64>),
) -> Field {
    let mut values = Vec::with_capacity(packs.len() * width);
    for (count, pack) in (1..).zip(packs) {
        pack.sequences().for_each(|sample| fill(pack, sample.start..sample.end - 1, &mut values));
        values.resize(count * width, padding);
    }
    Field::I64(values, vec![packs.len(), width])
}

fn padding_mask(rows: &[Row], width: usize) -> Field {
    let mut is_padding = vec![true; rows.len() * width];
    for (number, row) in rows.iter().enumerate() {
        for (&start, real) in row.padded.iter().zip(row.real.windows(2)) {
            is_padding[number * width + start as usize..][..(real[1] - real[0]) as usize]
                .fill(false);
        }
    }
    Field::Bool(is_padding, vec![rows.len(), width])
}
