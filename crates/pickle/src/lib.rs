//! Python pickles read as data, and written.
//!
//! A pickle is a program for a stack machine, and Python runs whatever it names. This crate only
//! records class names and calls, and never runs them, so an untrusted file is safe to open.
//! Protocols 0 to 5 are read, in three layers:
//!
//! - [`OpReader`] streams the instructions.
//! - [`Pickle`] builds the values of a whole pickle. [`Pickle::load_folding`] does so for one with
//!   millions of small objects.
//! - [`ListIndex`] finds the items of one huge list, so that each can be built on its own.
//!
//! No length in the file is trusted before its bytes are seen, so memory is proportional to the
//! input. [`MAX_DEPTH`], [`MAX_OBJECTS`] and [`MAX_STREAMED_BYTES`] bound the rest.
//!
//! ```
//! use trainio_pickle::{Pickle, Writer};
//!
//! let mut writer = Writer::default();
//! writer.protocol(2).dict().mark().str("ids").int_list(&[7, 70_000]).end_entries().stop();
//! let pickle = Pickle::load(writer.as_bytes())?;
//! let ids = pickle.get(pickle.root(), "ids").unwrap();
//! assert_eq!(pickle.integers(ids)?, [7, 70_000]);
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod code;
mod fold;
mod list_index;
mod literal;
mod machine;
mod numbers;
mod op;
mod stream;
mod value;
mod writer;

pub use list_index::ListIndex;
pub use numbers::Array;
pub use op::{Container, Literal, Op};
pub use stream::OpReader;
pub use value::{Node, NodeId, Object, Pickle, Value};
pub use writer::Writer;

use trainio_core::Error;

/// The most containers that may be open at once. Python itself stops at about a thousand.
pub const MAX_DEPTH: usize = 10_000;
/// The most objects in one [`Pickle`], and the most entries in its memo. Numbers do not count,
/// nor do objects that have been folded.
pub const MAX_OBJECTS: usize = 1 << 24;
/// The longest string or `bytes` that an [`OpReader`] holds.
pub const MAX_STREAMED_BYTES: u64 = 1 << 31;

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("the pickle is cut off or damaged: {cause}"))
        .with_hint("copy or write the file again")
}
