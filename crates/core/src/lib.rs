//! What every trainio crate shares: one [`Error`], one way to report [`Progress`], one way to
//! spread [`parallel`] work without changing its order, and safe [`display`] of users' text.

pub mod choice;
pub mod display;
mod error;
pub mod interrupt;
pub mod parallel;
mod progress;

pub use error::{Error, ErrorKind, Result};
pub use progress::{Progress, Silent, Unit};

/// The version of trainio, recorded in the files that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
