//! Fine-tuning rows to token ids and trained spans.
//!
//! A [`SampleEncoder`] finds the [`Shape`] of each row from its columns, turns it into a
//! [`Conversation`] or a text, and encodes that as a [`Sample`]. A column or key that can change
//! what is trained is honoured or refused; only harmless ones are left unused, and those are
//! listed. Rows are independent of each other, so any thread or machine gives the same samples for
//! the same row.

mod chat_row;
mod column_names;
mod columns;
mod completion;
mod context;
mod conversation;
mod copies;
mod counts;
mod encoder;
mod flags;
mod media;
mod messages;
pub mod nemo;
mod other_tasks;
mod plain_text;
mod prompt_template;
mod reasoning;
mod row_flags;
mod sample;
mod shape;
mod tokenized;
mod tools;
mod unused;

pub use conversation::Conversation;
pub use counts::SampleCounts;
pub use encoder::{SampleEncoder, SampleOptions};
pub use sample::Sample;
pub use shape::Shape;
pub use tools::parse_tools;
