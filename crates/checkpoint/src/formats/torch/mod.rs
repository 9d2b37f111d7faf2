//! The formats of `torch.save`: a zip of a pickle and its storages, or the legacy sequence of
//! pickles.

mod read;
mod write;

pub(crate) use read::{has_legacy_magic, read_legacy, read_zip, read_zip_with};
pub(crate) use write::{Simplified, pickle_plain, write, write_with_namespaces};
