//! One module for each format, and the signatures that tell them apart.

pub(crate) mod dcp;
pub(crate) mod hugging_face;
pub(crate) mod pickled;
pub(crate) mod safetensors;
pub(crate) mod torch;

use trainio_core::{Error, Result};

use crate::blob::Blob;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signature {
    Zip,
    Legacy,
    Safetensors,
    Tar,
    Gzip,
}

impl Signature {
    pub fn of(blob: &Blob) -> Result<Option<Self>> {
        let head = blob.head(512)?;
        // A length comes first in safetensors, so its first bytes can be those of any other kind.
        Ok(if head.get(4..9) == Some(b"\0\0\0\0{") {
            Some(Self::Safetensors)
        } else if head.starts_with(b"PK\x03\x04") {
            Some(Self::Zip)
        } else if torch::has_legacy_magic(&head) {
            Some(Self::Legacy)
        } else if head.get(257..262) == Some(b"ustar") {
            Some(Self::Tar)
        } else {
            head.starts_with(b"\x1f\x8b").then_some(Self::Gzip)
        })
    }
}

/// Names what a failed download leaves in place of a file.
pub(crate) fn refuse_stand_in(blob: &Blob) -> Result<()> {
    let head = blob.head(256)?.to_ascii_lowercase();
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).trim_ascii_start();
    let (what, hint) = if blob.len == 0 {
        ("empty", "copy or download it again")
    } else if head.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository")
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

/// The error for a file that has no signature of ours.
pub(crate) fn unknown(blob: &Blob) -> Error {
    let head = match refuse_stand_in(blob).and_then(|()| blob.head(16)) {
        Ok(head) => head,
        Err(error) => return error,
    };
    let kinds: [(&[u8], &str); 4] = [
        (b"GGUF", "a GGUF file"),
        (b"\x89HDF", "an HDF5 file"),
        (b"\x93NUMPY", "a NumPy array"),
        (b"\x80", "a pickle that `torch.save` did not write"),
    ];
    match kinds.iter().find(|kind| head.starts_with(kind.0)) {
        Some((_, kind)) => not_read(&blob.name, kind),
        None => Error::bad_input(format!(
            "`{}` is not a checkpoint: it starts with `{}`",
            blob.name,
            head.escape_ascii()
        ))
        .with_hint("give a torch, safetensors or .nemo file, or a checkpoint's folder"),
    }
}

pub(crate) fn not_read(name: &str, kind: &str) -> Error {
    Error::unsupported(format!("`{name}` is {kind}, which trainio does not read"))
        .with_hint("load it with the program that wrote it, and save its state dict")
}
