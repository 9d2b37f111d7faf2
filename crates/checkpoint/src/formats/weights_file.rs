//! Reads a single file of weights, in the format that its signature shows.

use trainio_core::Result;

use super::pickled::{Budget, Shares};
use super::{Signature, safetensors, safetensors_shards, torch, unknown};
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
            let (tensors, mut metadata) = safetensors::read(blob)?;
            safetensors_shards::take_marks(&mut metadata);
            let root = Node::dict(tensors.into_iter().map(|(name, it)| (name, Node::Tensor(it))));
            Checkpoint { metadata, ..Checkpoint::new(Format::Safetensors, root) }
        }
        _ => return Err(unknown(blob)),
    };
    Ok(Checkpoint { num_arrays: budget.num_arrays, ..checkpoint })
}

/// Opens one rank's file. In the tree, a `DTensor` or `ShardedTensor` is only this rank's shard, and
/// the second result says where that lies in the whole tensor.
pub(crate) fn open_shares(blob: &Blob) -> Result<(Node, Shares)> {
    let (mut shares, budget) = (Shares::new(), &mut Budget::new(blob.num_stored()));
    let root = match Signature::of(blob)? {
        Some(Signature::Zip) => torch::read_zip_with(blob, budget, Some(&mut shares))?,
        _ => open_weights(blob)?.root,
    };
    Ok((root, shares))
}
