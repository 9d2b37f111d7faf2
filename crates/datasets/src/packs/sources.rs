//! The source of each sample in a pack, for a loss by source.

use std::collections::HashMap;
use std::iter::repeat_n;

use trainio_core::{Column, Error, Result, Sample};
use trainio_token_files::packed::Pack;

use super::collate::{Collator, Fields};
use crate::Field;

/// The key in an item, and the column in a sample. It has one number for each sequence.
pub(super) const KEY: &str = "seq_sources";
const PADDING: i64 = -1;

/// The names of a dataset's sources, and their numbers.
#[derive(Debug)]
pub(super) struct SourceNumbers {
    pub names: Vec<String>,
    numbers: HashMap<String, i64>,
}

impl SourceNumbers {
    pub(super) fn new(names: Vec<String>) -> Self {
        Self { numbers: names.iter().cloned().zip(0..).collect(), names }
    }

    /// Notes in `pack` that its sequences come from the sources called `names`.
    pub(super) fn mark(&self, pack: &mut Sample, names: &[String]) {
        set(pack, names.iter().map(|name| self.numbers.get(name).copied().unwrap_or(PADDING)));
    }
}

pub(super) fn set(pack: &mut Sample, numbers: impl Iterator<Item = i64>) {
    pack.set(KEY, Column::Bytes(numbers.flat_map(i64::to_le_bytes).collect()));
}

/// The number of the source of each sequence in `pack`.
pub(super) fn of(pack: &Sample) -> Result<Vec<i64>> {
    let numbers = pack.columns.iter().find_map(|column| match column {
        (name, Column::Bytes(bytes)) if name == KEY => Some(bytes.as_chunks().0),
        _ => None,
    });
    let numbers = numbers.filter(|numbers| numbers.len() == pack.ends.len());
    let numbers = numbers.ok_or_else(|| {
        Error::bad_input(format!("`{KEY}` must have one number for each sample of a pack"))
    })?;
    Ok(numbers.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
}

impl Collator {
    /// The source of each position of a batch, in the shape of its labels.
    pub(super) fn source_ids(
        &self,
        packs: &[Pack],
        sources: &[Vec<i64>],
        fields: &Fields,
    ) -> Field {
        let is_labels = |key| matches!(key, "labels" | "completion_mask");
        let Some((_, Field::I64(labels, shape))) = fields.iter().find(|it| is_labels(it.0)) else {
            return Field::None;
        };
        let has_rows = self.style.is_shifted() || self.options.pad_to_max_length;
        let mut ids = Vec::with_capacity(labels.len());
        for ((count, pack), sources) in (1..).zip(packs).zip(sources) {
            for (length, &source) in pack.sequence_lengths().zip(sources) {
                ids.extend(repeat_n(source, self.style.cost(length) as usize));
            }
            if has_rows {
                ids.resize(count * labels.len() / packs.len(), PADDING);
            }
        }
        ids.resize(labels.len(), PADDING);
        Field::I64(ids, shape.clone())
    }
}
