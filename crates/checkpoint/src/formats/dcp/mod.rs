//! PyTorch's distributed checkpoints: data files that are runs of `torch.save` zips, one for each
//! chunk or value, and a pickled index.

mod index;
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
