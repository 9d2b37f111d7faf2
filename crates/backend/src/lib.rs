//! What an execution backend decides, apart from where it runs.
//!
//! A [`Cluster`] of live nodes says how many training workers and trials fit. A
//! [`BatchSizeSearch`] says which size to try next, given what the earlier ones did. Neither does
//! any I/O, so a laptop, a Ray driver and every rank of a run reach the same answer.
//!
//! ```
//! use trainio_backend::BatchSizeSearch;
//!
//! let mut search = BatchSizeSearch::new(10_000, None, 20)?;
//! while let Some(size) = search.next_size() {
//!     let fits = size <= 12;
//!     search.record(size, fits.then_some(size as f64))?;
//! }
//! assert_eq!(search.best()?, 12);
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod cluster;
mod search;

pub use cluster::{Cluster, Resources, WorkerRequest, Workers, usable_cpus};
pub use search::BatchSizeSearch;
