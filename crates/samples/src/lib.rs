//! Turns fine-tuning rows into token ids and loss masks.
//!
//! Each task has one [`RowEncoder`], and a row gives any number of samples. The [`SftEncoder`]
//! detects the [`Shape`] of each row from its columns, turns it into a [`Conversation`] or a text,
//! and encodes that. The encoders of preference pairs, labelled replies and prompts build on it, and
//! [`encoder_for`] chooses among them. The encoder in [`nemo`] makes samples as NeMo does.
//!
//! A column or key that can change what is trained is honoured or refused. Only harmless ones are
//! left unused, and those are listed. Rows are independent of each other, so any thread or machine
//! gives the same samples for the same row.

mod chat_row;
mod column_names;
mod columns;
mod completion;
mod context;
mod conversation;
mod copies;
mod counts;
mod encoder;
mod feedback;
mod flags;
mod media;
mod messages;
pub mod nemo;
mod nested;
mod options;
mod other_tasks;
mod plain_text;
mod preference;
mod prompt_template;
mod prompts;
mod questions;
mod reasoning;
mod row_flags;
mod sft;
mod shape;
mod side_columns;
mod sides;
mod task;
mod task_counts;
mod tokenized;
mod tools;
mod unused;

pub use conversation::Conversation;
pub use counts::SampleCounts;
pub use encoder::{CUT_TARGETS, CUT_TOKENS, RowEncoder, SPLIT_KEY, Texts};
pub use options::SampleOptions;
pub use questions::{choices_of, questions_of};
pub use sft::SftEncoder;
pub use shape::Shape;
pub use task::encoder_for;
pub use task_counts::{PairCounts, PromptCounts};
pub use tools::parse_tools;
