//! Reads a single file of weights, in the format that its signature shows.

use trainio_core::Result;

use super::pickled::Budget;
use super::{Signature, safetensors, torch, unknown};
use crate::blob::Blob;
use crate::{Checkpoint, Format, Node};

/// Opens a torch or safetensors file.
pub(crate) fn open_weights(blob: &Blob) -> Result<Checkpoint> {
    let budget = &mut Budget::new(blob.num_stored());
    let checkpoint = match Signature::of(blob)? {
        Some(Signature::Zip) => Checkpoint::new(Format::Torch, torch::read_zip(blob, budget)?),
        Some(Signature::Legacy) => {
            Checkpoint::new(Format::TorchLegacy, torch::read_legacy(blob, budget)?)
        }
        Some(Signature::Safetensors) => {
            let (tensors, metadata) = safetensors::read(blob)?;
            let root = Node::dict(tensors.into_iter().map(|(name, it)| (name, Node::Tensor(it))));
            Checkpoint { metadata, ..Checkpoint::new(Format::Safetensors, root) }
        }
        _ => return Err(unknown(blob)),
    };
    Ok(Checkpoint { num_arrays: budget.num_arrays, ..checkpoint })
}
