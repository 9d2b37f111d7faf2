//! Serves batches from datasets, with batch size schedules, ranks, prefetching and exact resume.
//!
//! A run is one stream of samples, and its position is a count. A [`Schedule`] cuts the stream into
//! steps, a [`Sampler`] divides each step among the data-parallel ranks, and a [`Loader`] builds
//! one rank's micro batches ahead of time. All of their state follows from the count, so a
//! [`State`] resumes on any number of ranks, and any step can be looked up without a replay.
//!
//! ```no_run
//! use trainio_loader::{Loader, LoaderOptions};
//!
//! # fn train(dataset: std::sync::Arc<dyn trainio_datasets::Dataset>) -> trainio_core::Result<()> {
//! let mut options = LoaderOptions { micro_batch_size: 4, ..LoaderOptions::default() };
//! options.global_batch_size = Some(32);
//! let mut loader = Loader::new(dataset, &options)?;
//! for micro_batch in loader.pass()? {
//!     println!("{:?}", micro_batch?.get("tokens"));
//! }
//! let state = loader.state();
//! loader.restore(&state.to_value()?)?;
//! # Ok(()) }
//! ```

mod balance;
mod explain;
pub mod fork;
mod loader;
mod options;
mod plan;
mod predictor;
mod prefetch;
mod run_file;
mod sampler;
mod schedule;
mod state;
mod survey;
#[cfg(test)]
mod tests;
mod timeline;
mod window;

pub use explain::{Explanation, Passage, SampleOrigin, explain};
pub use loader::{Loader, MicroBatch, Next};
pub use options::{BatchSizes, LoaderOptions, SamplerKind};
pub use plan::{PlannedPhase, RunPlan, SplitPlan, plan};
pub use predictor::Predictor;
pub use run_file::{Data, PackedOptions, RunFile, Splits};
pub use sampler::{Cursor, Sampler, Samples};
pub use schedule::{Phase, Schedule};
pub use state::State;
pub use timeline::{Milestone, Timeline, plan_with_timeline};
