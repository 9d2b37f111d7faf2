//! Axolotl and transformers' collators: Parquet with one sample in each row, as `input_ids`,
//! `attention_mask` and `labels`.

use trainio_core::{Error, Result, Task};

use super::{BatchStyle, Columns, Definition, NamedList, Pack, Page};
use crate::packed::pack::{as_counts, as_flags};

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Sft,
    style: BatchStyle::Hf,
    is_default: false,
    columns: Some(Columns {
        written: &[("input_ids", ""), ("attention_mask", "(INTEGER(8,true))"), ("labels", "")],
        write,
        required: &["input_ids", "attention_mask", "labels"],
        optional: |_| Vec::new(),
        read,
    }),
};

fn write(pages: &mut [Page], pack: &Pack) {
    pages[0].push(pack.ids().iter().copied().map(u32::cast_signed));
    pages[1].push(pack.ids().iter().map(|_| 1));
    pages[2].push(pack.labels());
}

fn read(lists: &[NamedList]) -> Result<Pack> {
    let (ids, mask) = (as_counts(&lists[0].1, lists[0].0)?, as_flags(&lists[1].1, lists[1].0)?);
    if mask.len() != ids.len() || mask.contains(&false) {
        return Err(Error::bad_input("its `attention_mask` does not cover all of its tokens")
            .with_hint("give these rows to `trainio pack`, which removes their padding"));
    }
    let length = ids.len() as u32;
    Pack::from_labels(ids, &lists[2].1, &[length])
}
