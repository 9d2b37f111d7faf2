//! What `torch.save` writes: a zip of a pickle and its storages, or the older run of pickles.

mod read;
mod write;

pub(crate) use read::{has_legacy_magic, read_legacy, read_zip};
pub(crate) use write::{Changes, pickle_plain, write, write_with_namespaces};
