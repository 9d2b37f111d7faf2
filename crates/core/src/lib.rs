//! What every trainio crate shares: one [`Error`], one [`Sample`], one way to declare [`options`],
//! to report [`Progress`] and to spread [`parallel`] work in order, and safe [`display`] of text.

mod changes;
pub mod display;
mod error;
pub mod interrupt;
pub mod options;
mod panics;
pub mod parallel;
mod progress;
mod sample;
mod task;
pub mod text;

pub use changes::changes;
pub use error::{Error, ErrorKind, Result};
pub use panics::{catch_panic, is_panic_caught};
pub use progress::{Progress, Silent, Unit};
pub use sample::{Column, Origin, Sample};
pub use task::{PROMPT, PROMPT_IDS, Task};

/// The version of trainio, recorded in the files that it writes.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
