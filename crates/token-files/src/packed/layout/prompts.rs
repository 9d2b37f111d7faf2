//! Prompts for RL: Parquet with one row for each, and with the columns of the input.
//!
//! Those columns differ from file to file, so this layout has its own writer. Only the ids are
//! read back.

use trainio_core::{Result, Task};

use super::{BatchStyle, Columns, Definition, NamedList, Pack};
use crate::packed::pack::as_counts;

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Prompts,
    style: BatchStyle::Hf,
    is_default: false,
    columns: Some(Columns {
        written: &[],
        write: |_, _| (),
        required: &[trainio_core::PROMPT_IDS],
        optional: |_| Vec::new(),
        read,
    }),
};

fn read(lists: &[NamedList]) -> Result<Pack> {
    let ids = as_counts(&lists[0].1, lists[0].0)?;
    let length = ids.len();
    Pack::new(ids, vec![false; length], &[length as u32])
}
