//! Recognises what a failed download leaves in place of a file.

use trainio_core::{Error, Result, text};

use crate::blob::Blob;

/// Fails with a specific message if the file is empty, a Git LFS pointer or a web page.
pub(crate) fn refuse_failed_download(blob: &Blob) -> Result<()> {
    let head = blob.head(256)?.to_ascii_lowercase();
    text::refuse_lfs_pointer(&head).map_err(|error| error.at(format_args!("`{}`", blob.name)))?;
    let head = text::without_bom(&head).trim_ascii_start();
    let (what, hint) = if blob.len == 0 {
        ("empty", "copy or download it again")
    } else if [&b"<!doctype"[..], b"<html", b"<head", b"<?xml"]
        .iter()
        .any(|it| head.starts_with(it))
    {
        ("a web page, most likely a server's error", "check the address and your access to it")
    } else {
        return Ok(());
    };
    Err(Error::bad_input(format!("`{}` is {what}", blob.name)).with_hint(hint))
}
