//! Turns the bytes of a small file into text.

use std::fmt::Display;

use crate::{Error, Result};

/// The byte-order mark of UTF-8.
pub const BOM: &str = "\u{feff}";

/// `bytes` without the byte-order marks at their start.
#[inline]
pub fn without_bom(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_prefix(BOM.as_bytes()) {
        bytes = rest;
    }
    bytes
}

/// Fails if a file that starts with `start` is the pointer that Git LFS leaves in place of a file.
/// The caller adds the file's name to the error.
pub fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    if without_bom(start).trim_ascii_start().starts_with(b"version https://git-lfs") {
        return Err(Error::bad_input("the file is a Git LFS pointer, not the data itself")
            .with_hint("run `git lfs pull` in its repository"));
    }
    Ok(())
}

/// The UTF-8 text of the file `name`, without a byte-order mark.
pub fn read_text(name: impl Display, content: &[u8]) -> Result<&str> {
    refuse_lfs_pointer(content).map_err(|error| error.at(format_args!("`{name}`")))?;
    str::from_utf8(without_bom(content)).map_err(|cause| {
        Error::bad_input(format!("`{name}` is not UTF-8 text: {cause}"))
            .with_hint("save it as UTF-8, or copy it again if it is damaged")
    })
}
