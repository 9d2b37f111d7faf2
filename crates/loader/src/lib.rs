//! Datasets to batches: schedules, ranks, prefetching and exact resume.
//!
//! A run is one stream of samples, and its position is a count. A [`Schedule`] cuts the stream into
//! steps, a [`Sampler`] deals each step to the data-parallel ranks, and a [`Loader`] builds one
//! rank's micro batches ahead of time. None of them holds anything that the count does not give, so
//! a [`State`] resumes on any number of ranks, and any step can be looked up without a replay.
//!
//! ```no_run
//! use trainio_loader::{Loader, Options};
//!
//! # fn train(dataset: trainio_datasets::Dataset) -> trainio_core::Result<()> {
//! let options = Options { micro_batch_size: 4, global_batch_size: Some(32), ..Options::default() };
//! let mut loader = Loader::new(dataset, &options)?;
//! for micro_batch in loader.pass()? {
//!     println!("{:?}", micro_batch?.get("tokens"));
//! }
//! let state = loader.state();
//! loader.restore(&state.to_value()?)?;
//! # Ok(()) }
//! ```

mod course;
mod explain;
pub mod fork;
mod keys;
mod loader;
mod options;
mod plan;
mod prefetch;
mod run_file;
mod sampler;
mod schedule;
mod source;
mod state;
#[cfg(test)]
mod tests;

pub use course::{Course, Milestone};
pub use explain::{Explanation, Passage, SampleOrigin, explain};
pub use keys::read_keys;
pub use loader::{Loader, MicroBatch, Next};
pub use options::{BatchSizes, Options, SamplerKind};
pub use plan::{Plan, PlannedPhase, SplitPlan, plan, plan_with_course};
pub use run_file::{Data, PackedOptions, RunFile};
pub use sampler::{Cursor, Sampler, Samples};
pub use schedule::{Phase, Schedule};
pub use source::Source;
pub use state::{Identity, State};
