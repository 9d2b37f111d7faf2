//! Token files on disk.
//!
//! [`indexed`] is Megatron's `.bin` and `.idx` pair, for pretraining. [`packed`] is NeMo's `.npy`
//! and the two kinds of Parquet, for fine-tuning. Both stream when writing and read by index
//! without loading the file.

mod histogram;
pub mod indexed;
pub mod packed;
mod source_check;

pub use histogram::{Histogram, Lengths};
