//! One module for each format, and the signatures that tell them apart.

pub(crate) mod dcp;
pub(crate) mod deepspeed;
pub(crate) mod fsdp;
pub(crate) mod hugging_face;
pub(crate) mod pickled;
pub(crate) mod ranks;
pub(crate) mod safetensors;
pub(crate) mod safetensors_shards;
pub(crate) mod torch;
pub(crate) mod weights_file;

use trainio_core::{Error, Result};

use crate::blob::Blob;
use crate::failed_download::refuse_failed_download;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signature {
    Zip,
    Legacy,
    Safetensors,
    Tar,
    Gzip,
}

impl Signature {
    pub(crate) fn of(blob: &Blob) -> Result<Option<Self>> {
        let head = blob.head(512)?;
        // Safetensors is tested first: it starts with a length, which can equal any magic number.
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

/// The error for a file whose format is not recognised.
pub(crate) fn unknown(blob: &Blob) -> Error {
    let head = match refuse_failed_download(blob).and_then(|()| blob.head(16)) {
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
