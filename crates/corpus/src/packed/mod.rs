//! Packed fine-tuning files: NeMo's `.npy`, Megatron-Bridge's Parquet and Hugging Face Parquet.
//!
//! Every format stores the same thing, a [`Pack`]. A [`PackedWriter`] streams packs to a file with
//! a [`PackedRecord`] of how they were made. A [`PackedFile`] reads them by number, from our files
//! or anyone's. A [`PackedDataset`] joins them into a [`Batch`] in any trainer's style.
//!
//! ```
//! use trainio_core::Silent;
//! use trainio_corpus::packed::{FileShape, Format, Pack, PackedFile, PackedRecord, PackedWriter};
//! use trainio_store::{Location, Staged, publish};
//!
//! # let folder = tempfile::tempdir()?;
//! let path = Location::from(folder.path().join("train.parquet"));
//! let shape = FileShape { format: Format::Hf, pack_size: 8, num_packs: 1 };
//! let writer = PackedWriter::write(Staged::create(&path)?, shape, 1, &Silent, |_| {
//!     Pack::new(vec![5, 6, 7, 8, 9], vec![false, true, true, false, true], &[3, 2])
//! })?;
//! publish(writer.finish(PackedRecord::default())?)?;
//!
//! let pack = PackedFile::open(&path.to_string())?.pack(0)?;
//! assert_eq!(pack.labels().collect::<Vec<_>>(), [-100, 6, 7, -100, 9]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod collate;
mod dataset;
mod file;
mod format;
mod metadata;
mod npy;
mod pack;
mod parquet;
mod record;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

pub use collate::{Array, Batch, BatchOptions, Compat, Field};
pub use dataset::PackedDataset;
pub use file::PackedFile;
pub use format::Format;
pub use metadata::NemoMetadata;
pub use pack::{IGNORED_LABEL, Pack};
pub use record::{Checksum, PackCounts, PackedRecord};
pub use settings::{TrainerFiles, TrainerSettings, trainer_settings};
pub use verify::Verification;
pub use writer::{FileShape, PackedWriter};
