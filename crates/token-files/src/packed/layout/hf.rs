//! transformers and TRL: Parquet with `input_ids`, `labels`, `seq_lengths` and `position_ids`.

use trainio_core::{Error, Result, Task};

use super::{BatchStyle, Columns, Definition, NamedList, Pack, Page};
use crate::packed::pack::{as_counts, as_flags};

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Sft,
    style: BatchStyle::Hf,
    is_default: true,
    columns: Some(Columns {
        written: &[("input_ids", ""), ("labels", ""), ("seq_lengths", ""), ("position_ids", "")],
        write,
        required: &["input_ids", "seq_lengths"],
        optional,
        read,
    }),
};

fn write(pages: &mut [Page], pack: &Pack) {
    pages[0].push(pack.ids().iter().copied().map(u32::cast_signed));
    pages[1].push(pack.labels());
    pages[2].push(pack.sequence_lengths().map(u32::cast_signed));
    pages[3].push_positions(pack);
}

/// Selects `labels`, or if there are none, the masks that TRL turns into labels.
fn optional(found: &[&str]) -> Vec<&'static str> {
    if found.contains(&"labels") {
        return vec!["labels"];
    }
    ["completion_mask", "assistant_masks"].into_iter().filter(|it| found.contains(it)).collect()
}

fn read(lists: &[NamedList]) -> Result<Pack> {
    let counts = |(name, list): &NamedList| as_counts(list, name);
    let (ids, lengths) = (counts(&lists[0])?, counts(&lists[1])?);
    if let [("labels", labels)] = &lists[2..] {
        return Pack::from_labels(ids, labels, &lengths);
    }
    // A token is trained if every mask has it.
    let mut trained = vec![true; ids.len()];
    for (name, mask) in &lists[2..] {
        if mask.len() != ids.len() {
            return Err(Error::bad_input(format!("`{name}` and `input_ids` differ in length")));
        }
        trained.iter_mut().zip(as_flags(mask, name)?).for_each(|(all, flag)| *all &= flag);
    }
    Pack::new(ids, trained, &lengths)
}
