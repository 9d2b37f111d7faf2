//! What every trainio crate shares: one [`Error`], one way to report [`Progress`], one way to
//! spread [`parallel`] work without changing its order, and safe [`display`] of users' text.

mod changes;
pub mod choice;
pub mod cpu;
pub mod display;
mod error;
pub mod interrupt;
mod panics;
pub mod parallel;
pub mod parquet_schema;
mod progress;
mod python_spacing;

pub use changes::changes;
pub use error::{Error, ErrorKind, Result};
pub use panics::catch_quietly;
pub use progress::{Progress, Silent, Unit};
pub use python_spacing::PythonSpacing;

/// The version of trainio, recorded in the files that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
