//! What a user may choose about batches.

use serde::{Deserialize, Serialize};
use trainio_store::Location;

use crate::packed::Format;

/// Options for items and batches, under NeMo's and Bridge's names where they have one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BatchOptions {
    /// Whose keys a batch has. By default, those of the file's own format.
    pub style: Option<Format>,
    /// The most places that a pack may take. By default, the record's or the metadata file's.
    pub pack_size: Option<u32>,
    /// The token that pads. By default, the record's.
    pub eos_id: Option<u32>,
    /// Pads every pack to `pack_size`.
    pub pad_to_max_length: bool,
    /// Otherwise, rounds the batch's width up to a multiple of this: 16, or 1 in the `hf` style.
    pub pad_seq_length_to_mult: Option<u32>,
    /// Rounds the width up to a power of two instead.
    pub ceil_to_power_2: bool,
    /// The multiple to which samples were padded when packed. By default, the record's, or 1.
    pub pad_seq_to_mult: Option<u32>,
    /// Gives every batch the same shapes, for CUDA graphs. Implies `pad_to_max_length`.
    pub pad_cu_seqlens: bool,
    /// NeMo's metadata file, which fixes those shapes. By default, the record does.
    pub pack_metadata_file_path: Option<Location>,
    /// False gives a dense attention mask in place of the boundary keys.
    pub return_cu_seqlen: bool,
    /// False trains on every token but padding.
    pub answer_only_loss: bool,
    /// Makes the dataset this long, out of shuffled epochs.
    pub max_num_samples: Option<u64>,
    /// The seed of those shuffles.
    pub seed: u32,
    /// Reproduces NeMo's defects.
    pub compat: Option<Compat>,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self {
            style: None,
            pack_size: None,
            eos_id: None,
            pad_to_max_length: false,
            pad_seq_length_to_mult: None,
            ceil_to_power_2: false,
            pad_seq_to_mult: None,
            pad_cu_seqlens: false,
            pack_metadata_file_path: None,
            return_cu_seqlen: true,
            answer_only_loss: true,
            max_num_samples: None,
            seed: 1234,
            compat: None,
        }
    }
}

/// The release of NeMo to copy. They differ only in where a sample's "unpadded" length ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compat {
    /// NeMo 2.6: at its second EOS.
    #[serde(rename = "nemo")]
    Nemo,
    /// NeMo 2.5: at its first EOS.
    #[serde(rename = "nemo-2.5")]
    Nemo25,
}

trainio_core::choice!(Compat);
