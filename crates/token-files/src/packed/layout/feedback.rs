//! Labelled replies: the columns of preference pairs, with a label for each sequence.

use trainio_core::{Result, Task};

use super::preference::{SCORED, read_scored, write_scored};
use super::{BatchStyle, Columns, Definition, NamedList, Pack, Page};
use crate::packed::pack::as_flags;

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Feedback,
    style: BatchStyle::Hf,
    is_default: false,
    columns: Some(Columns {
        written: &[SCORED[0], SCORED[1], SCORED[2], ("desirable", "(INTEGER(8,true))")],
        write,
        required: &["token_ids", "completion_mask", "seq_lengths", "desirable"],
        optional: |_| Vec::new(),
        read,
    }),
};

fn write(pages: &mut [Page], pack: &Pack) {
    write_scored(pages, pack);
    pages[3].push(pack.desirable().iter().copied().map(i32::from));
}

fn read(lists: &[NamedList]) -> Result<Pack> {
    let mut sample = read_scored(lists)?;
    sample.add_desirable(&as_flags(&lists[3].1, lists[3].0)?);
    sample.try_into()
}
