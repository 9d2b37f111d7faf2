//! Options for batches of packs.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_store::Location;
use trainio_tokenizer::Tokenizer;

use trainio_token_files::packed::BatchStyle;

/// Options for items and batches, under NeMo's and Bridge's names where they have one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BatchOptions {
    /// Which trainer's keys a batch has. The default follows the file's format.
    pub style: Option<BatchStyle>,
    /// The most positions per pack. The default comes from trainio's or NeMo's metadata.
    pub pack_size: Option<u32>,
    /// The token that pads batches. The default comes from the file's metadata.
    pub eos_id: Option<u32>,
    /// Pads every pack to `pack_size`.
    pub pad_to_max_length: bool,
    /// Otherwise, rounds the batch's width up to a multiple of this: 16, or 1 in the `hf` style.
    pub pad_seq_length_to_mult: Option<u32>,
    /// Rounds the width up to a power of two instead.
    pub ceil_to_power_2: bool,
    /// The multiple that samples were padded to when packed. It defaults to the recorded one, or 1.
    pub pad_seq_to_mult: Option<u32>,
    /// Gives every batch the same shapes, for CUDA graphs. Implies `pad_to_max_length`.
    pub pad_cu_seqlens: bool,
    /// NeMo's metadata file, which fixes those shapes. By default trainio's own metadata does.
    pub pack_metadata_file_path: Option<Location>,
    /// False gives a dense attention mask in place of the boundary keys.
    pub return_cu_seqlen: bool,
    /// False trains on every token but padding.
    pub answer_only_loss: bool,
    /// Adds `source_ids` to batches: the source of each position, as an index into the source names.
    pub return_sources: bool,
    /// The length of the dataset, reached by repeating shuffled epochs.
    pub max_num_samples: Option<u64>,
    /// The seed for shuffling those epochs, and the sources of a blend.
    pub seed: u32,
    /// Reproduces NeMo's defects.
    pub compat: Option<NemoRelease>,
}

/// The id with which batches are padded if `tokenizer` is given in place of `eos_id`.
pub fn eos_id_of(tokenizer: &str) -> Result<u32> {
    let id = Tokenizer::load(tokenizer)?.special_tokens().eos.as_ref().map(|eos| eos.id);
    id.ok_or_else(|| Error::usage("the tokenizer names no EOS token").with_hint("pass `eos_id`"))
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
            return_sources: false,
            max_num_samples: None,
            seed: 1234,
            compat: None,
        }
    }
}

/// The NeMo release to reproduce. They differ only in where a sample's "unpadded" length ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NemoRelease {
    /// NeMo 2.6 ends it at the second EOS.
    #[serde(rename = "nemo")]
    Nemo,
    /// NeMo 2.5 ends it at the first EOS.
    #[serde(rename = "nemo-2.5")]
    Nemo25,
}

trainio_core::choice!(NemoRelease);
