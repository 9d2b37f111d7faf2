//! Fine-tuning rows to token ids and trained spans.
//!
//! A [`SampleEncoder`] finds the [`Shape`] of each row from its columns, turns it into a chat or
//! a text, and encodes that as a [`Sample`]. Rows are independent of each other, so any thread or
//! machine gives the same sample for the same row.

mod columns;
mod conversation;
mod counts;
mod encoder;
pub mod nemo;
mod prompt_template;
mod sample;
mod shape;
mod tokenized;

pub use conversation::parse_tools;
pub use counts::SampleCounts;
pub use encoder::{SampleEncoder, SampleOptions};
pub use sample::Sample;
pub use shape::Shape;
