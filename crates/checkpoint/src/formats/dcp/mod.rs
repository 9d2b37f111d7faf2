//! PyTorch's distributed checkpoints (DCP): a pickled index, and data files of concatenated
//! `torch.save` zips, one zip for each chunk or value.

mod index;
mod parse;
mod read;
mod write;

pub(crate) use index::Index;
pub(crate) use read::{index_names, is_index, read, read_some, unfinished};
pub use write::Share;
pub(crate) use write::{Flat, flatten, write};

pub(crate) const INDEX: &str = ".metadata";

pub(crate) fn data_name(rank: usize) -> String {
    format!("__{rank}_0.distcp")
}
