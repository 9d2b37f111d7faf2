//! Token files to BERT, GPT and T5 samples. A [`Dataset`] is a pure function of the sample number.
//!
//! A sample is made in three steps. The *blend* names a source and a sample number within it. The
//! source's *order* turns that into runs of stored tokens: a window for GPT, a row for BERT and
//! T5. The *objective* reads the runs and writes the arrays. The first two steps come in two
//! versions: `megatron` repeats megatron-core's tables, and `stable` computes what it needs from
//! keys, so that nothing depends on the length of the run.
//!
//! ```no_run
//! use trainio_datasets::{Kind, Options, build_datasets};
//!
//! let options = Options {
//!     kind: Kind::Gpt,
//!     paths: serde_json::json!([30, "web/*", 70, "books_text_document"]),
//!     seq_length: 2048,
//!     ..Options::default()
//! };
//! let [train, _valid, _test] = build_datasets(&options, &trainio_core::Silent)?;
//! let batch = train.unwrap().batch(&[Some(0), Some(1)])?;
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod assemble;
mod batch;
mod blend;
mod cache;
mod corpus;
mod dataset;
mod identity;
mod megatron;
mod objective;
mod options;
mod paths;
mod reader;
mod recipe;
mod report;
mod source;
mod split;
mod stable;
mod vocabulary;

pub use batch::{Array, Batch, Values};
pub use dataset::Dataset;
pub use identity::Identity;
pub use options::{Kind, Options, Order, SpecialIds, Stage};
pub use recipe::build_datasets;
pub use report::{DocumentSpan, LeftOut, Origin, SourceSummary};
