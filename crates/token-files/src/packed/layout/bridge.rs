//! Megatron-Bridge: Parquet with NeMo's three lists as columns.

use trainio_core::{Result, Task};

use super::{BatchStyle, Columns, Definition, NamedList, Pack, Page};
use crate::packed::pack::{as_counts, as_flags};

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Sft,
    style: BatchStyle::Bridge,
    is_default: false,
    columns: Some(Columns {
        written: &[("input_ids", ""), ("loss_mask", "(INTEGER(8,true))"), ("seq_start_id", "")],
        write,
        required: &["input_ids", "seq_start_id", "loss_mask"],
        optional: |_| Vec::new(),
        read,
    }),
};

fn write(pages: &mut [Page], pack: &Pack) {
    pages[0].push(pack.ids().iter().copied().map(u32::cast_signed));
    pages[1].push(pack.shifted_mask().map(i32::from));
    pages[2].push(pack.starts().map(u32::cast_signed));
}

fn read(lists: &[NamedList]) -> Result<Pack> {
    let counts = |(name, list): &NamedList| as_counts(list, name);
    let (ids, starts) = (counts(&lists[0])?, counts(&lists[1])?);
    Pack::from_shifted(ids, as_flags(&lists[2].1, lists[2].0)?, starts)
}
