//! Preference pairs: Parquet with the chosen and then the rejected sequence of each pair.
//!
//! No column is called `input_ids` or `labels`, so a trainer for SFT cannot take the file and learn
//! the rejected replies.

use trainio_core::{Error, Result, Sample, Task};

use super::{BatchStyle, Columns, Definition, NamedList, Pack, Page};
use crate::packed::pack::{as_counts, as_flags};

pub(super) const DEFINITION: Definition = Definition {
    task: Task::Preference,
    style: BatchStyle::Hf,
    is_default: false,
    columns: Some(Columns {
        written: &[SCORED[0], SCORED[1], SCORED[2], ("margin_bits", "")],
        write,
        required: &["token_ids", "completion_mask", "seq_lengths", "margin_bits"],
        optional: |_| Vec::new(),
        read,
    }),
};

/// The first columns of this layout and of the one for labelled replies.
pub(super) const SCORED: [(&str, &str); 3] =
    [("token_ids", ""), ("completion_mask", "(INTEGER(8,true))"), ("seq_lengths", "")];

/// Fills the pages of [`SCORED`].
pub(super) fn write_scored(pages: &mut [Page], pack: &Pack) {
    pages[0].push(pack.ids().iter().copied().map(u32::cast_signed));
    pages[1].push(pack.trained().iter().copied().map(i32::from));
    pages[2].push(pack.sequence_lengths().map(u32::cast_signed));
}

/// The sequences in the lists of [`SCORED`].
pub(super) fn read_scored(lists: &[NamedList]) -> Result<Sample> {
    let counts = |(name, list): &NamedList| as_counts(list, name);
    let mask = as_flags(&lists[1].1, lists[1].0)?;
    Pack::new(counts(&lists[0])?, mask, &counts(&lists[2])?).map(Sample::from)
}

fn write(pages: &mut [Page], pack: &Pack) {
    write_scored(pages, pack);
    pages[3].push(pack.margin_bits());
}

fn read(lists: &[NamedList]) -> Result<Pack> {
    let margin = |&bits: &i64| {
        let margin = i32::try_from(bits).ok().map(|bits| f32::from_bits(bits.cast_unsigned()));
        margin.filter(|it| it.is_finite()).ok_or_else(|| {
            Error::bad_input(format!("`margin_bits` holds {bits}, which is no finite 32-bit float"))
        })
    };
    let mut sample = read_scored(lists)?;
    sample.add_margins(&lists[3].1.iter().map(margin).collect::<Result<Vec<_>>>()?);
    sample.try_into()
}
