//! Python pickles read as data, and written.

mod code;
mod writer;

pub use writer::Writer;
