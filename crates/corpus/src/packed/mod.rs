//! Packed fine-tuning files: NeMo's `.npy`, Megatron-Bridge's Parquet and Hugging Face Parquet.

mod format;
mod metadata;
mod npy;
mod pack;
mod parquet;
mod record;
mod settings;
mod writer;

pub use format::Format;
pub use metadata::NemoMetadata;
pub use pack::{IGNORED_LABEL, Pack};
pub use record::{Checksum, PackCounts, PackedRecord};
pub use settings::{TrainerFiles, TrainerSettings, trainer_settings};
pub use writer::PackedWriter;
