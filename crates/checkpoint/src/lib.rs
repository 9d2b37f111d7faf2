//! Checkpoints as trees of lazy tensors.
//!
//! [`open`] reads any format into a [`Node`] without touching tensor data. Transforms map one tree
//! to another, and a writer streams one out, so memory use does not grow with the size of a tensor.
//!
//! ```
//! use trainio_checkpoint::{Dtype, Node, Tensor, open, save_torch};
//! use trainio_core::Silent;
//!
//! # let folder = tempfile::tempdir()?;
//! let path = folder.path().join("model.pt").into();
//! let bias = Tensor::from_bytes(Dtype::U8, &[3], vec![1, 2, 3])?;
//! let root = Node::dict([("model", Node::dict([("bias", Node::Tensor(bias))]))]);
//! save_torch(&root, &path, &Silent)?;
//!
//! let tensors = open(&path)?.root.select("model")?.tensors()?;
//! assert_eq!((tensors[0].0.as_str(), tensors[0].1.values()?), ("bias", vec![1.0, 2.0, 3.0]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod adapter;
mod blob;
mod cast;
mod checkpoint;
mod contents;
mod convert;
mod damage;
mod dequantize;
mod diff;
mod dtype;
mod examine;
mod failed_download;
mod folder;
mod formats;
mod json;
mod layouts;
mod measure;
mod names;
mod numbers;
mod one_save;
mod open;
mod output;
pub mod run;
pub mod stored_names;
mod tensor;
#[cfg(test)]
mod tests;
mod tokenizer_files;
mod trainer_folders;
mod tree;

pub use cast::{CastRule, KeptBecause};
pub use checkpoint::{Checkpoint, Format};
pub use contents::FileKind;
pub use convert::{AverageOptions, AverageReport, AveragedInput, average};
pub use convert::{
    ConvertOptions, ConvertReport, MergeReport, Target, convert, convert_merged, parse_size,
    save_torch,
};
pub use dequantize::{Dequantized, Quantisation};
pub use diff::{Diff, DiffOptions, Difference, diff, same_elements};
pub use dtype::Dtype;
pub use examine::{Inspection, NonFinite, OtherFile, TensorInfo, Verification, inspect, verify};
pub use layouts::{TorchDist, open_torch_dist, save_safetensors_folder};
pub use measure::{Measurement, OUTLIER_FACTOR, Statistics, measure};
pub use names::{best_prefix, match_names};
pub use open::{LatestSave, looks_like_checkpoint, open};
pub use tensor::{Region, Tensor};
pub use tree::{Dict, Node};

/// Large enough to make a system call cheap, and small enough to stay in cache until it is used.
const BLOCK_BYTES: u64 = 1 << 20;

/// The most bytes that `num_stored` stored bytes may expand to, through compression or through
/// views that repeat the same data.
fn expansion_limit(num_stored: u64) -> u64 {
    num_stored.saturating_mul(1 << 11).saturating_add(1 << 30)
}
