//! Turns stored tokens into batches. A [`Dataset`] is a pure function of the sample number.
//!
//! Two datasets read files: [`PackedDataset`] for fine-tuning and [`TokenSplit`] for pretraining. Two wrap
//! any other: [`Shuffled`] makes epochs, and [`Blend`] mixes sources in stages.
//!
//! A pretraining sample is made in three steps. The *blend* names a source and a sample number
//! within it. The source's *order* turns that into runs of stored tokens: a window for GPT, a row
//! for BERT and T5. The *objective* turns the runs into arrays. The first two steps come in two
//! versions: `megatron` repeats megatron-core's tables, and `stable` computes what it needs from
//! keys, so that nothing depends on the length of the run.
//!
//! ```no_run
//! use trainio_datasets::{Dataset, Kind, PretrainingOptions, build_datasets};
//!
//! let options = PretrainingOptions {
//!     kind: Kind::Gpt,
//!     paths: serde_json::json!([30, "web/*", 70, "books_text_document"]),
//!     seq_length: 2048,
//!     ..PretrainingOptions::default()
//! };
//! let [train, _valid, _test] = build_datasets(&options, &trainio_core::Silent)?;
//! let batch = train.unwrap().batch(&[Some(0), Some(1)])?;
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod assemble;
mod batch;
mod blend;
mod build;
mod cache;
mod corpus;
mod dataset;
mod identity;
mod measure;
mod megatron;
mod objective;
mod options;
mod order;
mod packs;
mod paths;
mod pretraining;
mod recipe;
mod report;
mod shuffled;
mod source;
mod split;
mod stable;
mod vocabulary;

pub use batch::{Batch, Field};
pub use blend::Blend;
pub use build::build_datasets;
pub use dataset::{Dataset, Traits};
pub use identity::{Identity, check_same};
pub use measure::{Counts, Measure};
pub use objective::flatten;
pub use options::{Kind, Order, PretrainingOptions, PretrainingStyle, SpecialIds, Stage};
pub use packs::{BatchOptions, NemoRelease, PackedDataset, PackedPaths, eos_id_of};
pub use pretraining::PretrainingDataset;
pub use report::{DocumentSpan, LeftOut, Provenance, SourceSummary};
pub use shuffled::Shuffled;
pub use source::TokenSplit;
pub use trainio_token_files::packed::{BatchStyle, RowOrigin};
