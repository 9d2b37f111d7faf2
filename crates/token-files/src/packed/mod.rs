//! Packed fine-tuning files: NeMo's `.npy`, Megatron-Bridge's Parquet and Hugging Face Parquet,
//! and trainio's own for preference pairs, labelled replies and prompts.
//!
//! Every [`Layout`] stores the same thing, a [`Pack`]. A [`PackedWriter`] streams packs to a file,
//! with a [`PackedRecord`] of how they were made. A [`PackedFile`] reads them by index, from files
//! written by trainio or by other tools.
//!
//! ```
//! use trainio_core::Silent;
//! use trainio_token_files::packed::{
//!     FileShape, Layout, Pack, PackedFile, PackedRecord, PackedWriter,
//! };
//! use trainio_store::{Location, Staged, publish};
//!
//! # let folder = tempfile::tempdir()?;
//! let path = Location::from(folder.path().join("train.parquet"));
//! let shape = FileShape { layout: Layout::Hf, pack_size: 8, usual_length: 8, num_packs: 1 };
//! let writer = PackedWriter::write(Staged::create(&path)?, shape, 1, &Silent, |_| {
//!     Pack::new(vec![5, 6, 7, 8, 9], vec![false, true, true, false, true], &[3, 2])
//! })?;
//! publish(writer.finish(PackedRecord::default(), None)?)?;
//!
//! let pack = PackedFile::open(&path.to_string())?.pack(0)?;
//! assert_eq!(pack.labels().collect::<Vec<_>>(), [-100, 6, 7, -100, 9]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod file;
mod layout;
mod metadata;
mod npy;
mod origins;
mod pack;
mod parquet;
mod record;
mod runs;
mod source;
mod style;
#[cfg(test)]
mod tests;
mod verify;
mod writer;

pub use file::{PackedFile, SHARD_MAGIC};
pub use layout::Layout;
pub use metadata::NemoMetadata;
pub use origins::{FileLine, InputNames, OriginTable, OriginsRecord, RowOrigin};
pub use pack::{IGNORED_LABEL, Pack};
pub use record::{Checksum, PackCounts, PackedRecord};
pub use runs::FileShape;
pub use style::BatchStyle;
pub use verify::Verification;
pub use writer::PackedWriter;
